"""Iterators that are freed in the background."""

import threading

import pytest
import tensorflow as tf
from support.pipelines import Dataset

from tfspeed.internals.data import datasets, iterators
from tfspeed.internals.graph import own_python


def generated(ended=None):
    def numbers():
        try:
            yield from range(9)
        finally:
            ended and ended.append(threading.current_thread().name)

    return Dataset.from_generator(numbers, output_signature=tf.TensorSpec([], tf.int64))


def in_a_branch(n):
    return tf.cond(n > 0, lambda: tf.numpy_function(abs, [n], tf.int64), lambda: n)


def captured():
    inner = generated()
    return Dataset.range(2).flat_map(lambda _: inner)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda _: Dataset.range(9).map(lambda n: n + 1, tf.data.AUTOTUNE).cache().shuffle(9).batch(2), True),
        (lambda _: Dataset.zip(Dataset.range(9), Dataset.range(9).repeat()).prefetch(1), True),
        (lambda _: generated().batch(2), False),
        (lambda _: Dataset.zip(Dataset.range(9), Dataset.range(9).map(in_a_branch)), False),
        (lambda _: captured(), False),
        (lambda _: Dataset.from_tensors(generated()).flat_map(lambda inner: inner), False),
        (lambda path: Dataset.range(9).cache(path).batch(2), False),
        (lambda path: Dataset.range(2).flat_map(lambda n: Dataset.range(n).cache(path)), False),
        (lambda path: Dataset.range(9).snapshot(path), False),
    ],
)
def test_python_and_lock_files_end_before_the_next_pass_begins(make, expected, tmp_path):
    assert datasets.ends_unnoticed(make(str(tmp_path / "cache"))) is expected


def test_the_iterator_is_freed_by_another_thread():
    ended = ["not yet"]
    iterator = iter(generated(ended))
    next(iterator)
    freed = iterators.free_in_background(iterator)
    assert not freed.is_set()
    del iterator
    assert freed.wait(600)
    assert ended[1:] != [threading.current_thread().name]
    assert len(ended) == 2


def test_an_iterator_that_something_else_refers_to_reads_on():
    iterator = datasets.iterator(Dataset.range(4))
    same = tf.function(lambda given: given)(iterator)
    next(iterator)
    del iterator
    iterators.wait_for_all()
    assert [int(n) for n in same] == [1, 2, 3]


def test_a_caches_own_python_does_not_make_the_next_pass_wait():
    def reading(call):
        return tf.data.Dataset.range(3).map(lambda i: call(abs, [i], [tf.int64]))

    assert datasets.ends_unnoticed(reading(own_python.call))
    assert not datasets.ends_unnoticed(reading(tf.numpy_function))
