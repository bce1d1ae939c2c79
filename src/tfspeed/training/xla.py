"""Whether a traced step means the same with XLA and without it. What is not listed as safe is not.

XLA makes other draws of a seed, drops assertions, clamps indices, and leaves NaN out of a maximum. Where only
the batch decides whether that matters, a guard outside XLA looks at each batch first.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.experiment.engine import Rejected
from tfspeed.internals import graphs, step_traces
from tfspeed.pipeline.graph import families

Guard = Callable[[Any], tf.Tensor]  # whether a batch may go to the switched step

_MOVES = families.names(
    "Identity IdentityN StopGradient PreventGradient Snapshot Const Placeholder NoOp Cast Bitcast Reshape "
    "ExpandDims Squeeze Transpose ReverseV2 Tile BroadcastTo Pad PadV2 MirrorPad MirrorPadGrad Pack Unpack "
    "ConcatV2 Split SplitV Fill ZerosLike OnesLike EnsureShape DepthToSpace SpaceToDepth SpaceToBatchND "
    "BatchToSpaceND Select SelectV2"
)
# For any values, each of these gives the same result up to rounding, and raises no error.
_ALIKE = (
    _MOVES
    | families.SHAPE_QUERIES
    | families.COMPARISONS
    | families.CALLS
    | families.names(
        "If StatelessIf Add AddV2 AddN Sub Mul MulNoNan DivNoNan Neg Abs Sign Floor Ceil Round Square "
        "SquaredDifference Sqrt Rsqrt Exp Expm1 Log Log1p Sin Cos Tanh Erf Erfc Xlogy Xdivy Maximum Minimum "
        "IsNan IsInf IsFinite LogicalNot LogicalAnd LogicalOr BitwiseAnd BitwiseOr BitwiseXor "
        "Relu Relu6 LeakyRelu Elu Selu Softplus Softsign Sigmoid Softmax LogSoftmax "
        "ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad SigmoidGrad TanhGrad "
        "SqrtGrad RsqrtGrad ReciprocalGrad Sum Mean Prod All Any Cumsum ArgMax ArgMin L2Loss OneHot "
        "MatMul BatchMatMulV2 BatchMatMulV3 Einsum BiasAdd BiasAddGrad SoftmaxCrossEntropyWithLogits "
        "Conv2D Conv2DBackpropInput Conv2DBackpropFilter Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2 "
        "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter "
        "AvgPool AvgPoolGrad AvgPool3D AvgPool3DGrad MaxPool MaxPoolGrad MaxPool3D MaxPool3DGrad "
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
_INDEXED = (_LABELLED, "GatherV2", "ResourceGather")
_UNSEEDED_DRAWS = families.names("RandomUniform RandomStandardNormal TruncatedNormal")


def guard_for(trace: Any, nodes: list[tuple[str, Any]]) -> Guard:
    """`nodes` are those of the trace, which has no seeded draws. Raises Rejected."""
    if any("Random" in node.op and node.op not in _UNSEEDED_DRAWS for _, node in nodes):
        raise Rejected("seeded-draws", "the step draws from a seed, of which XLA would make other numbers")
    for function, node in nodes:
        if function and not _is_always_alike(function + node.name, node):
            raise _refusal(node.op)
    indices, from_values = [], set()
    for op in trace.graph.get_operations():
        varying = [place for place, given in enumerate(op.inputs) if given.op in from_values]
        is_source = op.type == "Placeholder" or graphs.is_stateful(op.type)
        if (varying or is_source) and op.type not in families.SHAPE_QUERIES | {"VariableShape"}:
            from_values.add(op)
        if op.type in _INDEXED:
            indices.append((op.inputs[1], _size_indexed_by(op)))
        elif not _is_always_alike(op.name, op.node_def) and not (
            op.type in _DATA_OPERANDS and set(varying) <= set(_DATA_OPERANDS[op.type])
        ):
            raise _refusal(op.type)

    def guard(batch: Any) -> tf.Tensor:
        known = step_traces.arguments_by_placeholder(trace, batch)
        parts = (part for part in tf.nest.flatten(batch, expand_composites=True) if part is not None)
        holds = [tf.reduce_all(tf.math.is_finite(part)) for part in parts if part.dtype.is_floating]
        for tensor, size in indices:
            values = tf.cast(_recomputed(tensor, known), tf.int64)
            holds.append(tf.reduce_all((values >= 0) & (values < size)))
        return tf.reduce_all(holds) if holds else tf.constant(True)

    for tensor, _ in indices:
        _require_from_batch(tensor, set())
    return guard


def _is_always_alike(name: str, node: Any) -> bool:
    if node.op in _ALIKE_FOR_FLOATS:
        return bool(tf.as_dtype(node.attr["T"].type).is_floating)
    # That loss's assertion is of shapes, which XLA checks too.
    return node.op in _ALIKE or node.op in _UNSEEDED_DRAWS or (node.op == "Assert" and _LABELLED in name)


def _refusal(op: str) -> Rejected:
    if op in families.CHECKS:
        return Rejected("hides-errors", "XLA drops the step's assertions")
    if op in _INDEXED:
        return Rejected("hides-errors", f"XLA lets a bad index of {op} pass, and the batch does not show it")
    return Rejected("not-compilable", f"the step's op {op} is not known to do the same under XLA")


def _size_indexed_by(op: tf.Operation) -> int:
    if op.type == "ResourceGather":
        shape, axis = step_traces.shape_behind(op.inputs[0]), op.get_attr("batch_dims")
    else:
        shape, axis = op.inputs[0].shape, -1 if op.type == _LABELLED else tf.get_static_value(op.inputs[2])
    if axis is None or not shape.rank or shape[int(axis)] is None:
        raise _refusal(op.type)
    return int(shape[int(axis)])


def _require_from_batch(tensor: tf.Tensor, seen: set[tf.Operation]) -> None:
    """Raises Rejected unless exact ops make the tensor of the batch and of constants."""
    op = tensor.op
    if op in seen or tf.get_static_value(tensor) is not None:
        return
    seen.add(op)
    is_exact = op.type in _MOVES | {"Slice", "StridedSlice"} or not tensor.dtype.is_floating
    if not is_exact or graphs.is_stateful(op.type) or op.type in families.CALLS | families.BRANCHES:
        raise Rejected("hides-errors", "XLA lets a bad index or label pass, and the batch does not show it")
    for given in op.inputs:
        _require_from_batch(given, seen)


def _recomputed(tensor: tf.Tensor, known: dict[Any, tf.Tensor]) -> tf.Tensor:
    """The tensor of a step's graph, computed again in the graph that is being traced."""
    if tensor.ref() not in known:
        if (constant := tf.get_static_value(tensor)) is not None:
            return tf.constant(np.asarray(constant), tensor.dtype)
        op = tensor.op
        made = step_traces.copied(op, [_recomputed(given, known) for given in op.inputs])
        known.update(zip((output.ref() for output in op.outputs), made, strict=True))
    return known[tensor.ref()]
