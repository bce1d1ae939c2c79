"""Give a dataset a length that tf.data cannot work out, without an error for an epoch that is shorter.

An epoch is shorter where the reader has read on after an error. `assert_cardinality` would then fail at its
end, and again at every later call.
"""

import tensorflow as tf

from tfspeed.compiler.ir.kinds import Kind
from tfspeed.internals.data import datasets

# Lengths of -1 and -2 stand for "endless" and "unknown".
_SURPLUS = 3


def asserted(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    return _then(dataset, Kind.ASSERT_CARDINALITY, cardinality=length)


def asserted_once(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    """Return the dataset with this cardinality. A shorter epoch raises one error, and then ends."""
    # A zip lets go of an input that has reached its end, with or without an error.
    return _then(asserted(dataset, length), Kind.ZIP)


def declared(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    """Return the dataset with this cardinality."""
    # Only empty datasets are added, whose lengths tf.data gets wrong in just the way that is needed.
    empty = datasets.without_elements(dataset.element_spec)
    said_endless = _then(_then(empty, Kind.IGNORE_ERRORS), Kind.REPEAT, count=-1)
    endless = _joined(dataset, said_endless)
    if length == tf.data.INFINITE_CARDINALITY:
        return endless
    # To take no more than `length` would leave the end unread, with its errors and a cache's last step.
    too_long = _then(endless, Kind.TAKE, count=length + _SURPLUS)
    return _joined(too_long, _then(asserted(empty, -_SURPLUS), Kind.TAKE, count=0))


def _then(dataset: tf.data.Dataset, kind: Kind, **arguments: int) -> tf.data.Dataset:
    return datasets.build(kind.op, [dataset], dataset.element_spec, arguments, {})


def _joined(first: tf.data.Dataset, second: tf.data.Dataset) -> tf.data.Dataset:
    return datasets.build(Kind.CONCATENATE.op, [first, second], first.element_spec, {}, {})
