"""Training jobs with a planted bottleneck, each of which can be run without it.

python jobs.py JOB FOLDER          train, as a user's script would
python jobs.py JOB FOLDER --time   print the gain from taking the bottleneck out

The line that holds each bottleneck ends with the word "planted".
"""

import itertools
import statistics
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

BATCH, SIDE = 32, 32
IMAGES = np.random.default_rng(0).random((4096, SIDE, SIDE, 3), "float32")
LABELS = np.arange(4096) % 10
WEIGHTS = tf.constant(np.random.default_rng(1).random((384, 384), "float32") / 384)
loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def network(width=64, wait=0.0):
    def waiting(x):
        tf.numpy_function(lambda: time.sleep(wait) or 0, [], tf.int64)
        return x

    layers = [keras.Input((SIDE, SIDE, 3)), keras.layers.Conv2D(16, 3, strides=2, activation="relu")]
    layers.append(keras.layers.Conv2D(width, 3, strides=1 + (width <= 64), activation="relu", name="planted"))
    layers += [keras.layers.Lambda(waiting, output_shape=lambda shape: shape)] if wait else []
    model = keras.Sequential([*layers, keras.layers.GlobalMaxPool2D(), keras.layers.Dense(10)])
    model.compile("adam", loss_of)
    return model


def rows():
    return tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).shuffle(4096)


def work(x, rounds):
    product = WEIGHTS + tf.reduce_mean(x)
    for _ in range(rounds):
        product = tf.matmul(product, WEIGHTS)  # planted
    return x + 1e-9 * product[0, 0] if rounds else x


def scale(x, y):
    return x * 2 - 1, y


def costly(rounds):
    return lambda x, y: (work(x, rounds), y)


def jpegs(folder, side=512):
    for number in range(16):
        image = tf.cast(tf.image.resize(IMAGES[number], [side, side]) * 255, tf.uint8)
        tf.io.write_file(f"{folder}/{side}-{number}.jpg", tf.io.encode_jpeg(image))

    def load(path, label):
        image = tf.io.decode_jpeg(tf.io.read_file(path), 3)  # planted
        return tf.image.resize(image, [SIDE, SIDE]), label

    paths = [f"{folder}/{side}-{number % 16}.jpg" for number in range(4096)]
    return tf.data.Dataset.from_tensor_slices((paths, LABELS)).map(load).map(scale).batch(BATCH)


def zipped_records(planted, folder):
    padding = np.random.default_rng(0).integers(0, 16, 150_000 * planted, "uint8").tobytes()
    with tf.io.TFRecordWriter(path := f"{folder}/{planted}.gz", "GZIP") as writer:
        for image in IMAGES[:64]:
            writer.write(image.tobytes() + padding)

    def parse(record):
        return tf.reshape(
            tf.io.decode_raw(tf.strings.substr(record, 0, IMAGES[0].nbytes), tf.float32), IMAGES[0].shape
        ), 0

    return tf.data.TFRecordDataset([path] * 64, "GZIP").map(parse).batch(BATCH)


def python_call(seconds):
    def fetch(x):
        time.sleep(seconds)  # planted
        return x

    return lambda x, y: (tf.ensure_shape(tf.numpy_function(fetch, [x], tf.float32), x.shape), y)


def batches(seconds):
    for start in itertools.cycle(range(0, 4096, BATCH)):
        time.sleep(seconds)  # planted
        yield IMAGES[start : start + BATCH], LABELS[start : start + BATCH]


def generated(seconds):
    signature = (tf.TensorSpec((None, SIDE, SIDE, 3)), tf.TensorSpec([None], tf.int64))
    return tf.data.Dataset.from_generator(lambda: batches(seconds), output_signature=signature)


class Loader(keras.utils.PyDataset):
    def __init__(self, rounds):
        super().__init__()
        self.rounds = rounds

    def __len__(self):
        return 4096 // BATCH

    def __getitem__(self, index):
        x = IMAGES[index * BATCH : (index + 1) * BATCH]
        for _ in range(self.rounds):
            np.sort(np.sin(x.astype("float64")), axis=None)  # planted
        return x, LABELS[index * BATCH : (index + 1) * BATCH]


def step_of(model):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x, training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step


# Each of these gives a function that trains for some steps, and gives the time at which each ended.


def fit(data, model=None, **more):
    model = model or network()

    def train(steps):
        ends = []
        noting = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
        )
        model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=[noting], **more)
        return ends

    return train


def loop(data, compiled=True, model=None):
    step = step_of(model or network())
    step = tf.function(step) if compiled else step

    def train(steps):
        ends = []
        for _, (x, y) in zip(range(steps), data, strict=False):
            step(x, y)
            ends.append(time.perf_counter())
        return ends

    return train


def compiled_epoch(data):
    step = step_of(network())

    @tf.function
    def epoch(batches):
        ends = tf.zeros(0, tf.float64)
        for x, y in batches:
            tf.autograph.experimental.set_loop_options(shape_invariants=[(ends, tf.TensorShape([None]))])
            step(x, y)
            ends = tf.concat([ends, [tf.timestamp()]], 0)
        return ends

    return lambda steps: epoch(data.take(steps)).numpy()


def heavy(planted):
    return rows().map(scale).map(costly(planted)).batch(BATCH)


JOBS = {
    "large-jpegs": lambda planted, folder: fit(jpegs(folder) if planted else heavy(0)),
    "middle-map": lambda planted, _: fit(rows().map(scale).map(costly(planted)).map(scale).batch(BATCH)),
    "map-after-batch": lambda planted, _: fit(rows().map(scale).batch(BATCH).map(costly(24 * planted))),
    "filter": lambda planted, _: fit(rows().filter(lambda x, _: work(x, planted)[0, 0, 0] > -1).batch(BATCH)),
    "discarded-work": lambda planted, _: fit(
        rows().map(costly(planted)).filter(lambda _, y: y < 5).batch(BATCH).repeat()
    ),
    "gzip-records": lambda planted, folder: fit(zipped_records(planted, folder)),
    "python-call": lambda planted, _: fit(rows().map(scale).batch(BATCH).map(python_call(0.04 * planted))),
    "from-generator": lambda planted, _: fit(generated(0.04 * planted).map(scale)),
    "py-dataset": lambda planted, _: fit(Loader(16 * planted)),
    "compiled-step": lambda planted, _: loop(heavy(planted)),
    "eager-step": lambda planted, _: loop(rows().map(costly(8 * planted)).batch(BATCH), compiled=False),
    "compiled-epoch": lambda planted, _: compiled_epoch(heavy(planted)),
    "own-batches": lambda planted, _: loop(batches(0.04 * planted)),
    "balanced-loop": lambda planted, _: loop(batches(0.05 * planted + 1e-6), model=network(4, wait=0.047)),
    "wide-layer": lambda planted, _: fit(generated(0.012), network(384 if planted else 4)),
    "arrays": lambda planted, _: (
        fit(IMAGES, network(256), y=LABELS, batch_size=BATCH)
        if planted
        else fit(tf.data.Dataset.from_tensors((IMAGES[:BATCH], LABELS[:BATCH])).repeat(), network(256))
    ),
}


def seconds_per_step(train, steps):
    ends = train(4 + steps)
    return (ends[-1] - ends[3]) / (len(ends) - 4)


def main(name, folder, *flags):
    Path(folder).mkdir(exist_ok=True)
    if not flags:
        JOBS[name](1, folder)(100_000 if name not in ("arrays", "py-dataset") else None)
        return
    versions = [JOBS[name](planted, folder) for planted in (1, 0)]
    counts = [int(np.clip(0.6 / seconds_per_step(train, 4), 6, 100)) for train in versions]
    turns = [[seconds_per_step(*pair) for pair in zip(versions, counts, strict=True)] for _ in range(5)]
    print(statistics.median(slow / fast for slow, fast in turns))


if __name__ == "__main__":
    main(*sys.argv[1:])
