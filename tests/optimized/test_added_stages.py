"""Stages added to an optimized dataset give the original's data, and harmless ones keep the rewrites."""

import copy
import weakref

import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import Dataset, apply, slices

from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.internals.data.rebuilding import as_written, reads_optimized


def fallible():
    texts = slices(np.array(["n/a" if i == 9 else str(i) for i in range(20)]))
    return texts.map(tf.strings.to_number).repeat(2).batch(4)


def seeded():
    return (
        Dataset.range(20)
        .map(lambda n: tf.random.uniform([], seed=1) + tf.cast(n, tf.float32))
        .padded_batch(2)
    )


def logarithms():
    return Dataset.range(1, 40).map(lambda n: tf.math.log(tf.cast(n, tf.float32))).batch(16)


def shuffled():
    return Dataset.range(20).map(lambda n: n * 2).batch(2).shuffle(5, seed=1)


def optimized(dataset):
    return apply("batch-map parallel-map prefetch", dataset, AccessPattern(), verify=False, takeover=True)


def epochs(dataset):
    return [[np.asarray(batch).tolist() for batch in dataset] for _ in range(2)]


@pytest.mark.parametrize(
    ("build", "add"),
    [
        (fallible, lambda d: d.ignore_errors()),
        (
            fallible,
            lambda d: d.prefetch(1).map(lambda x: x + 1).apply(lambda e: e.ignore_errors(True)).take(99),
        ),
        (fallible, lambda d: d.take(1).concatenate(d).shuffle(3, seed=2).ignore_errors()),
        (fallible, lambda d: Dataset.zip(d, d).ignore_errors()),
        (fallible, lambda d: Dataset.range(2).flat_map(lambda _: d).ignore_errors()),
        (fallible, lambda d: Dataset.from_tensor_slices([d.take(9)]).flat_map(lambda e: e).ignore_errors()),
        (seeded, lambda d: d.take(2).repeat(3)),
        (seeded, lambda d: Dataset.zip(d, Dataset.range(2)).map(lambda x, _: x).repeat(3)),
        (seeded, lambda d: d.concatenate(d)),
        (logarithms, lambda d: d.map(lambda x: tf.cast(x * 1e6, tf.int32))),
        (shuffled, lambda d: d.repeat(2)),
    ],
)
def test_a_stage_that_could_tell_reads_the_pipeline_as_written(build, add):
    ours = add(optimized(build()))
    assert not reads_optimized(ours)
    assert epochs(ours) == epochs(add(build()))


def test_compiled_readers_get_it_too():
    def total(dataset):
        return dataset.reduce(0.0, lambda sum, x: sum + tf.reduce_sum(x))

    fast, expected = optimized(fallible()), total(fallible().ignore_errors())
    assert total(fast.ignore_errors()) == expected
    assert tf.function(lambda: total(fast.ignore_errors()), autograph=False)() == expected


@pytest.mark.parametrize(
    "add",
    [
        lambda d: d.prefetch(2).repeat(2).map(lambda x: x / 2, 2),
        lambda d: d.repeat().take(25),
        lambda d: d.unbatch().shuffle(4, seed=1).padded_batch(3).cache(),
        lambda d: d.enumerate().map(lambda _, x: x).with_options(tf.data.Options()).skip(1),
        lambda d: Dataset.zip(d, optimized(seeded())).rebatch(3),
        lambda d: d.window(2).flat_map(lambda w: w.batch(2)).scan(0, lambda n, x: (n + 1, x)),
    ],
)
def test_a_harmless_stage_keeps_the_rewrites(add):
    ours = add(optimized(seeded()))
    assert reads_optimized(ours)
    assert epochs(ours) == epochs(add(seeded()))


def test_nothing_but_the_program_keeps_an_optimized_dataset_alive():
    fast = optimized(shuffled())
    longer = fast.prefetch(1)
    iterators = [iter(fast), iter(longer)]
    assert all(len(next(iterator)) == 2 for iterator in iterators)
    alive = weakref.ref(fast)
    del fast, longer, iterators
    assert alive() is None


def test_a_root_that_is_added_behind_compiled_arithmetic_gets_no_negative_number():
    written = slices(np.full((8, 64, 64, 3), 255, "uint8")).map(lambda x: 1 - tf.cast(x, tf.float32) / 255)
    fast = apply("batch-map fuse", written.batch(4), AccessPattern(), verify=False, takeover=True)
    assert "xla" in fast.shape
    assert reads_optimized(fast.map(lambda x: x * 2))
    assert [np.unique(batch).tolist() for batch in fast.map(tf.sqrt)] == [[0], [0]]


def test_an_added_stage_is_not_stamped_and_a_copy_of_it_is_watched_too():
    ours = optimized(shuffled()).take(3)
    list(ours), as_written(ours)
    assert vars(ours).keys() == vars(shuffled().take(3)).keys()
    duplicate = copy.copy(ours)
    del ours
    assert reads_optimized(duplicate)
