"""Batch the ops that treat each element of a row alone, and so need not know where the rows end."""

import functools
from collections.abc import Mapping

import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.compiler.vectorize.call import Call, RaggedBatch, Result, each_reshaped, require, unbatchable
from tfspeed.compiler.vectorize.ragged import layout
from tfspeed.internals.graph import graphs


def on_values(call: Call) -> Result:
    """Apply an op to the values of all rows at once. Its other operands must be parameters."""
    rows = layout.first_operand(call)
    results = call.emit(rows.values, *call.parameters())
    return [RaggedBatch(values, rows.lengths) for values in results]


def bitcast(call: Call) -> Result:
    if call.rank(0) == 1 and call.op.inputs[0].dtype.size < call.op.outputs[0].dtype.size:
        raise unbatchable("it joins the elements of a row into one")
    return on_values(call)


def one_hot(call: Call) -> Result:
    if call.op.attr("axis") == 0:
        raise unbatchable(layout.NOT_FIRST)
    return on_values(call)


def clip(call: Call) -> Result:
    if call.rank(1) or call.rank(2):
        raise unbatchable("its limits are not single numbers")
    return on_values(call)


def broadcast_along_rows(call: Call) -> Result:
    positions = range(len(call.operands))
    rank = max(map(call.rank, positions))
    lacks_axes = any(isinstance(call.operands[i], RaggedBatch) and call.rank(i) < rank for i in positions)
    if rank > families.MOST_BROADCAST_AXES or lacks_axes:
        raise unbatchable(layout.NOT_FIRST)
    varying = {
        i: layout.as_rows(operand, call.size)
        for i, operand in enumerate(call.operands)
        if isinstance(operand, RaggedBatch) or (call.rank(i) == rank and operand.shape[0] != 1)
    }
    lengths, *others = {id(rows.lengths): rows.lengths for rows in varying.values()}.values()
    if others:
        lengths, varying = _of_one_length(varying)

    def operand(index: int) -> tf.Tensor:
        if index in varying:
            return varying[index].values
        if call.is_shared(index):
            return call.shared(index)
        shape = ([1] * rank + call.shape(index))[-rank:]
        return layout.repeated(each_reshaped(call.stacked(index), shape[1:]), lengths)

    if others and call.op.attr("incompatible_shape_error") is False:
        raise unbatchable("it answers with one truth value where two lengths differ")
    return RaggedBatch(call.emit(*map(operand, positions))[0], lengths)


def _of_one_length(varying: Mapping[int, RaggedBatch]) -> tuple[tf.Tensor, dict[int, RaggedBatch]]:
    """Broadcast rows against each other. As a rule they are equally long already, and are not copied."""
    first, *others = (rows.lengths for rows in varying.values())

    def broadcast() -> list[tf.Tensor]:
        lengths = functools.reduce(lambda a, b: tf.where(a == 1, b, a), others, first)
        return [lengths, *(_broadcast_rows(rows, lengths).values for rows in varying.values())]

    equal = tf.reduce_all([first == lengths for lengths in others])
    lengths, *values = graphs.rare_branch(
        equal, lambda: [first, *(r.values for r in varying.values())], broadcast
    )
    return lengths, {i: RaggedBatch(each, lengths) for i, each in zip(varying, values, strict=True)}


def _broadcast_rows(rows: RaggedBatch, lengths: tf.Tensor) -> RaggedBatch:
    """Repeat each row of one element to the given length. Any other row must have that length."""
    require((rows.lengths == lengths) | (rows.lengths == 1), "Incompatible shapes")
    row_ids = layout.row_ids(lengths)
    within = tf.minimum(layout.positions(lengths), tf.gather(rows.lengths - 1, row_ids))
    places = tf.gather(layout.starts(rows.lengths), row_ids) + within
    return RaggedBatch(tf.gather(rows.values, places), lengths)


RULES = {
    **dict.fromkeys(families.UNARY - {"Cast"} | {"CheckNumerics", "CheckNumericsV2"}, on_values),
    # ApproximateEqual does not broadcast: a row of one element is an error beside a longer one.
    **dict.fromkeys(families.BROADCASTING - {"ApproximateEqual"}, broadcast_along_rows),
    "Bitcast": bitcast,
    "OneHot": one_hot,
    "ClipByValue": clip,
}
