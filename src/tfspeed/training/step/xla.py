"""Tell which ops of a traced step mean the same with XLA and without it. Only those listed as safe do.

XLA makes other draws of a seed, drops assertions and clamps indices, and its rounding can turn into NaN or
another integer. So the prelude, which is all that depends on no weight, stays as the script has it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.internals.graph import graphs
from tfspeed.internals.keras import step_traces
from tfspeed.refusal import Refusal

_MOVES = families.names(
    "Identity IdentityN StopGradient PreventGradient Snapshot Const Placeholder NoOp Cast Bitcast Reshape "
    "ExpandDims Squeeze Transpose ReverseV2 Tile BroadcastTo Pad PadV2 MirrorPad MirrorPadGrad Pack Unpack "
    "ConcatV2 Split SplitV Fill ZerosLike OnesLike EnsureShape DepthToSpace SpaceToDepth SpaceToBatchND "
    "BatchToSpaceND Select SelectV2"
)
# These are alike only for ordinary numbers. One kernel makes NaN of 0 * inf, or keeps it, and the other not.
_ALIKE_FOR_ORDINARY_NUMBERS = families.names(
    "Maximum Minimum Relu Relu6 LeakyRelu ArgMax ArgMin MaxPool MaxPool3D MaxPoolGrad MaxPool3DGrad ReluGrad "
    "Relu6Grad LeakyReluGrad EluGrad SeluGrad SigmoidGrad SqrtGrad RsqrtGrad ReciprocalGrad"
)
_NOT_AT_ZERO = {"SqrtGrad": 0, "SeluGrad": 1}  # the place of the operand
_ORDINARY = 2.0**31  # A smaller number has a finite cube, and fits an int32.
# Each of these gives the same result up to rounding, and raises no error.
_ALIKE = (
    _MOVES
    | _ALIKE_FOR_ORDINARY_NUMBERS
    | families.SHAPE_QUERIES
    | families.COMPARISONS
    | families.names(
        "If StatelessIf Add AddV2 AddN Sub Mul MulNoNan DivNoNan Neg Abs Sign Floor Ceil Round Square "
        "SquaredDifference Sqrt Rsqrt Exp Expm1 Log Log1p Sin Cos Tanh Erf Erfc Xlogy Xdivy "
        "IsNan IsInf IsFinite LogicalNot LogicalAnd LogicalOr BitwiseAnd BitwiseOr BitwiseXor "
        "Elu Selu Softplus Softsign Sigmoid Softmax LogSoftmax SoftplusGrad SoftsignGrad TanhGrad "
        "Sum Mean Prod All Any Cumsum L2Loss OneHot "
        "MatMul BatchMatMulV2 BatchMatMulV3 Einsum BiasAdd BiasAddGrad SoftmaxCrossEntropyWithLogits "
        "Conv2D Conv2DBackpropInput Conv2DBackpropFilter Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2 "
        "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter "
        "AvgPool AvgPoolGrad AvgPool3D AvgPool3DGrad "
        "FusedBatchNormV3 FusedBatchNormGradV3 MatrixBandPart Range BroadcastGradientArgs ConcatOffset "
        "ReadVariableOp VariableShape AssignVariableOp AssignAddVariableOp AssignSubVariableOp"
    )
)
_ALIKE_FOR_FLOATS = families.DIVISIONS | families.names("Pow Reciprocal")
# These are alike if their other operands come from shapes and constants, which XLA checks as it compiles.
_DATA_OPERANDS = {
    **dict.fromkeys(("Slice", "StridedSlice", *_ALIKE_FOR_FLOATS), (0,)),
    "StridedSliceGrad": (4,),
    **dict.fromkeys(families.names("Max Min DynamicStitch InvertPermutation ListDiff"), ()),
}
_LABELLED = "SparseSoftmaxCrossEntropyWithLogits"
# These are alike if their second operand holds no index that is out of range.
_INDEXED = families.names(
    f"{_LABELLED} GatherV2 ResourceGather ResourceScatterAdd ResourceScatterSub UnsortedSegmentSum"
)
_UNSEEDED_DRAWS = families.names("RandomUniform RandomStandardNormal TruncatedNormal")
_OF_SHAPES = families.SHAPE_QUERIES | {"VariableShape"}


@dataclass
class PreludeSplit:
    """Holds a step's ops, in order, in two parts. Constants are in neither, since both may need them."""

    prelude: list[tf.Operation] = field(default_factory=list)
    rest: list[tf.Operation] = field(default_factory=list)
    # A read of a counter or a seed that the step has assigned before, and the value that it assigned.
    forwarded: dict[tf.Operation, tf.Tensor] = field(default_factory=dict)
    indices: list[tuple[tf.Tensor, int]] = field(default_factory=list)  # each must be below its size


def split(trace: Any) -> PreludeSplit:
    """Split a trace without seeded ops into its prelude and the rest, or raise Refusal."""
    found = PreludeSplit()
    written: dict[tf.Operation, tf.Operation] = {}  # by handle, the last op that may write
    early = {tensor.op for tensor in trace.graph.inputs if tensor.dtype != tf.resource}
    varying = {tensor.op for tensor in trace.graph.inputs}
    for op in step_traces.live_operations(trace.graph):
        if op.type == "Placeholder":
            continue
        places = {place for place, given in enumerate(op.inputs) if given.op in varying}
        is_alike = _is_alike(op.name, op.node_def, places)
        if op.type == "ReadVariableOp" and op.outputs[0].dtype.is_integer:
            if (last := written.get(op.inputs[0].op)) is None:
                early |= {op} if op.inputs[0].op.type == "Placeholder" else set()
            elif last.type == "AssignVariableOp" and last.inputs[1].op in early:
                early.add(op)
                found.forwarded[op] = last.inputs[1]
        elif all(given.op in early for given in op.inputs) and _may_run_early(op, is_alike):
            early.add(op)
        else:
            written.update({given.op: op for given in op.inputs if given.dtype == tf.resource})
        if (places or not is_alike or graphs.is_stateful(op.type)) and op.type not in _OF_SHAPES:
            varying.add(op)
        if op in early:
            found.prelude += [op] * (op in varying)
            continue
        found.rest.append(op)
        if op.type in _INDEXED and op.inputs[1].op in early:
            found.indices.append((op.inputs[1], _size_indexed_by(op)))
        elif not is_alike:
            raise _refusal(op.type)
        for name, node in _inner_nodes(op):
            if _needs_ordinary_numbers(node) or not _is_alike(name, node, set(range(len(node.input)))):
                raise _refusal(node.op)
    return found


def conditions(op: tf.Operation, operands: Sequence[tf.Tensor]) -> Iterator[tf.Tensor]:
    """Yield tensors that must be all true for this op of the rest to be alike on these operands."""
    if _needs_ordinary_numbers(op.node_def):
        for given, operand in zip(op.inputs, operands, strict=True):
            # A constant, such as a bound of infinity, is ordinary unless it is NaN.
            if operand.dtype.is_floating:
                yield ~tf.math.is_nan(operand) if given.op.type == "Const" else tf.abs(operand) < _ORDINARY
    if op.type in _NOT_AT_ZERO:
        yield tf.not_equal(operands[_NOT_AT_ZERO[op.type]], 0)


def _needs_ordinary_numbers(node: Any) -> bool:
    if node.op == "Cast":
        return _makes_integers(node)
    return node.op in _ALIKE_FOR_ORDINARY_NUMBERS and bool(tf.as_dtype(node.attr["T"].type).is_floating)


def _makes_integers(cast: Any) -> bool:
    return bool(
        tf.as_dtype(cast.attr["SrcT"].type).is_floating and tf.as_dtype(cast.attr["DstT"].type).is_integer
    )


def _may_run_early(op: tf.Operation, is_alike: bool) -> bool:
    """Return whether the op changes nothing, and has no shape by value, which XLA would compile again for."""
    kinds = {op.type, *(node.op for _, node in _inner_nodes(op))} - families.CHECKS - families.BRANCHES
    has_shapes = is_alike or all(output.shape.is_fully_defined() for output in op.outputs)
    return has_shapes and op.type != "NoOp" and not any(map(graphs.is_stateful, kinds))


def _inner_nodes(op: tf.Operation) -> Iterator[tuple[str, Any]]:
    for function in step_traces.functions_called_by(op):
        yield from ((function.signature.name + node.name, node) for node in function.node_def)


def _is_alike(name: str, node: Any, varying: set[int]) -> bool:
    """Return whether XLA keeps the op's meaning. Operands in `varying` are not from shapes or constants."""
    if node.op in _ALIKE_FOR_FLOATS and tf.as_dtype(node.attr["T"].type).is_floating:
        return True
    if node.op == "Cast" and _makes_integers(node):
        return not varying or tf.as_dtype(node.attr["DstT"].type) in (tf.int32, tf.int64)
    if node.op in _DATA_OPERANDS:
        return varying <= set(_DATA_OPERANDS[node.op])
    # That loss's assertion is of shapes, which XLA checks too.
    return node.op in _ALIKE or node.op in _UNSEEDED_DRAWS or (node.op == "Assert" and _LABELLED in name)


def _refusal(op: str) -> Refusal:
    if op in families.CHECKS:
        return Refusal("hides-errors", "XLA drops the step's assertions")
    if op in _INDEXED:
        return Refusal("hides-errors", f"XLA lets a bad index of {op} pass, and the batch does not show it")
    if "Random" in op or op.startswith("Rng"):
        return Refusal("seeded-draws", "the step draws from a seed, of which XLA would make other numbers")
    return Refusal("not-compilable", f"the step's op {op} is not known to do the same under XLA")


def _size_indexed_by(op: tf.Operation) -> int:
    source = op.inputs[0]
    shape, axis = step_traces.static_shape(source), 0
    if op.type == _LABELLED:
        axis = -1
    elif op.type == "GatherV2":
        axis = tf.get_static_value(op.inputs[2])
    elif op.type == "ResourceGather":
        axis = op.get_attr("batch_dims")
    elif op.type == "UnsortedSegmentSum":
        shape = op.outputs[0].shape
    if axis is None or not shape.rank or shape[int(axis)] is None:
        raise _refusal(op.type)
    return int(shape[int(axis)])
