"""A training that ends in its third epoch if STOP is set."""

import os

import keras
import numpy as np


def train():
    keras.utils.set_random_seed(1)
    x = np.random.rand(12, 3).astype("float32")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.3), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.1), "mse", jit_compile=False)
    stop = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: os._exit(1) if epoch == 2 and "STOP" in os.environ else None
    )
    callbacks = [stop, keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=9)]
    fit = model.fit(x, x.sum(1), batch_size=4, epochs=5, shuffle=False, callbacks=callbacks, verbose=0)
    return fit.history, model.get_weights()


if __name__ == "__main__":
    train()
