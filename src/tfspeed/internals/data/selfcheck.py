"""Check, at first use, that this TensorFlow's private names still mean what we take them to."""

import functools
import warnings

import tensorflow as tf

from tfspeed.internals.data import datasets
from tfspeed.internals.graph import graphs, resources


class Unsupported(Exception):
    pass


@functools.cache
def require_supported() -> None:
    """Raise if datasets cannot be taken apart at all, and switch off whatever else is broken."""
    written = tf.data.Dataset.range(3).batch(2)
    parts = datasets.take_apart(written)
    if parts is None or parts.arguments.keys() != {"batch_size", "drop_remainder"}:
        raise Unsupported(
            f"TensorFlow {tf.__version__} lays its datasets out in a way that tfspeed does not know"
        )
    rebuilt = datasets.build(parts.op, parts.inputs, written.element_spec, parts.arguments, {})
    if [len(batch) for [batch] in datasets.flat_iterator(rebuilt)] != [2, 1]:
        raise Unsupported(f"a dataset rebuilt on TensorFlow {tf.__version__} gives other elements")
    mutable = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    if resources.is_static_table(mutable.resource_handle):
        resources.distrust_table_names()
        warnings.warn(
            "tfspeed cannot tell static lookup tables from mutable ones here, and moves neither", stacklevel=1
        )


@functools.cache
def has_direct_calls() -> bool:
    """Return whether a map can call a function that was traced as `direct`."""
    spec = (tf.TensorSpec([], tf.int32),) * 2
    try:
        function = graphs.trace(lambda a, b: [b, a + b], spec, compiled=False, direct=True)
        pairs = datasets.of_elements([[tf.constant(1), tf.constant(2)]], spec)
        [sums] = datasets.flat_iterator(datasets.build("MapDataset", [pairs], spec, {}, {"f": function}))
    except (ValueError, tf.errors.OpError):
        return False
    return list(map(int, sums)) == [2, 3]
