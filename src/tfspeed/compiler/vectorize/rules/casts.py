"""Batch casts. One is not elementwise: that of a float to a narrow integer that cannot hold it.

The kernel's vector instructions saturate such a value, and the code for the elements left over wraps it.
Which of the two an element meets depends on its place, the size of the tensor and the number of threads.
"""

import math

import tensorflow as tf

from tfspeed.compiler.vectorize.call import Call, Result, loop_over_examples, unbatchable
from tfspeed.compiler.vectorize.ragged import layout
from tfspeed.compiler.vectorize.ragged.elementwise import on_values
from tfspeed.compiler.vectorize.rules.elementwise import same_op
from tfspeed.internals.graph import graphs

_NARROW = (tf.uint8, tf.int8, tf.uint16, tf.int16, tf.uint32)
_ZERO_FOR_NAN = (tf.uint8, tf.uint16)  # on both paths; NaN gets past a clip


def cast(call: Call) -> Result:
    """Cast the whole batch, or one example at a time if a float in it does not fit."""
    values, dtype = call.stacked(0), call.op.outputs[0].dtype
    if not _may_overflow(values, dtype):
        return same_op(call)
    if values.dtype.is_complex:
        return loop_over_examples(call)
    low, high = (tf.cast(float(end), values.dtype) for end in (dtype.min - 1, dtype.max + 1))
    fits = (tf.reduce_min(values) > low) & (tf.reduce_max(values) < high)
    return graphs.rare_branch(fits, lambda: call.emit(values), lambda: loop_over_examples(call))


def cast_rows(call: Call) -> Result:
    if _may_overflow(layout.first_operand(call).values, call.op.outputs[0].dtype):
        raise unbatchable("a float that overflows the integer type could give another value in a batch")
    return on_values(call)


def _may_overflow(values: tf.Tensor, dtype: tf.DType) -> bool:
    if dtype not in _NARROW or not (values.dtype.is_floating or values.dtype.is_complex):
        return False
    low, high = _limits(values)
    return not (dtype in _ZERO_FOR_NAN and dtype.min <= low and high <= dtype.max)


def _limits(values: tf.Tensor) -> tuple[float, float]:
    """Return whole numbers that the values lie between, as far as a clip just before shows."""
    op = values.op
    if op.type == "Const" and values.shape.rank == 0:
        number = float(tf.get_static_value(values))
        if math.isfinite(number):
            return math.floor(number), math.ceil(number)
    if op.type in ("Identity", "Round", "Rint", "Floor", "Ceil"):
        return _limits(op.inputs[0])
    if op.type in ("Minimum", "Maximum") and any(part.op.type == "Const" for part in op.inputs):
        pick = min if op.type == "Minimum" else max
        lows, highs = zip(*map(_limits, op.inputs), strict=True)
        return pick(lows), pick(highs)
    return -math.inf, math.inf


RULES = {"Cast": cast}
ROW_RULES = {"Cast": cast_rows}
