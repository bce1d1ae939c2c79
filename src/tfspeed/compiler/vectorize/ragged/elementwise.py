"""Ops that treat each element of a row alone, and so need not know where the rows end."""

import functools

import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.compiler.vectorize.call import (
    Call,
    RaggedBatch,
    Result,
    Rule,
    each_reshaped,
    require,
    unbatchable,
)
from tfspeed.compiler.vectorize.ragged import layout
from tfspeed.compiler.vectorize.rules.casts import may_overflow
from tfspeed.compiler.vectorize.rules.elementwise import MOST_BROADCAST_AXES


def on_values(call: Call) -> Result:
    """For ops whose other operands are parameters."""
    rows = layout.first_operand(call)
    results = call.emit(rows.values, *(call.shared(i) for i in range(1, len(call.operands))))
    return [RaggedBatch(values, rows.lengths) for values in results]


def cast(call: Call) -> Result:
    if may_overflow(layout.first_operand(call).values, call.op.outputs[0].dtype):
        raise unbatchable("what becomes of a float that does not fit depends on its place")
    return on_values(call)


def bitcast(call: Call) -> Result:
    if call.rank(0) == 1 and call.op.inputs[0].dtype.size < call.op.outputs[0].dtype.size:
        raise unbatchable("it joins the elements of a row into one")
    return on_values(call)


def one_hot(call: Call) -> Result:
    if call.op.attr("axis") == 0:
        raise unbatchable("the axis that varies in length would not be the first")
    return on_values(call)


def broadcast_along_rows(call: Call) -> Result:
    positions = range(len(call.operands))
    rank = max(map(call.rank, positions))
    if rank > MOST_BROADCAST_AXES or any(
        isinstance(call.operands[i], RaggedBatch) and call.rank(i) < rank for i in positions
    ):
        raise unbatchable("the axis that varies in length would not be the first")
    long = {
        i: layout.as_rows(operand, call.size)
        for i, operand in enumerate(call.operands)
        if isinstance(operand, RaggedBatch) or (call.rank(i) == rank and call.shape(i)[0] != 1)
    }
    lengths, *others = {id(rows.lengths): rows.lengths for rows in long.values()}.values()
    if others:
        lengths = functools.reduce(lambda a, b: tf.where(a == 1, b, a), others, lengths)
        long = {i: _stretched(rows, lengths) for i, rows in long.items()}

    def operand(index: int) -> tf.Tensor:
        if index in long:
            return long[index].values
        if call.is_shared(index):
            return call.shared(index)
        shape = ([1] * rank + call.shape(index))[-rank:]
        return layout.spread(each_reshaped(call.stacked(index), shape[1:]), lengths)

    if others and call.op.attr("incompatible_shape_error") is False:
        raise unbatchable("it answers with one truth value where two lengths differ")
    return RaggedBatch(call.emit(*map(operand, positions))[0], lengths)


def _stretched(rows: RaggedBatch, lengths: tf.Tensor) -> RaggedBatch:
    """A row of one element broadcasts to any length."""
    require((rows.lengths == lengths) | (rows.lengths == 1), "Incompatible shapes")
    owners = layout.owners(lengths)
    within = tf.minimum(layout.places(lengths), tf.gather(rows.lengths - 1, owners))
    return RaggedBatch(
        tf.gather(rows.values, tf.gather(layout.starts(rows.lengths), owners) + within), lengths
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(families.UNARY | {"CheckNumerics", "CheckNumericsV2"}, on_values),
    # ApproximateEqual does not broadcast: a row of one element is an error beside a longer one.
    **dict.fromkeys(families.BROADCASTING - {"ApproximateEqual"}, broadcast_along_rows),
    "Cast": cast,
    "Bitcast": bitcast,
    "OneHot": one_hot,
}
