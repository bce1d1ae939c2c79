"""Write ops so that XLA computes what TensorFlow's kernels do.

Left to itself, XLA rounds `1 - x / 255` once where they round twice, regroups constants, and passes over NaN
in a minimum or a maximum. Preventing the first two costs a tenth to a third of the compiled code's speed.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.numerics.errors import SELECTING
from tfspeed.compiler.analysis.numerics.ranges import Ranges
from tfspeed.compiler.analysis.numerics.tolerances import Tolerances
from tfspeed.compiler.ir import edit, families
from tfspeed.compiler.ir.ops import Op, Value

_ZEROS = {tf.float32: Value.of(0, tf.int32), tf.float64: Value.of(0, tf.int64)}
_QUOTIENTS = families.names("Div RealDiv DivNoNan")
_ARITHMETIC = _QUOTIENTS | families.names("AddV2 Sub Mul Neg Abs Sqrt Minimum Maximum")
_REARRANGING = families.names(
    "Cast Identity Reshape ExpandDims Squeeze Transpose ReverseV2 Slice StridedSlice"
)


def as_in_tensorflow(ops: Sequence[Op], tolerances: Tolerances) -> tuple[list[Op], set[Value]]:
    """Return the ops with guards on their rounding, and the operands whose values XLA must not be told."""
    strict = [op for op in ops if op.type not in families.COPIES and not tolerances.allow_regrouping(op)]
    guarded = {value for op in strict for value in (*op.inputs, *op.outputs) if value.dtype in _ZEROS}
    used = {value for op in ops for value in op.inputs}
    uniform = _possibly_uniform(ops)
    written: list[Op] = []
    for op in ops:
        if op.type in _QUOTIENTS and op in strict and op.inputs[0].dtype in _ZEROS:
            written += _divisor_for_each(op, unknown=op.inputs[0] not in uniform)
            op = replace(op, inputs=(op.inputs[0], *written[-1].outputs))
        result = op.outputs[0]
        value = Value(result.dtype, result.shape)
        if op.type in SELECTING:
            steps = _with_nan(op, value, tolerances.ranges)
        elif result in guarded and result in used and op.type not in families.COPIES:
            steps = _rounded(value)
        else:
            steps = ()
        if steps:
            written += [replace(op, outputs=(value,)), *steps[:-1], replace(steps[-1], outputs=(result,))]
        else:
            written.append(op)
    return written, guarded.union(_ZEROS.values())


def _rounded(value: Value) -> Sequence[Op]:
    """Return the same bits, by way of an integer op whose effect the compiler cannot know."""
    return _flipped(value, _ZEROS[value.dtype], value)


def _divisor_for_each(op: Op, unknown: bool) -> Sequence[Op]:
    """Return ops that hide from XLA that a divisor is shared, since it would multiply by the reciprocal.

    The divisor then seems to depend on the dividend, if that is `unknown` to XLA, or else on the position.
    """
    (dividend, divisor), [quotient] = op.inputs, op.outputs
    zero = _ZEROS[divisor.dtype]

    def positions(left: tf.Tensor, right: tf.Tensor) -> list[tf.Tensor]:
        shape = tf.broadcast_dynamic_shape(tf.shape(left), tf.shape(right))
        return [tf.cast(tf.reshape(tf.range(tf.reduce_prod(shape)), shape), zero.dtype)]

    if unknown and dividend.shape == quotient.shape:
        steps = [_bits(dividend)]
        [varying] = steps[0].outputs
    else:
        made, [varying] = edit.spliced(positions, op.inputs)
        steps = list(made)
    nothing = _on_bits("BitwiseAnd", varying, zero, quotient)
    return [*steps, nothing, *_flipped(divisor, nothing.outputs[0], quotient)]


def _possibly_uniform(ops: Sequence[Op]) -> set[Value]:
    """Return the values that XLA might see to repeat along an axis, as a tile does, or `x % 1`."""
    uniform = {value for op in ops for value in op.inputs if value.constant is not None}
    for op in ops:
        result = op.outputs[0]
        whole = [value not in uniform and value.shape == result.shape for value in op.inputs]
        if op.type in _REARRANGING:
            varies = op.inputs[0] not in uniform
        elif op.type in ("Select", "SelectV2"):
            varies = all(whole[1:])
        else:
            varies = op.type in _ARITHMETIC and result.dtype in _ZEROS and any(whole)
        uniform.update(() if varies else op.outputs)
    return uniform


def _flipped(value: Value, mask: Value, like: Value) -> list[Op]:
    bits = _bits(value)
    flipped = _on_bits("BitwiseXor", bits.outputs[0], mask, like)
    back = Op("Bitcast", flipped.outputs, (Value(value.dtype, like.shape),))
    return [bits, flipped, back.with_attrs(T=mask.dtype, type=value.dtype)]


def _bits(value: Value) -> Op:
    dtype = _ZEROS[value.dtype].dtype
    return Op("Bitcast", (value,), (Value(dtype, value.shape),)).with_attrs(T=value.dtype, type=dtype)


def _on_bits(op_type: str, left: Value, right: Value, like: Value) -> Op:
    return Op(op_type, (left, right), (Value(left.dtype, like.shape),)).with_attrs(T=left.dtype)


def _with_nan(op: Op, picked: Value, ranges: Ranges) -> Sequence[Op]:
    doubtful = [value for value in op.inputs if ranges[value].nan]

    def spread(result: tf.Tensor, *operands: tf.Tensor) -> list[tf.Tensor]:
        for operand in operands:
            is_nan = tf.math.is_nan(operand)
            if op.type in families.REDUCTIONS:
                is_nan = tf.reduce_any(is_nan, op.inputs[1].constant, op.attr("keep_dims"))
            result = tf.where(is_nan, tf.constant(np.nan, result.dtype), result)
        return [result]

    return edit.spliced(spread, [picked, *doubtful])[0] if doubtful else ()
