"""Runs under `tfspeed watch`, and times equal spells of training with each sampler and with none.

Two whole runs differ by far more than 2%, so the three take short turns in one process. The watcher, which is
this process's parent, is stopped for the turns that are not its own.
"""

import json
import sys
import time

import keras
import numpy as np
import psutil
import tensorflow as tf

from benchmarks.watch import INTERVAL
from tfspeed.machine.sampler import Sampler
from tfspeed.report.parts.timeline import Timeline

_TURN_SECONDS = 4.2 * INTERVAL


def training():
    keras.utils.set_random_seed(0)
    images = np.random.rand(512, 28, 28, 1).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((images, np.arange(512) % 10)).repeat()
    batches = iter(data.map(lambda image, label: (tf.image.random_flip_left_right(image), label)).batch(32))
    layers = [keras.layers.Conv2D(width, 3, strides=2, activation="relu") for width in (32, 64)]
    model = keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(10, activation="softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")

    def train(steps: int) -> float:
        # Short steps from Python, which is where a sampler that holds the GIL hurts most.
        start = time.perf_counter()
        for _ in range(steps):
            model.train_on_batch(*next(batches))
        return time.perf_counter() - start

    return train


def main(rounds: int) -> None:
    watcher = psutil.Process().parent()
    if watcher.cmdline()[1:4] != ["-m", "tfspeed", "watch"]:
        sys.exit("This stops its parent; run it through `python -m benchmarks watch`.")
    train = training()
    train(20)
    steps = round(50 * _TURN_SECONDS / train(50))
    seconds = {"plain": [], "watch": [], "run": []}
    try:
        for number in range(rounds):
            for turn in range(3):
                name = list(seconds)[(number + turn) % 3]
                watcher.resume() if name == "watch" else watcher.suspend()
                if sampler := Sampler(with_self=True) if name == "run" else None:
                    sampler.start(INTERVAL)
                seconds[name].append(train(steps))
                if sampler:
                    sampler.stop(Timeline)
    finally:
        watcher.resume()
    json.dump(seconds, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
