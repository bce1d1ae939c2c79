"""Switch XLA on or off for a traced step, without tracing its Python again.

XLA makes other draws of a seed, drops assertions and clamps indices, and its rounding can turn into NaN or
another integer. So the prelude, which is all that depends on no weight, stays as the script has it. The rest
may hold only ops that are listed here as alike with XLA and without it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.internals.graph import graphs
from tfspeed.internals.keras import step_traces
from tfspeed.refusal import Refusal
from tfspeed.training.step.single_step import graph_function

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
ALIKE = (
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
ALIKE_FOR_FLOATS = families.DIVISIONS | families.names("Pow Reciprocal")
# These are alike if their other operands come from shapes and constants, which XLA checks as it compiles.
_DATA_OPERANDS = {
    **dict.fromkeys(("Slice", "StridedSlice", *ALIKE_FOR_FLOATS), (0,)),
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


def split_prelude(trace: Any) -> PreludeSplit:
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
            if not is_always_alike(name, node):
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


def is_always_alike(name: str, node: Any) -> bool:
    """Return whether XLA keeps the op's meaning, whatever its operands are."""
    return not _needs_ordinary_numbers(node) and _is_alike(name, node, set(range(len(node.input))))


def _needs_ordinary_numbers(node: Any) -> bool:
    if node.op == "Cast":
        return _makes_integers(node)
    return node.op in _ALIKE_FOR_ORDINARY_NUMBERS and bool(tf.as_dtype(node.attr["T"].type).is_floating)


def _makes_integers(cast: Any) -> bool:
    source, target = (tf.as_dtype(cast.attr[name].type) for name in ("SrcT", "DstT"))
    return bool(source.is_floating and target.is_integer)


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
    if node.op in ALIKE_FOR_FLOATS and tf.as_dtype(node.attr["T"].type).is_floating:
        return True
    if node.op == "Cast" and _makes_integers(node):
        return not varying or tf.as_dtype(node.attr["DstT"].type) in (tf.int32, tf.int64)
    if node.op in _DATA_OPERANDS:
        return varying <= set(_DATA_OPERANDS[node.op])
    # That loss's assertion is of shapes, which XLA checks too.
    return node.op in ALIKE or node.op in _UNSEEDED_DRAWS or (node.op == "Assert" and _LABELLED in name)


def _refusal(op: str) -> Refusal:
    if op in families.CHECKS:
        return Refusal("hides-errors", "XLA drops the step's assertions")
    if op in _INDEXED:
        return Refusal("hides-errors", f"under XLA, a bad index in {op} would raise no error")
    if "Random" in op or op.startswith("Rng"):
        return Refusal("seeded-draws", "under XLA, the step's seed would give other random numbers")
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


class XlaSwitchedStep:
    """Holds a copy of a step as two functions, of which the second has XLA switched.

    `prelude(batch)` returns whether the batch's indices are in range, and the values for `rest`.
    `rest(values, is_real)` returns whether it has taken the step, and the logs. It leaves the variables as
    they were unless the step is real, and also if an op has met a number that XLA treats in its own way.
    """

    def __init__(self, trace: Any, on: bool) -> None:
        self._trace, self._split, self._on = trace, split_prelude(trace), on
        self._batch_inputs = step_traces.batch_inputs(trace)
        self._early = {*self._split.prelude, *(tensor.op for tensor in self._batch_inputs)}
        self._passed = self._needed_by_rest()
        spec = step_traces.spec_of(trace)
        self.prelude = graph_function(self._prelude, not on or None).get_concrete_function(spec)
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in self._passed]
        self.rest = graph_function(self._rest, on or None).get_concrete_function(
            specs, tf.TensorSpec([], tf.bool)
        )

    def rehearse(self, batch: Any) -> Any:
        """Raise TensorFlow's error if XLA cannot compile the rest, or an op has no kernel without it.

        No variable changes. XLA runs all of a function or nothing, but other ops may fail after a write.
        """
        values = self.prelude(batch)[1]
        return (
            self.rest(values, tf.constant(False))
            if self._on
            else graph_function(self._without_writes)(values)
        )

    def _without_writes(self, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        copy, left_out, results = step_traces.OpCopier(self._trace, self._passed, values), set(), []
        for op in self._split.rest:
            if step_traces.writes(op) or any(given.op in left_out for given in op.inputs):
                left_out.add(op)
                results += [copy.tensor(given) for given in op.inputs if given.op not in left_out]
            else:
                copy.operation(op)
        # TensorFlow runs only the ops that a result needs.
        return [tf.reduce_sum(result) for result in results if result.dtype.is_floating]

    def _needed_by_rest(self) -> list[tf.Tensor]:
        """Return the tensors of the batch and the prelude that the rest reads, if only for their shapes."""
        waiting = [*self._trace.graph.outputs, *(given for op in self._split.rest for given in op.inputs)]
        seen, needed = set(self._split.rest), {}
        for tensor in waiting:
            if tensor.op in self._early:
                needed[tensor.ref()] = tensor
            elif tensor.op not in seen:
                seen.add(tensor.op)
                waiting += tensor.op.inputs
        return list(needed.values())

    def _prelude(self, batch: Any) -> tuple[tf.Tensor, list[tf.Tensor]]:
        given = step_traces.flattened(self._trace, batch)
        copy = step_traces.OpCopier(self._trace, self._batch_inputs, given)
        for op in self._split.prelude:
            if op in self._split.forwarded:
                copy.replace(op.outputs[0], copy.tensor(self._split.forwarded[op]))
            else:
                copy.operation(op)
        values, holds = list(map(copy.tensor, self._passed)), []
        for tensor, size in self._split.indices:
            indices = tf.cast(copy.tensor(tensor), tf.int64)
            holds.append((indices >= 0) & (indices < size))
        with tf.control_dependencies(copy.awaited_by(self._split.rest)):
            return _all(holds), values

    def _rest(self, values: Sequence[tf.Tensor], is_real: tf.Tensor) -> tuple[tf.Tensor, Any]:
        copy, holds = step_traces.OpCopier(self._trace, self._passed, values), [is_real] * self._on
        variables = list(step_traces.written_variables(self._trace.graph))
        before = [tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype) for handle, dtype in variables]
        for op in self._split.rest:
            copy.operation(op)
            holds += conditions(op, list(map(copy.tensor, op.inputs)))
        taken = _all(holds)
        for (handle, dtype), old in zip(variables, before, strict=True) if holds else ():
            new = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
            tf.raw_ops.AssignVariableOp(resource=handle, value=tf.where(taken, new, old))
        logs = list(map(copy.tensor, self._trace.graph.outputs))
        return taken, tf.nest.pack_sequence_as(self._trace.structured_outputs, logs)


def _all(conditions: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.reduce_all(tf.stack([tf.constant(True), *map(tf.reduce_all, conditions)]))
