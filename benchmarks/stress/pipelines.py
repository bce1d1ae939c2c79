"""Pipelines at and past the limits. Each case says what happened, or fails an assertion."""

import os
import threading
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfspeed

Dataset = tf.data.Dataset
# Beyond its budget, a search may finish the step that it is in.
GRACE_SECONDS = 5
# A call of the user's Python is waited for, since its random streams can be put back only after it.
PYTHON_SECONDS = 10


def optimized(dataset, budget=20, **options):
    start = time.perf_counter()
    fast = tfspeed.optimize(dataset, budget=budget, **options)
    seconds = time.perf_counter() - start
    most = budget + GRACE_SECONDS + PYTHON_SECONDS * (options.get("allow") == "pure-python")
    assert seconds < most, f"the search took {seconds:.0f} s of {budget}"
    return fast, f"{'left as written' if fast is dataset else 'rewritten'} after {seconds:.0f} s"


def until_an_error(dataset):
    elements = []
    try:
        elements.extend(dataset.as_numpy_iterator())
    except tf.errors.OpError as error:
        return elements, type(error).__name__
    return elements, None


def compared(build, **options):
    fast, story = optimized(build(), **options)
    written = build()
    for _ in range(2):
        (expected, error), (got, our_error) = until_an_error(written), until_an_error(fast)
        assert (len(got), our_error) == (len(expected), error)
        for ours, theirs in zip(got, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    return f"{story}; the same data" + (f", then {error}" if error else "")


def _rows(count=256):
    return Dataset.from_tensor_slices(np.random.default_rng(0).random((count, 8), np.float32))


def huge_map():
    @tf.autograph.experimental.do_not_convert
    def long(x):
        for _ in range(2500):
            x = tf.sin(x) + x
        return x

    return compared(lambda: _rows(64).map(long).batch(16))


def many_stages():
    def build():
        rows = _rows()
        for _ in range(66):
            rows = rows.map(lambda x: x * 0.99 + 0.01).filter(lambda x: x[0] > 0.1).map(tf.tanh)
        return rows.batch(16)

    return compared(build)


def many_files():
    for i in range(100_000):
        if i % 1000 == 0:
            (folder := Path("files", str(i // 1000))).mkdir(parents=True)
        (folder / f"{i}.txt").write_text(str(i))

    def build():
        names = Dataset.list_files("files/*/*.txt", seed=1)
        return names.map(lambda name: tf.strings.to_number(tf.io.read_file(name)) / 2).batch(500)

    return compared(build)


def huge_examples():
    def build():
        return Dataset.range(4).map(lambda i: tf.fill([2**28], tf.cast(i, tf.float32))).batch(1)

    fast, story = optimized(build().map(lambda x: x + 1))
    assert [(float(tf.reduce_min(x)), float(tf.reduce_max(x))) for x in fast] == [(i, i) for i in range(1, 5)]
    return f"{story}; the same data"


def empty():
    Path("empty.tfrecord").touch()
    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    for rows in (
        _rows(0),
        _rows().filter(lambda x: x[0] > 2),
        tf.data.TFRecordDataset("empty.tfrecord").map(
            lambda r: tf.reshape(tf.io.decode_raw(r, "float32"), [8])
        ),
    ):
        dataset = rows.map(lambda x: (x * 2, x[0])).shuffle(4).batch(4)
        assert list(optimized(dataset)[0]) == []
        assert tfspeed.explain(dataset, model).to_dict()["bottleneck"] is None
        for search in (tfspeed.find_learning_rate, tfspeed.find_batch_size):
            try:
                search(model, dataset)
            except ValueError as error:
                message = str(error)
            else:
                raise AssertionError(f"{search.__name__} took empty data")
    return f"no elements; the finders say: {message}"


def blocked_source():
    """A pipe that nobody writes to, and a generator that never yields."""

    def silent():
        threading.Event().wait()
        yield 0.0

    os.mkfifo("pipe")
    lines = tf.data.TextLineDataset("pipe").map(tf.strings.to_number).batch(4)
    numbers = Dataset.from_generator(silent, output_signature=tf.TensorSpec([])).map(tf.sin).batch(4)
    stories = [
        optimized(lines, 3)[1],
        optimized(numbers, 3)[1],
        optimized(numbers, 3, allow="pure-python")[1],
    ]
    return f"a pipe: {stories[0]}; a generator: {stories[1]}; under pure-python: {stories[2]}"


def corrupt_record():
    with tf.io.TFRecordWriter("records") as writer:
        for i in range(4000):
            writer.write(b"not an example" if i == 3000 else _example(i))
    content = bytearray(Path("records").read_bytes())
    content[len(content) // 2] ^= 0xFF
    Path("flipped").write_bytes(content)

    def parsed(name):
        features = {"n": tf.io.FixedLenFeature([], tf.int64)}
        return tf.data.TFRecordDataset(name).map(lambda r: tf.io.parse_single_example(r, features)["n"] * 2)

    return "; ".join(
        f"{name}: {compared(build, budget=8)}"
        for name, build in {
            "a flipped bit": lambda: parsed("flipped").batch(50),
            "a bad example": lambda: parsed("records").batch(50),
            "skipped": lambda: parsed("records").ignore_errors().batch(50),
        }.items()
    )


def _example(number):
    example = tf.train.Example()
    example.features.feature["n"].int64_list.value.append(number)
    return example.SerializeToString()
