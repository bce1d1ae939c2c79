import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import Dataset, apply, assert_rewrites, slices


def rows():
    return slices(np.array([3, 0, 0, 11, 1, 2])).map(
        lambda n: (tf.range(n), tf.as_string(tf.fill([n, 2], n)))
    )


@pytest.mark.parametrize(
    ("apart", "drop", "shape"),
    [
        (Dataset.unbatch, False, "slices | map | map | rebatch(4)"),
        (
            lambda d: d.flat_map(lambda *row: Dataset.from_tensor_slices(row)),
            True,
            "slices | map | rebatch(4)",
        ),
        (
            lambda d: d.flat_map(lambda x, _: Dataset.from_tensor_slices(x[1:])),
            False,
            "slices | map | map | rebatch(4)",
        ),
    ],
)
def test_rows_are_cut_into_the_same_blocks(apart, drop, shape):
    assert_rewrites("join-rows", lambda: apart(rows()).batch(4, drop_remainder=drop), shape, epochs=1)


def test_rows_that_were_made_in_chunks_are_joined_by_chunks():
    def build():
        # The filter drops all of the second chunk.
        made = slices([0, 1, 2, 3, 5, 5, 5, 5, 3]).map(lambda n: (tf.range(n), tf.fill([n, 2], n)))
        return made.filter(lambda x, _: tf.size(x) < 5).unbatch().batch(4)

    assert_rewrites("chunk-map join-rows", build, "slices | batch(4) | map | map | rebatch(4)", epochs=1)


def test_no_seeded_draw_is_used_up_ahead_of_an_early_stop():
    def build():
        drawn = Dataset.range(200).map(lambda _: tf.random.uniform([5], seed=1))
        return drawn.flat_map(lambda x: Dataset.from_tensor_slices(x[1:])).batch(3).take(2).repeat(4)

    assert_rewrites("join-rows", build, "range | map | map | rebatch(3) | take(2) | repeat(4)", epochs=1)


def test_skipped_errors_keep_the_rows_apart():
    assert apply("join-rows", rows().unbatch().batch(4).ignore_errors()).codes == {"ignore-errors"}
