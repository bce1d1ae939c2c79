"""Measure, reshape, join and pad rows, and make new ones."""

import math

import tensorflow as tf

from tfspeed.compiler.ir import Value
from tfspeed.compiler.vectorize.call import (
    Call,
    RaggedBatch,
    Result,
    Shared,
    each_reshaped,
    require,
    unbatchable,
)
from tfspeed.compiler.vectorize.prepare.idioms import ONE_ROW
from tfspeed.compiler.vectorize.ragged import layout


def query_shape(call: Call) -> Result:
    rows, dtype = layout.first_operand(call), call.op.outputs[0].dtype
    # Only the lengths are read here, and TensorFlow would skip the values along with any error in them.
    tf.raw_ops.Assert(condition=True, data=[rows.values], summarize=0)
    if call.op.type == "Rank":
        return Shared(Value.of(call.rank(0), dtype))
    lengths, inner = tf.cast(rows.lengths, dtype), layout.inner_shape(rows)
    if call.op.type == "Size":
        return lengths * math.prod(inner) if inner else lengths
    column = tf.expand_dims(lengths, 1)
    return column * [1, *[0] * len(inner)] + [0, *inner] if inner else column


def ensure_shape(call: Call) -> Result:
    rows, shape = layout.first_operand(call), call.op.attr("shape")
    if not shape.is_compatible_with(rows.shape):
        raise unbatchable("it fails for every example")
    return rows if shape.rank is None or shape[0] is None else layout.to_stacked(rows, shape)


def reshape(call: Call) -> Result:
    if call.known(1) is None:
        return _reshape_as_computed(call)
    rows, target = layout.first_operand(call), call.constant(1).reshape(-1).tolist()
    width = math.prod(layout.inner_shape(rows))
    if -1 in target[1:] or not width or 0 in target[1:]:
        raise unbatchable(layout.NOT_FIRST)
    message = f"Input to reshape does not fit the requested shape {target}"
    if target[:1] != [-1]:
        count = rows.lengths * width if width > 1 else rows.lengths
        require(count == math.prod(target), message)
        return tf.reshape(rows.values, [call.size, *target])
    step, lengths = math.prod(target[1:]), rows.lengths
    if step != width:
        lengths = layout.checked(lengths * width // step, lengths * width % step == 0, message)
    return RaggedBatch(tf.reshape(rows.values, target), lengths)


def _reshape_as_computed(call: Call) -> RaggedBatch:
    rows, result = layout.as_rows(call.operands[0], call.size), call.op.outputs[0].shape
    if not result.rank or not result[1:].is_fully_defined() or 0 in result or call.shape(1) != [result.rank]:
        raise unbatchable(layout.NOT_FIRST)
    inner, target = result[1:].as_list(), layout.as_lengths(call.stacked(1))
    counts, step = rows.lengths * math.prod(layout.inner_shape(rows)), math.prod(inner)
    lengths = counts // step
    found = tf.concat(
        [lengths[:, None], tf.broadcast_to(tf.constant(inner, tf.int32), [call.size, len(inner)])], 1
    )
    # One size may be left open.
    wrong = tf.reduce_sum(tf.where(target == found, 0, tf.where(target == -1, 1, 2)), axis=1)
    fits = (lengths * step == counts) & (wrong < 2)
    lengths = layout.checked(lengths, fits, "Input to reshape does not fit the requested shape")
    return RaggedBatch(tf.reshape(rows.values, [-1, *inner]), lengths)


def on_inner_axes(call: Call) -> Result:
    """Batch Split, SplitV and Transpose, where they leave the first axis alone."""
    position = int(call.op.type == "Split")
    rows = call.operands[position]
    if call.op.type == "Transpose":
        keeps_first = call.axes(1)[0] == 0
    else:
        keeps_first = call.axis(0 if position else 2, of=position) > 0
    if not keeps_first or not isinstance(rows, RaggedBatch):
        raise unbatchable(layout.NOT_FIRST)
    operands = [rows.values if i == position else call.shared(i) for i in range(len(call.operands))]
    return [RaggedBatch(values, rows.lengths) for values in call.emit(*operands)]


def expand_dims(call: Call) -> Result:
    rows = layout.first_operand(call)
    if int(call.constant(1).item()) % (call.rank(0) + 1) == 0:
        raise unbatchable(layout.NOT_FIRST)
    return RaggedBatch(call.emit(rows.values, call.constant(1))[0], rows.lengths)


def squeeze(call: Call) -> Result:
    rows, axes = layout.first_operand(call), [axis % call.rank(0) for axis in call.op.attr("squeeze_dims")]
    if not axes:
        raise unbatchable("the rank of its result depends on the length")
    if 0 not in axes:
        return RaggedBatch(call.emit(rows.values)[0], rows.lengths)
    require(rows.lengths == 1, "Can not squeeze dim[0], expected a dimension of 1")
    return each_reshaped(rows.values, call.result_shape())


def _of_equal_length(call: Call, count: int) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Return the values and the lengths of operands whose rows must be equally long."""
    first, *others = (layout.as_rows(operand, call.size) for operand in call.operands[:count])
    for rows in others:
        if rows.lengths is not first.lengths:
            require(rows.lengths == first.lengths, "Shapes of all inputs must match")
    return [rows.values for rows in (first, *others)], first.lengths


def pack(call: Call) -> Result:
    if call.op.attr("axis") % (call.rank(0) + 1) == 0:
        raise unbatchable(layout.NOT_FIRST)
    values, lengths = _of_equal_length(call, len(call.operands))
    return RaggedBatch(call.emit(*values)[0], lengths)


def select(call: Call) -> Result:
    """Batch Select, which broadcasts nothing. Its condition may be one for each element of a row."""
    if not call.rank(0):
        raise unbatchable("it chooses between whole rows")
    values, lengths = _of_equal_length(call, 3)
    return RaggedBatch(call.emit(*values)[0], lengths)


def unpack(call: Call) -> Result:
    rows = layout.first_operand(call)
    if call.op.attr("axis") % call.rank(0):
        return [RaggedBatch(values, rows.lengths) for values in call.emit(rows.values)]
    return list(tf.unstack(layout.to_stacked(rows, tf.TensorShape([call.op.attr("num")])), axis=1))


def concatenate(call: Call) -> Result:
    last = len(call.operands) - 1
    if call.axis(last) == 0:
        return layout.concatenated([layout.as_rows(operand, call.size) for operand in call.operands[:last]])
    values, lengths = _of_equal_length(call, last)
    return RaggedBatch(call.emit(*values, call.axis(last))[0], lengths)


def pad(call: Call) -> Result:
    rows = layout.as_rows(call.operands[0], call.size)
    dtype = rows.values.dtype
    filler = call.shared(2) if call.op.type == "PadV2" else tf.zeros([], dtype)
    if call.rank(0) > 1:
        inner = [[0, 0], *call.constant(1)[1:].tolist()]
        rows = RaggedBatch(tf.pad(rows.values, inner, constant_values=filler), rows.lengths)
    amounts = layout.as_lengths(call.stacked(1)[:, 0])
    amounts = layout.checked(amounts, amounts >= 0, "Paddings must be non-negative")
    before, after = (
        RaggedBatch(tf.fill([tf.reduce_sum(lengths), *layout.inner_shape(rows)], filler), lengths)
        for lengths in tf.unstack(amounts, 2, axis=1)
    )
    return layout.concatenated([before, rows, after])


def fit_row(call: Call) -> Result:
    """Batch the `to_tensor` of one row, into which `prepare` turns cutting and padding to a length."""
    rows, shape = call.operands[1], call.constant(0).tolist()
    if ONE_ROW not in call.op.attrs:
        raise unbatchable("it pads several rows of varying length")
    return tf.expand_dims(layout.to_dense(layout.as_rows(rows, call.size), shape[1:], call.shared(2)), 1)


def tile(call: Call) -> Result:
    rows = layout.as_rows(call.operands[0], call.size)
    if call.rank(0) != 1:
        if call.constant(1)[0] != 1:
            raise unbatchable("it repeats more than the axis that varies in length")
        return RaggedBatch(call.emit(rows.values, call.constant(1))[0], rows.lengths)
    copies = layout.as_lengths(call.stacked(1)[:, 0])
    copies = layout.checked(copies, copies >= 0, "Expected multiples[0] >= 0")
    examples = layout.row_ids(copies)
    if isinstance(call.operands[0], RaggedBatch):
        return RaggedBatch(layout.select_rows(rows, examples).values, rows.lengths * copies)
    return RaggedBatch(tf.reshape(tf.gather(call.stacked(0), examples), [-1]), copies * call.shape(0)[0])


def fill(call: Call) -> Result:
    lengths, inner = layout.requested(call, 0)
    shape = [tf.reduce_sum(lengths), *inner]
    if call.is_shared(1):
        return RaggedBatch(tf.fill(shape, call.shared(1)), lengths)
    return RaggedBatch(
        tf.reshape(layout.repeated(call.stacked(1), lengths * math.prod(inner)), shape), lengths
    )


def ragged_range(call: Call) -> Result:
    dtype = call.op.outputs[0].dtype
    if dtype not in (tf.int32, tf.int64) or call.constant(2) < 1:
        raise unbatchable("it does not count up in whole numbers")
    first, limits = call.stacked(0), call.stacked(1)
    require(first <= limits, "Requires start <= limit when delta > 0")
    splits, values = tf.raw_ops.RaggedRange(starts=first, limits=limits, deltas=call.shared(2))
    return layout.from_splits(values, splits)


RULES = {
    **dict.fromkeys(("Shape", "Size", "Rank"), query_shape),
    **dict.fromkeys(("Pad", "PadV2"), pad),
    "EnsureShape": ensure_shape,
    "Reshape": reshape,
    **dict.fromkeys(("Split", "SplitV", "Transpose"), on_inner_axes),
    "ExpandDims": expand_dims,
    "Squeeze": squeeze,
    "Pack": pack,
    "Select": select,
    "Unpack": unpack,
    "ConcatV2": concatenate,
    "RaggedTensorToTensor": fit_row,
    "Tile": tile,
    "Fill": fill,
    "Range": ragged_range,
}
