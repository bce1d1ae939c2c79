"""The one-device script that the launch benchmarks run: a two-convolution network on Fashion-MNIST."""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

IMAGES = Path(__file__).resolve().parents[2] / "examples" / "data" / "fashion_mnist.npz"


class Watch(keras.callbacks.Callback):
    def __init__(self, victim):
        super().__init__()
        self.victim, self.seconds = victim, []

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch, self.start = epoch, time.perf_counter()

    def on_train_batch_end(self, batch, logs=None):
        rank = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {}).get("index", 0)
        if rank == self.victim and (self.epoch, batch) == (1, 2) and not os.path.exists("killed"):
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_epoch_end(self, epoch, logs=None):
        self.seconds.append(time.perf_counter() - self.start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=700)
    parser.add_argument("--batch", type=int, default=129)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--filters", type=int, default=8)
    parser.add_argument("--kill", type=int, help="the worker that dies in the second epoch")
    options = parser.parse_args()
    keras.utils.set_random_seed(0)

    with np.load(IMAGES) as data:
        examples = (data["images"][: options.examples], data["labels"][: options.examples])
    dataset = tf.data.Dataset.from_tensor_slices(examples).shuffle(options.examples)
    dataset = dataset.map(lambda image, label: (tf.image.random_flip_left_right(image), label))
    # Not ReLU: on a black background its kink turns rounding into 7e-4, even between two plain runs.
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(options.filters, 3, activation="softplus"),
            layers.Conv2D(2 * options.filters, 3, activation="softplus"),
            layers.AveragePooling2D(4),
            layers.BatchNormalization(),
            layers.Flatten(),
            layers.Dropout(0.2),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "sparse_categorical_crossentropy")
    watch = Watch(options.kill)
    model.fit(
        dataset.batch(options.batch), epochs=options.epochs, callbacks=[watch], shuffle=False, verbose=0
    )
    weights = np.concatenate([weight.ravel() for weight in model.get_weights()])
    np.savez("result.npz", weights=weights, seconds=watch.seconds)


if __name__ == "__main__":
    main()
