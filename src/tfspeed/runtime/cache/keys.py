"""The hashes by which an example is looked up. Each takes a batch, and gives an int64 for each example."""

from collections.abc import Sequence

import tensorflow as tf


def first_hash(values: Sequence[tf.Tensor]) -> tf.Tensor:
    prints = [tf.fingerprint(value) for value in values]
    return tf.bitcast(prints[0] if len(prints) == 1 else tf.fingerprint(tf.concat(prints, axis=1)), tf.int64)


def second_hash(values: Sequence[tf.Tensor]) -> tf.Tensor:
    """64 bits alone would confuse two of a hundred million examples once in a few thousand jobs."""
    return first_hash([_salted(value) for value in values])


def _salted(value: tf.Tensor) -> tf.Tensor:
    if value.dtype == tf.string:
        return tf.strings.join(["#", value])
    rows = tf.reshape(value, [-1, value.shape[1:].num_elements()])
    return tf.concat([rows[:, :1], rows], axis=1)
