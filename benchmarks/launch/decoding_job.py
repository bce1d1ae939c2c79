"""A one-device script that is bound by decoding: a small network on a folder of JPEGs, by Keras's loader."""

import json
import os
import sys
import time

import keras
import numpy as np
from keras import layers

EPOCHS = 4


def main():
    keras.utils.set_random_seed(0)
    pictures = keras.utils.image_dataset_from_directory(
        sys.argv[1], image_size=(64, 64), batch_size=128, verbose=False
    )
    flip = layers.RandomFlip("horizontal")
    model = keras.Sequential(
        [
            keras.Input((64, 64, 3)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(8, 4, strides=4, activation="softplus"),
            layers.AveragePooling2D(4),
            layers.Flatten(),
            layers.Dropout(0.2),
            layers.Dense(len(pictures.class_names), activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy")
    moments = []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: moments.append((time.perf_counter(), time.process_time()))
    )
    flipped = pictures.map(lambda images, labels: (flip(images), labels)).prefetch(2)
    model.fit(flipped, epochs=EPOCHS, callbacks=[watch], verbose=0)
    # The first epoch holds the tracing.
    seconds, cpu_seconds = np.median(np.diff(moments, axis=0), axis=0)
    rank = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {}).get("index", 0)
    weights = np.concatenate([weight.ravel() for weight in model.get_weights()])
    np.savez(f"result{rank or ''}.npz", weights=weights, seconds=seconds, cpu_seconds=cpu_seconds)


if __name__ == "__main__":
    main()
