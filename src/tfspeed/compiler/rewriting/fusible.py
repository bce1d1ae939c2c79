"""Find the ops that XLA computes as TensorFlow does, and without compiling again for every batch."""

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.numerics.errors import ULPS
from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.effects import parameters
from tfspeed.compiler.ir.ops import CHECKED, Function, Op, Value, is_float

# Half precision is left out because XLA keeps extra bits between ops.
_TYPES = (
    tf.bool,
    tf.uint8,
    tf.int8,
    tf.int16,
    tf.uint16,
    tf.int32,
    tf.uint32,
    tf.int64,
    tf.uint64,
    tf.float32,
    tf.float64,
)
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
# The number of rows that these give depends on the data.
_DATA_SIZED = families.names("Where Unique DynamicPartition StringSplit StringSplitV2 RaggedRange")


def fusible_ops(function: Function, batched: bool) -> set[Op]:
    """Return the ops that XLA may compile. If `batched`, an unknown first axis takes only a size or two."""
    steady = {value for value in function.arguments if value.static or (batched and _only_rows_vary(value))}
    fixed: set[Value] = set()  # values that follow from constants and steady shapes
    found = set()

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
        if batched and op.type not in _DATA_SIZED and (inputs_steady or rows_of_batch):
            # A flat vector from an op outside the families holds values of every example, however many.
            steady.update(v for v in op.outputs if _only_rows_vary(v) and (inputs_steady or v.shape.rank > 1))
            if op.type in ("DecodeRaw", "Range") and not all(map(is_fixed, op.inputs)):
                steady.difference_update(v for v in op.outputs if v.shape.rank == 1)
        if op.type in _OPS and inputs_steady and all(map(is_steady, op.outputs)) and _is_defined_alike(op):
            steered = [value for value in parameters(op) if not is_fixed(value)]
            if not steered or (steered == [op.inputs[1]] and _index_is_safe(op)):
                found.add(op)
    return found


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
