"""A quick read gives what TensorFlow's own does."""

import collections

import pytest
import tensorflow as tf

from tfspeed.internals.data.quick_reads import next_element

Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    "element",
    [
        lambda n: n,
        lambda n: ({"z": n, "a": (n + 1, tf.range(n))}, tf.strings.as_string(n), ()),
        lambda n: tf.io.parse_tensor(tf.io.serialize_tensor([n]), tf.int64),
        lambda n: (Pair(n, n + 1), None, tf.ragged.range([n])),
    ],
)
def test_elements_and_the_end_are_the_same(element):
    dataset = tf.data.Dataset.range(2).map(element)
    iterator = iter(dataset)
    assert [repr(next_element(iterator)) for _ in range(2)] == list(map(repr, dataset))
    with pytest.raises(tf.errors.OutOfRangeError):
        next_element(iterator)
