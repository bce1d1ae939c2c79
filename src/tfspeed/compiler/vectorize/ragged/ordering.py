"""Batch the ops that work along a row in order: scans, sorts, the place of an extreme, and rolls."""

import numpy as np
import tensorflow as tf

from tfspeed.compiler.vectorize.call import Call, RaggedBatch, Result, require, unbatchable
from tfspeed.compiler.vectorize.ragged import layout
from tfspeed.compiler.vectorize.ragged.packed import loop_over_rows
from tfspeed.internals.graph import graphs


def scan(call: Call) -> Result:
    rows = layout.first_operand(call)
    if call.axis(1):
        return RaggedBatch(call.emit(rows.values, call.axis(1))[0], rows.lengths)
    dtype = rows.values.dtype
    neutral = tf.constant(int(call.op.type == "Cumprod"), dtype)
    [scanned] = call.emit(layout.to_dense(rows, [-1, *layout.inner_shape(rows)], neutral), 1)
    return layout.from_dense(scanned, rows.lengths)


def _padded_with_extreme(rows: RaggedBatch, lowest: bool) -> tf.Tensor:
    """Pad the rows with a number that can only tie with theirs. Of equal numbers, the first one wins."""
    dtype = rows.values.dtype
    if dtype not in (tf.int32, tf.int64, tf.float32, tf.float64):
        raise unbatchable("it orders numbers of an unusual type")
    limits = (-np.inf, np.inf) if dtype.is_floating else (dtype.min, dtype.max)
    return layout.to_dense(rows, [-1, *layout.inner_shape(rows)], tf.constant(limits[not lowest], dtype))


def place_of_extreme(call: Call) -> Result:
    rows = layout.first_operand(call)
    if call.axis(1):
        return RaggedBatch(call.emit(rows.values, call.axis(1))[0], rows.lengths)
    require(rows.lengths > 0, "Reduction axis 0 is empty")
    return call.emit(_padded_with_extreme(rows, lowest=call.op.type == "ArgMax"), 1)


def largest(call: Call) -> Result:
    """Batch TopKV2, by which `tf.sort` and `tf.argsort` work too."""
    rows = layout.as_rows(call.operands[0], call.size)
    if call.rank(0) > 1:
        return [RaggedBatch(part, rows.lengths) for part in call.emit(rows.values, call.shared(1))]
    if not call.op.attr("sorted") or call.shape(1):
        raise unbatchable("the order of its results depends on the length")
    counts = layout.as_lengths(call.stacked(1))
    counts = layout.checked(
        counts, (counts >= 0) & (counts <= rows.lengths), "input must have at least k columns"
    )

    def at_once() -> list[tf.Tensor]:
        most = tf.cast(tf.reduce_max(counts), call.op.inputs[1].dtype)
        found = call.emit(_padded_with_extreme(rows, lowest=True), most)
        return [layout.from_dense(part, counts).values for part in found]

    def one_by_one() -> list[tf.Tensor]:
        return [p.values if isinstance(p, RaggedBatch) else tf.reshape(p, [-1]) for p in loop_over_rows(call)]

    if not rows.values.dtype.is_floating:
        return [RaggedBatch(values, counts) for values in at_once()]
    # Where NaN ends up depends on all the other numbers, and so on the padding.
    parts = graphs.rare_branch(~tf.reduce_any(tf.math.is_nan(rows.values)), at_once, one_by_one)
    return [RaggedBatch(values, counts) for values in parts]


def roll(call: Call) -> Result:
    rows = layout.first_operand(call)
    if call.axes(2).reshape(-1).tolist() != [0] or call.op.inputs[1].dtype != tf.int32:
        raise unbatchable("it rolls another axis than the one that varies in length")
    moved = tf.reshape(call.stacked(1), [-1]) % tf.maximum(rows.lengths, 1)
    kept = rows.lengths - moved
    return layout.concatenated([layout.slices(rows, kept, moved), layout.slices(rows, 0, kept)])


RULES = {
    **dict.fromkeys(("Cumsum", "Cumprod"), scan),
    **dict.fromkeys(("ArgMax", "ArgMin"), place_of_extreme),
    "TopKV2": largest,
    "Roll": roll,
}
