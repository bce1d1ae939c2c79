"""Jobs with a planted cost in one part. `python jobs.py NAME` prints the seconds that the job saw it take."""

import sys
import tempfile
import time

START = time.perf_counter()

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

X = np.random.default_rng(0).random((640, 8), "float32")
SECONDS = 8.0
planted = []


def wait(seconds):
    start = time.perf_counter()
    time.sleep(seconds)
    planted.append(time.perf_counter() - start)
    return np.float32(0)


def waiting(seconds):
    return tf.ensure_shape(tf.numpy_function(lambda: wait(seconds), [], tf.float32), [])


def model(kind=keras.Sequential):
    made = kind([keras.Input([8]), keras.layers.Dense(16, "relu"), keras.layers.Dense(8)])
    made.compile("sgd", "mse")
    return made


def batches():
    return tf.data.Dataset.from_tensor_slices((X, X)).batch(32)


def train(made, data, epochs=8, **arguments):
    made.fit(data, epochs=epochs, verbose=0, shuffle=False, **arguments)


def startup():
    time.sleep(SECONDS)
    made = model()
    planted.append(time.perf_counter() - START)
    train(made, batches())


def loader():
    class Slow(keras.utils.PyDataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return X[:32] + wait(SECONDS / 160), X[:32]

    train(model(), Slow())


def grouped_steps():
    """Its steps are so many and so short that they are taken in groups, which read inside their graph."""
    train(model(), batches().repeat(50).map(lambda x, y: (x + waiting(SECONDS / 2000), y)), 6)


def own_loop():
    step = tf.function(model().train_step)
    for batch in batches().repeat(8).map(lambda x, y: (x + waiting(SECONDS / 160), y)):
        step(batch)


def step():
    class Slow(keras.Sequential):
        def train_step(self, batch):
            return super().train_step((batch[0] + waiting(SECONDS / 160), batch[1]))

    train(model(Slow), batches())


def checkpoints():
    class Timed(keras.callbacks.ModelCheckpoint):
        def on_train_batch_end(self, batch, logs=None):
            start = time.perf_counter()
            super().on_train_batch_end(batch, logs)
            planted.append(time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as folder:
        train(model(), batches(), 25, callbacks=[Timed(f"{folder}/model.keras", save_freq=1)])


def validation():
    train(model(), batches(), validation_data=batches().map(lambda x, y: (x + waiting(SECONDS / 160), y)))


def recompiling():
    """XLA compiles the step for each length in the first epoch, and for none in the second."""
    made = keras.Sequential([keras.Input([None, 8]), keras.layers.Conv1D(8, 3, padding="same")])
    made.compile("adam", "mse", jit_compile=True)
    rows = tf.data.Dataset.range(4, 124).map(lambda n: (tf.ones([4, n, 8]),) * 2)
    for sign in (1, -1):
        start = time.perf_counter()
        train(made, rows, 1)
        planted.append(sign * (time.perf_counter() - start))


def afterwards():
    train(model(), batches())
    wait(SECONDS)


if __name__ == "__main__":
    globals()[sys.argv[1].replace("-", "_")]()
    print(sum(planted))
