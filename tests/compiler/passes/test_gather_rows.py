import numpy as np
import pytest
import tensorflow as tf
from support.oracle import noise
from support.pipelines import (
    Dataset,
    apply,
    assert_rewrites,
    assert_same_elements,
    compiled,
    epoch,
    slices,
)

from tfspeed.internals.data import datasets

ROWS = {"x": noise(23, 4, 4), "y": np.arange(23), "name": [f"row {n}" for n in range(23)]}


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: slices(ROWS).batch(4, drop_remainder=True), "range | batch(4) | map"),
        (
            lambda: slices(ROWS).skip(2).shuffle(9, seed=1).repeat(2).shard(2, 1).take(15).batch(4),
            "range | skip(2) | shuffle(9) | repeat(2) | shard | take(15) | batch(4) | map",
        ),
        (lambda: Dataset.zip(slices(ROWS), slices(np.arange(18))).batch(4), "range | batch(4) | map"),
    ],
    ids=["plain", "selections", "zip"],
)
def test_batches_are_gathered_in_the_same_order(build, shape):
    assert_rewrites("gather-rows", build, shape)


def test_the_gather_joins_a_batched_map_with_its_seeded_draws():
    def build():
        jitter = slices(ROWS).shuffle(9, seed=1).map(lambda row: row["x"] + tf.random.uniform([], seed=2))
        return jitter.batch(4)

    assert_rewrites("batch-map gather-rows", build, "range | shuffle(9) | batch(4) | map")


def test_the_users_shuffle_carries_on():
    ours, theirs = (slices(ROWS).shuffle(23, seed=1).batch(4) for _ in range(2))
    assert_same_elements(ours, theirs)
    assert_same_elements(apply("gather-rows", ours), theirs)
    fixed = slices(np.arange(23)).shuffle(23, reshuffle_each_iteration=False).take(12).batch(4)
    np.testing.assert_array_equal(epoch(apply("gather-rows", fixed)), epoch(fixed))


def test_the_arrays_are_not_copied():
    source = slices(noise(23, 64))
    [captured] = compiled("gather-rows", source.batch(4)).root.function.captures
    assert captured is datasets.source_tensors(source)[0]


def test_ragged_rows_and_lists_of_files_are_left_alone():
    ragged = apply("gather-rows", slices(tf.ragged.constant([[1], [2, 3]] * 4)).batch(4))
    assert (ragged.shape, ragged.codes) == ("slices | batch(4)", {"not-dense"})
    files = slices(ROWS["name"]).batch(4).map(lambda names: tf.io.read_file(names[0]))
    assert apply("gather-rows", files).shape == "slices | batch(4) | map"
