import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import apply, assert_rewrites, compiled, slices

LINES = ["1 2 3", "4", "", "5 6", "7 8 9 1", "2", "3 4"]
LABELS = np.arange(7)


def tokenize(line, label):
    words = tf.strings.split(line)
    return tf.strings.to_number(words, tf.int32), words, tf.one_hot(label, 3), label + 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"padding_values": (-1, "pad", 0.5, np.int64(0))},
        {"padded_shapes": ([6], [None], [5], []), "padding_values": (-1, "pad", 0.5, np.int64(0))},
        {"drop_remainder": True},
    ],
)
def test_the_tail_pads_its_results(settings):
    def build():
        return slices(LINES, LABELS).map(tokenize).padded_batch(3, **settings)

    shape = "slices | batch(3) | map" + " | filter" * ("drop_remainder" in settings)
    assert_rewrites("chunk-map batch-map", build, shape)


def test_what_the_head_makes_is_padded_as_before():
    def body(label):
        return tf.unique(tf.range(label) // 2)[0], tf.eye(label % 3), tf.one_hot(label, 3) * 2

    def build():
        fillers = (np.int64(-1), 7.0, 0.0)
        return slices(LABELS).map(body).padded_batch(3, ([4], [None, 3], [4]), fillers)

    assert_rewrites("batch-map", build, "slices | map | padded_batch(3) | map")


def test_what_follows_a_row_from_the_head_is_batched_and_draws_are_compared():
    def body(label):
        row = tf.unique(tf.range(label) // 2)[0]
        order = tf.sort(tf.random.shuffle(row)) + tf.random.uniform(tf.shape(row), 0, 1, tf.int64)
        return row, tf.cumsum(tf.concat([[label], order[1:]], 0)) * 2

    def build():
        return slices(LABELS).map(body).padded_batch(3)

    assert_rewrites("batch-map", build, "slices | map | batch(3) | map")


def test_the_rows_of_a_ragged_tensor_are_batched_as_they_are():
    def build():
        return slices(tf.ragged.range(LABELS)).map(lambda row: row[1:] * 2).padded_batch(3)

    assert_rewrites("batch-map", build, "slices | batch(3) | map")


def test_xla_gets_rows_only_once_they_are_padded_as_it_would_compile_for_each_batch():
    def body(label):
        row = tf.square(tf.fill([label], label) * 3) + tf.random.uniform([label], 0, 1, tf.int64)
        return tf.abs(tf.pad(row, [[0, 8 - tf.size(row)]]) - 1)

    version = compiled("batch-map fuse", slices(LABELS).map(body).batch(3), least_fused_ops=1)
    inside = {
        op.type for call in version.root.function.ops for f in call.bodies if f.compiled for op in f.ops
    }
    assert "Abs" in inside
    assert "Square" not in inside


def test_a_row_that_is_too_long_raises_the_same_error():
    written = slices(LINES, LABELS).map(tokenize).padded_batch(3, ([3], [None], [3], []))
    with pytest.raises(tf.errors.DataLossError):
        list(apply("batch-map", written, verify=False))
