"""Two trials of a sweep over the learning rate of a residual CNN that XLA compiles.

For each it prints the seconds of tracing and of compiling, which its first step takes beyond another.
"""

import json
import time

import keras
import numpy as np
from keras import layers


class Traced(keras.Model):
    def train_step(self, data):
        start = time.perf_counter()
        logs = super().train_step(data)
        tracing.append(time.perf_counter() - start)
        return logs


def convolve(x, width):
    return layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same")(x)))


def trial(rate):
    image = keras.Input((32, 32, 3))
    h = convolve(image, 16)
    for width in (32, 64, 128):
        h = layers.MaxPooling2D()(convolve(h, width))
        h = h + convolve(convolve(h, width), width)
    model = Traced(image, layers.Dense(10, "softmax")(layers.GlobalMaxPooling2D()(h)))
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", jit_compile=True)
    marks = []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: marks.append(-time.perf_counter()),
        on_epoch_end=lambda *_: marks.append(marks.pop() + time.perf_counter()),
    )
    model.fit(np.zeros((64, 32, 32, 3), "float32"), np.zeros(64), epochs=2, verbose=0, callbacks=[clock])
    return {"tracing": sum(tracing), "compiling": marks[0] - marks[1] - sum(tracing)}


figures = []
for learning_rate in (1e-3, 1e-2):
    tracing = []
    figures.append(trial(learning_rate))
print(json.dumps(figures))
