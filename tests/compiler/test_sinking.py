import pytest
import tensorflow as tf
from support.oracle import as_written
from support.pipelines import Dataset, assert_rewrites

TABLE = tf.constant([5, 6, 7], tf.int64)


def padded_if_short(n):
    row = tf.range(n)
    padded = tf.pad(row, [[0, 3 - tf.size(row)]])
    return tf.reduce_sum(tf.cond(tf.size(row) < 3, lambda: padded, lambda: row))


def looked_up_if_known(n):
    found = tf.gather(TABLE, n) * 2
    return tf.switch_case(tf.cast(n // 3, tf.int32), [lambda: found + n, lambda: -n])


@pytest.mark.parametrize("body", [padded_if_short, looked_up_if_known])
def test_an_op_that_only_a_branch_reads_does_not_fail_for_the_other_examples(body):
    assert_rewrites(
        "batch-map", lambda: Dataset.range(7).map(as_written(body)).batch(4), "range | batch(4) | map", 1
    )
