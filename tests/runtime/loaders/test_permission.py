import itertools
import queue
import random

import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import Dataset, apply, assert_same_elements, epoch
from support.python_loaders import permitted

import tfspeed
from tfspeed.compiler.analysis.fingerprint import fingerprint
from tfspeed.compiler.frontend.lift import lift

NUMBER = tf.TensorSpec([], tf.int64)


def through(function, count=23, dtype=tf.float64):
    def call(i):
        return tf.ensure_shape(tf.numpy_function(function, [i], dtype), [])

    return Dataset.range(count).map(call)


def test_by_default_the_line_that_holds_the_gil_is_named_and_nothing_is_called():
    def load(i):
        raise AssertionError

    def generate():
        raise AssertionError

    both = Dataset.zip(through(load), Dataset.from_generator(generate, output_signature=NUMBER))
    decisions = permitted("", both, allow=frozenset()).decisions
    assert {(d.code, d.outcome, d.file, d.line) for d in decisions} == {
        ("python-gil", "declined", __file__, code.__code__.co_firstlineno) for code in (load, generate)
    }
    assert all("--allow pure-python" in decision.reason for decision in decisions)


def test_by_default_what_follows_a_generator_of_open_shapes_is_batched():
    def build():
        pictures = (np.full((5 + i, 9, 3), i, "float32") for i in range(7))
        read = Dataset.from_generator(lambda: pictures, output_signature=tf.TensorSpec([None, None, 3]))
        return read.map(lambda x: tf.exp(tf.image.resize(x, [4, 4]) / 9) - 1).batch(3)

    rewritten = apply("batch-map", build())
    assert rewritten.shape.endswith("batch(3) | map")
    assert_same_elements(rewritten, build())


def test_a_repeatable_loader_runs_in_threads_and_stays_per_example():
    def build():
        return through(lambda i: i / 3).map(lambda x: tf.exp(x) + 1).batch(5)

    fast = permitted("batch-map parallel-map", build())
    assert fast.shape == "range | parallel_map | batch(5) | map"
    assert_same_elements(fast, build())


def test_a_repeatable_loader_is_cached(tmp_path):
    log = str(tmp_path / "calls")

    def load(i):
        with open(log, "a") as file:
            file.write(".")
        return np.float64(sum(range(20_000)) + i)

    fast = permitted("cache", through(load).batch(5))
    assert fast.applied == ["cache"]
    first, calls = epoch(fast), (tmp_path / "calls").read_text()
    np.testing.assert_array_equal(epoch(fast), first)
    assert (tmp_path / "calls").read_text() == calls


def test_what_is_remembered_of_one_loader_is_not_taken_for_another():
    one, other = through(lambda i: i / 3), through(lambda i: np.sqrt(i))
    assert fingerprint(lift(one).root) != fingerprint(lift(other).root)


def own_generator():
    rng = np.random.default_rng()
    return lambda i: rng.random()


def rarely_random(i):
    return np.random.rand() if i > 200 else 0.0


@pytest.mark.parametrize(
    "load",
    [
        lambda i: np.random.rand(),
        lambda i: random.random(),
        lambda i: np.random.default_rng().random(),
        own_generator(),
        rarely_random,
    ],
)
def test_a_loader_that_draws_gets_threads_but_no_cache(load):
    fast = permitted("cache parallel-map", through(load, 210).batch(7))
    assert fast.applied == ["parallel-map"]
    assert epoch(fast)[0][-1] != epoch(fast)[0][-1]


def test_looking_leaves_the_random_streams_where_they_were():
    rng = np.random.default_rng(3)
    random.seed(1), np.random.seed(2)
    fast = permitted("parallel-map", through(lambda i: random.random() + np.random.rand() + rng.random()))
    assert fast.applied
    assert random.random() == random.Random(1).random()
    assert np.random.rand() == np.random.RandomState(2).rand()
    assert rng.random() == np.random.default_rng(3).random()


def test_a_loader_that_keeps_state_is_put_back_and_left_alone():
    seen = []

    def note(i):
        seen.append(int(i))
        return 0.0

    fast = permitted("parallel-map python-workers", through(note))
    assert "python-state" in fast.codes
    assert not fast.applied
    list(fast)
    assert seen == [*range(23)]


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, i):
        self.calls += 1
        return float(self.calls)


def reusing_a_buffer():
    buffer = np.zeros(())

    def load(i):
        buffer[...] = i + 1
        return buffer.copy()

    return load


def reseeding(i):
    np.random.seed(i)
    return np.random.rand()


def twins():
    images, masks = np.random.default_rng(7), np.random.default_rng(7)
    return lambda i: images.random() - masks.random()


def counting():
    count = itertools.count()
    return lambda i: float(next(count))


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (Counting, "python-state"),
        (reusing_a_buffer, "python-state"),
        (lambda: reseeding, "python-seeds"),
        (twins, "python-seeds"),
        (counting, "one-shot"),
    ],
)
def test_a_loader_that_needs_its_calls_in_turn_gives_what_it_would_have(make, code):
    fast = permitted("cache parallel-map python-workers", through(make()))
    assert code in fast.codes
    assert not fast.applied
    assert_same_elements(fast, through(make()))


def test_a_loader_is_stopped_before_it_writes_a_variable():
    count = tf.Variable(0)
    counted = Dataset.range(9).map(lambda i: tf.py_function(lambda _: count.assign_add(1) + 0, [i], tf.int32))
    assert "python-state" in permitted("parallel-map", counted).codes
    assert int(count) == 0


def from_iterator():
    stream = iter(range(50))
    return lambda: stream


def from_queue():
    waiting = queue.Queue()
    for item in (*range(50), None):
        waiting.put(item)
    return lambda: iter(waiting.get, None)


def from_list():
    left = list(range(50))

    def generate():
        while left:
            yield left.pop(0)

    return generate


@pytest.mark.parametrize("make", [from_iterator, from_queue, from_list])
def test_a_one_shot_generator_loses_nothing_even_when_allowed(make):
    numbers = Dataset.from_generator(make(), output_signature=NUMBER).map(lambda i: i + 1).batch(7)
    [got] = epoch(tfspeed.optimize(numbers, allow="pure-python", budget=1))
    np.testing.assert_array_equal(got, np.arange(1, 51))


@pytest.mark.parametrize("wrap", [tf.numpy_function, tf.py_function])
def test_a_probe_that_is_stopped_inside_a_filter_logs_nothing(wrap, capfd):
    calls = []

    def is_wanted(number):
        calls.append(number)
        return True

    rows = Dataset.range(9).filter(lambda number: tf.ensure_shape(wrap(is_wanted, [number], tf.bool), []))
    assert "python-state" in permitted("parallel-map", rows).codes
    assert "OutOfRange" not in capfd.readouterr().err


def test_a_probe_that_is_stopped_as_a_generator_starts_logs_nothing(capfd):
    starts = []

    def numbers():
        starts.append(None)
        yield from range(9)

    rows = Dataset.from_generator(numbers, output_signature=tf.TensorSpec([], tf.int64))
    assert "python-state" in permitted("cache-generator", rows).codes
    assert "OutOfRange" not in capfd.readouterr().err
