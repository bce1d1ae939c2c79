"""Batch the ops that write into a row by index. One out of range fails, and never reaches a neighbour."""

import tensorflow as tf

from tfspeed.compiler.vectorize.call import Call, RaggedBatch, Result, require, unbatchable
from tfspeed.compiler.vectorize.ragged import layout


def _in_step(call: Call, first: int, second: int) -> tuple[RaggedBatch, tf.Tensor]:
    """Return the rows of indices, and the values of the operand that has one element for each of them."""
    indices, others = (layout.as_rows(call.operands[i], call.size) for i in (first, second))
    if indices.values.dtype not in (tf.int32, tf.int64):
        raise unbatchable("its indices are too narrow to count through a batch")
    if indices.lengths is not others.lengths:
        require(indices.lengths == others.lengths, "Indices and values must have the same length")
    return indices, others.values


def _scattered(call: Call, at: int, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the indices and the updates, which follow them among the operands, for all rows at once."""
    if call.rank(at) != 2 or call.op.attr("bad_indices_policy") == b"IGNORE":
        raise unbatchable("its indices are not a list of tuples that must be in range")
    indices, updates = _in_step(call, at, at + 1)
    if not layout.inner_shape(indices)[0]:
        raise unbatchable("its indices are empty tuples")
    first = tf.cast(layout.among_all(indices.values[:, :1], indices.lengths, lengths), indices.values.dtype)
    return tf.concat([first, indices.values[:, 1:]], axis=1), updates


def scatter_into(call: Call) -> Result:
    rows = layout.as_rows(call.operands[0], call.size)
    return RaggedBatch(call.emit(rows.values, *_scattered(call, 1, rows.lengths))[0], rows.lengths)


def scatter_into_zeros(call: Call) -> Result:
    lengths, inner = layout.requested(call, 2)
    indices, updates = _scattered(call, 0, lengths)
    shape = tf.cast(tf.stack([tf.reduce_sum(lengths), *inner]), indices.dtype)
    return RaggedBatch(call.emit(indices, updates, shape)[0], lengths)


def unsorted_segments(call: Call) -> Result:
    if call.rank(1) != 1 or call.shape(2):
        raise unbatchable("its segments are not numbered by a vector")
    ids, values = _in_step(call, 1, 0)
    lengths = layout.as_lengths(call.stacked(2))
    lengths = layout.checked(lengths, lengths >= 0, "num_segments must not be negative")
    # A negative id drops its value.
    moved = tf.cast(layout.among_all(ids.values, ids.lengths, lengths, negative=True), ids.values.dtype)
    total = tf.cast(tf.reduce_sum(lengths), call.op.inputs[2].dtype)
    return RaggedBatch(call.emit(values, moved, total)[0], lengths)


def sorted_segments(call: Call) -> Result:
    """Batch SegmentSum and its like. A row has as many segments as its last id says."""
    if call.rank(1) != 1:
        raise unbatchable("its segments are not numbered by a vector")
    ids, values = _in_step(call, 1, 0)
    last = tf.gather(tf.pad(ids.values, [[1, 0]]), tf.cumsum(ids.lengths))
    lengths = tf.where(ids.lengths > 0, layout.as_lengths(last) + 1, 0)
    lengths = layout.checked(lengths, lengths >= 0, "segment ids must be >= 0")
    moved = tf.cast(layout.among_all(ids.values, ids.lengths, lengths), ids.values.dtype)
    return RaggedBatch(call.emit(values, moved)[0], lengths)


RULES = {
    **{f"TensorScatter{how}": scatter_into for how in ("Update", "Add", "Sub", "Min", "Max")},
    "ScatterNd": scatter_into_zeros,
    **{f"UnsortedSegment{how}": unsorted_segments for how in ("Sum", "Prod", "Min", "Max")},
    **{f"Segment{how}": sorted_segments for how in ("Sum", "Prod", "Min", "Max")},
}
