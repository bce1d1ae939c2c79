"""Reduce or count each row. An empty row gives what the op gives for an empty tensor."""

import numpy as np
import tensorflow as tf

from tfspeed.compiler.vectorize.call import Call, RaggedBatch, Result, each_reshaped, require, unbatchable
from tfspeed.compiler.vectorize.ragged import layout

_SEGMENTED = {
    "Sum": tf.math.unsorted_segment_sum,
    "Mean": tf.math.unsorted_segment_sum,
    "Prod": tf.math.unsorted_segment_prod,
    "Min": tf.math.unsorted_segment_min,
    "Max": tf.math.unsorted_segment_max,
}


def reduce_each_row(call: Call) -> Result:
    rows, kind = layout.first_operand(call), call.op.type
    axes = (call.constant(1).reshape(-1) % call.rank(0)).tolist()
    if 0 not in axes:
        return RaggedBatch(call.emit(rows.values, call.constant(1))[0], rows.lengths)
    dtype = rows.values.dtype
    if dtype.is_floating or dtype.is_complex:
        return _reduce_floats(call, rows, axes)
    if kind == "Mean":
        raise unbatchable("it takes the mean of whole numbers")
    values = tf.cast(rows.values, tf.int32) if dtype == tf.bool else rows.values
    reduce_segments = _SEGMENTED[{"All": "Min", "Any": "Max"}.get(kind, kind)]
    reduced = reduce_segments(values, layout.row_ids(rows.lengths), call.size)
    reduced = reduced > 0 if dtype == tf.bool else reduced
    return each_reshaped(call.emit(reduced, [axis for axis in axes if axis])[0], call.result_shape())


def _reduce_floats(call: Call, rows: RaggedBatch, axes: list[int]) -> tf.Tensor:
    """Reduce padded rows: segment kernels add less exactly, and differ on NaN, infinity and empty rows."""
    kind, dtype = call.op.type, rows.values.dtype
    if kind == "Mean" and dtype not in (tf.float32, tf.float64):
        raise unbatchable("the sum of its values may not fit their type")
    neutral = {"Prod": 1, "Min": np.inf, "Max": -np.inf}.get(kind, 0)
    inner = layout.inner_shape(rows)
    padded, shifted = layout.to_dense(rows, [-1, *inner], tf.constant(neutral, dtype)), [a + 1 for a in axes]
    if kind != "Mean":
        return each_reshaped(call.emit(padded, shifted)[0], call.result_shape())
    counts = tf.cast(rows.lengths, dtype) * int(np.prod([inner[axis - 1] for axis in axes if axis]))
    sums = each_reshaped(tf.reduce_sum(padded, shifted), call.result_shape())
    return sums / each_reshaped(counts, [1] * len(call.result_shape()))


def count_values(call: Call) -> Result:
    rows = layout.first_operand(call)
    if call.rank(0) != 1 or call.shape(2) != [0]:
        raise unbatchable("it counts a matrix, or with weights")
    require(rows.values >= 0, "Input arr must be non-negative!")
    return tf.raw_ops.RaggedBincount(
        splits=tf.cast(layout.splits(rows.lengths), tf.int64),
        values=rows.values,
        size=tf.constant(call.constant(1), rows.values.dtype),
        weights=call.shared(2),
        binary_output=call.op.attr("binary_output"),
    )


RULES = {
    **dict.fromkeys((*_SEGMENTED, "All", "Any"), reduce_each_row),
    "DenseBincount": count_values,
}
