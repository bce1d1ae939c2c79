"""Find the ops that XLA may compile, and write them so that it computes what TensorFlow's kernels do.

Left to itself, XLA rounds `1 - x / 255` once where they round twice, regroups constants, and passes over NaN
in a minimum or a maximum. Preventing the first two costs a tenth to a third of the compiled code's speed.
It also compiles again for each shape, so an op whose shapes change from batch to batch stays outside.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.numerics.kernels import SELECTING, ULPS
from tfspeed.compiler.analysis.numerics.ranges import Ranges
from tfspeed.compiler.analysis.numerics.tolerances import Tolerances
from tfspeed.compiler.ir import Function, Op, Value, edit, families, indices_of
from tfspeed.compiler.ir.effects import parameters
from tfspeed.compiler.ir.ops import CHECKED, is_float, memoized
from tfspeed.compiler.vectorize.ragged.sizes import joined_rows

_INTEGERS = (tf.uint8, tf.int8, tf.int16, tf.uint16, tf.int32, tf.uint32, tf.int64, tf.uint64)
# Half precision is left out because XLA keeps extra bits between ops.
_TYPES = (tf.bool, *_INTEGERS, tf.float32, tf.float64)
# XLA has a fast form of these on a CPU, which checks nothing. For floats, `numerics` has a say as well.
_FOR_ANY_TYPE = (
    families.SHAPE_QUERIES
    | families.COMPARISONS - {"ApproximateEqual"}
    | families.MOVES.keys() - families.names("GatherNd EnsureShape Roll")
    | families.names(
        "Identity StopGradient Snapshot ZerosLike OnesLike Cast Select SelectV2 OneHot Neg Abs Sign Square "
        "Add AddV2 AddN BiasAdd Sub Mul SquaredDifference Maximum Minimum Relu Relu6 ClipByValue Sum Max Min"
    )
)
_FOR_INTEGERS = families.DIVISIONS | families.names(
    "LogicalNot LogicalAnd LogicalOr All Any Prod Invert PopulationCount BitwiseAnd BitwiseOr BitwiseXor "
    "LeftShift RightShift"
)
_FOR_FLOATS = frozenset(ULPS) - families.NORMAL_DRAWS | families.names(
    "Div RealDiv DivNoNan MulNoNan Sqrt Floor Ceil Round Rint IsNan IsInf IsFinite LeakyRelu Softsign "
    "Mean Softmax"
)
_OPS = _FOR_ANY_TYPE | _FOR_INTEGERS | _FOR_FLOATS
_FOR_EACH_IMAGE = families.UNARY | families.IMAGE_FILTERS - {"CropAndResize"} | {"ResizeNearestNeighbor"}
_ZEROS = {tf.float32: Value.of(0, tf.int32), tf.float64: Value.of(0, tf.int64)}
_QUOTIENTS = families.names("Div RealDiv DivNoNan")
_ARITHMETIC = _QUOTIENTS | families.names("AddV2 Sub Mul Neg Abs Sqrt Minimum Maximum")
_REARRANGING = families.names(
    "Cast Identity Reshape ExpandDims Squeeze Transpose ReverseV2 Slice StridedSlice"
)


def fusible_ops(function: Function, batched: bool) -> set[Op]:
    """Return the ops that XLA may compile. If `batched`, an unknown first axis takes only a size or two."""
    return set(_scanned(function, batched)[0])


def steady_values(function: Function, batched: bool) -> set[Value]:
    """Return the values whose shape is not fixed, and yet takes only a size or two."""
    return _scanned(function, batched)[1]


@memoized
def _scanned(function: Function, batched: bool) -> tuple[set[Op], set[Value]]:
    steady = {value for value in function.arguments if value.static or (batched and _only_rows_vary(value))}
    fixed: set[Value] = set()  # values that follow from constants and steady shapes
    found, joined = set(), joined_rows(function)
    batches = set(function.arguments if batched else ())  # their first axis is steady, if no other is

    def is_steady(value: Value) -> bool:
        return value.static or value in steady

    def is_fixed(value: Value) -> bool:
        return value.constant is not None or value in fixed

    for op in function.ops:
        inputs_steady = all(map(is_steady, op.inputs))
        follows = op.type in families.SHAPE_QUERIES or all(map(is_fixed, op.inputs))
        if op.type in _OPS and inputs_steady and follows:
            fixed.update(op.outputs)
        rows_of_batch = op.type in ("Reshape", "EnsureShape", "TensorListStack", "RaggedTensorToTensor")
        if batched and (inputs_steady or rows_of_batch):
            # A flat vector from an op outside the families holds values of every example, however many.
            steady.update(v for v in op.outputs if _only_rows_vary(v) and (inputs_steady or v.shape.rank > 1))
            if op.type in ("DecodeRaw", "Range") and not all(map(is_fixed, op.inputs)):
                steady.difference_update(v for v in op.outputs if v.shape.rank == 1)
        if batched and _keeps_first_axis(op) and (op.inputs[0] in batches or is_steady(op.inputs[0])):
            batches.update(op.outputs)
            steady.update(filter(_only_rows_vary, op.outputs))
        steady.difference_update(joined.intersection(op.outputs))
        if op.type in _OPS and inputs_steady and all(map(is_steady, op.outputs)) and _is_defined_alike(op):
            steered = [value for value in parameters(op) if not is_fixed(value)]
            if not steered or (steered == [op.inputs[1]] and _index_is_safe(op)):
                found.add(op)
    return found, steady


def _keeps_first_axis(op: Op) -> bool:
    """Return whether the op gives a result for each image of a batch, as a crop of a drawn size does."""
    if op.type == "StridedSlice" and op.inputs[0].shape.rank and op.inputs[3].constant is not None:
        first = indices_of(op, op.inputs[0].shape.rank)[0]
        return (
            first.axis == 0
            and not first.shrinks
            and (first.position is None or (first.from_start and first.to_end))
        )
    return op.type in _FOR_EACH_IMAGE


def _only_rows_vary(value: Value) -> bool:
    return bool(value.shape.rank and value.shape[1:].is_fully_defined())


def _index_is_safe(op: Op) -> bool:
    """Return whether it is proven, or can be checked, that the op's second operand stays in range."""
    if op.type == "GatherV2" and op.inputs[2].constant is not None:
        shape, axis = op.inputs[0].shape, int(op.inputs[2].constant)
        return CHECKED in op.attrs or (-len(shape) <= axis < len(shape) and shape[axis] is not None)
    return op.type == "Slice" and CHECKED in op.attrs


def _is_defined_alike(op: Op) -> bool:
    if any(value.dtype not in _TYPES for value in (*op.inputs, *op.outputs)):
        return False
    first, last, result = op.inputs[0], op.inputs[-1].constant, op.outputs[0]
    if is_float(first):
        # A reduction's axes say where a NaN spreads. A limit that is NaN does not spread at all.
        is_plain = op.type not in ("Max", "Min", "ClipByValue") or all(
            value.constant is not None and not np.isnan(value.constant).any() for value in op.inputs[1:]
        )
        return is_plain and (op.type in _FOR_ANY_TYPE or op.type in _FOR_FLOATS)
    if op.type == "OneHot":
        # XLA counts through the classes in the type of the indices.
        depth = op.inputs[1].constant
        return depth is not None and int(depth) - 1 <= first.dtype.max
    if op.type in ("LeftShift", "RightShift"):
        return last is not None and bool(np.all((last >= 0) & (last < 8 * result.dtype.size)))
    if op.type in families.DIVISIONS:
        # Zero is an error, and the least integer over -1 has no agreed value.
        return last is not None and bool(np.all(last > 0))
    return op.type in _FOR_ANY_TYPE or op.type in _FOR_INTEGERS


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
