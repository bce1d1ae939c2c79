import numpy as np
import pytest
import tensorflow as tf
from support.oracle import as_written, noise
from support.pipelines import Dataset, apply, assert_rewrites, slices

TABLE = tf.constant(noise(20, 3))
CUTS = {
    "ahead": lambda i: TABLE[i : i + 5],
    "behind, with a step": lambda i: TABLE[i - 3 : i + 2 : 2, :2],
    "blocks": lambda i: TABLE[(i - 3) * 2 : (i - 2) * 2, tf.newaxis, -1],
    "with a row": lambda i: TABLE[i + 1 : i + 4, i % 3] * TABLE[i, 0],
    "tf.slice": lambda i: tf.slice(TABLE, [i, 0], [4, -1]),
    "tf.range": lambda i: tf.gather(TABLE, tf.range(i, i + 6, 2)),
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_window_inside_its_array_is_batched_with_all_that_follows(cut):
    def centred(i):
        window = CUTS[cut](i)
        return window[:-1] - tf.reduce_max(window, 0), window[-1]

    def build():
        return Dataset.range(3, 13).shuffle(10, seed=1).map(as_written(centred)).batch(3)

    assert_rewrites("gather-slices batch-map", build, "range | shuffle(10) | batch(3) | map", epochs=1)


@pytest.mark.parametrize(
    "starts",
    [
        lambda: Dataset.range(17),
        lambda: slices(np.array([3, -2, 5], "int32")),
        lambda: Dataset.range(9).map(lambda i: i * 2),
        lambda: Dataset.range(9).concatenate(Dataset.range(15, 19)),
        lambda: Dataset.range(9).map(lambda i: tf.cast(tf.cast(i * 100, tf.int8), tf.int32)),
    ],
    ids=["one too far", "from the end", "doubled", "joined", "wrapped round"],
)
def test_a_window_that_may_run_over_an_end_is_left_alone(starts):
    result = apply("gather-slices", starts().map(lambda i: TABLE[i : i + 5]))
    assert result.root.function.results[0].shape[0] is None
