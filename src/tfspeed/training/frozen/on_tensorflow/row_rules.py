"""List TensorFlow's ops that treat each row on its own, and rewrite them for any number of rows."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.backend.emit import replay
from tfspeed.compiler.ir import Effect, Function, Op, Value, edit, effect_of, families
from tfspeed.compiler.ir.effects import must_run
from tfspeed.internals.graph import graphs
from tfspeed.training.frozen.rows import Dependence, Node, RowAnalysis, RowRule, analyse_rows, needed_for

_FIRST = RowRule([0])
_DEPTH_OF_NAMES = 2  # a layer, and the model that holds it
_BATCH_ROWS = Dependence.BATCH | Dependence.ROWS


def nodes_of(function: Function, variables: Mapping[int, Dependence]) -> list[Node]:
    """Return the live ops. `variables` has, by the `id` of the handle, those that may be read ahead."""
    nodes, written = [], set[int]()
    for op in _in_plain_form(function):
        written |= changed_handles(op)
        readable = {handle: variables[handle] for handle in _handles(op) - written if handle in variables}
        outputs = tuple(value for value in op.outputs if not value.given)
        layer = "/".join(op.name.split("/")[1:-1][:_DEPTH_OF_NAMES])
        node = Node(op, op.inputs, outputs, _origin(op, readable), op.type == "Shape", must_run(op), layer)
        nodes.append(node)
    live = needed_for(nodes, function.results, with_effects=True)
    used = {*function.results, *(value for node in live for value in node.inputs)}
    return [replace(node, outputs=tuple(filter(used.__contains__, node.outputs))) for node in live]


def _in_plain_form(function: Function) -> Iterator[Op]:
    """Yield the ops without what hides their axes and shapes in `tf.tensordot` and `tf.custom_gradient`."""
    renames: dict[Value, Value] = {}
    for written in function.ops:
        op = edit.rewired(written, renames)
        known = [value.constant for value in op.inputs]
        result = next(iter(op.outputs), None)
        if op.type == "IdentityN" and tf.resource not in (value.dtype for value in op.inputs):
            yield from map(edit.identity, op.inputs, op.outputs)
        elif result is None or result in function.results:
            yield op
        elif op.type == "ConcatV2" and result.dtype == tf.int32 and all(each is not None for each in known):
            renames[result] = Value.of(np.concatenate(known[:-1], known[-1]), tf.int32)  # type: ignore[arg-type]
        elif op.type == "Transpose" and np.array_equal(known[1], range(result.shape.rank or -1)):  # type: ignore[arg-type]
            renames[result] = op.inputs[0]
        elif op.type == "Reshape" and (width := _width_for_a_product(result, function)):
            renames[result] = Value(result.dtype, tf.TensorShape([result.shape[0], width]))
            yield replace(op, outputs=(renames[result],))
        else:
            yield op


def _width_for_a_product(matrix: Value, function: Function) -> int | None:
    """Return the number of columns that a matrix of unknown width must have for the op that reads it."""
    readers = function.consumers.get(matrix, ()) if matrix.shape.rank == 2 and not matrix.shape[1] else ()
    for op in readers:
        if op.type == "MatMul" and op.inputs[0] is matrix and not op.attr("transpose_a"):
            return op.inputs[1].shape[int(op.attr("transpose_b"))]
    return None


def _handles(op: Op) -> set[int]:
    return {id(v.captured) for v in op.inputs if v.captured is not None and v.dtype == tf.resource}


def changed_handles(op: Op) -> set[int]:
    """Return the `id` of each captured handle that the op may do more with than read it."""
    if op.type in families.VARIABLE_READS or not (handles := _handles(op)):
        return set()
    if op.type in families.CALLS:
        return {handle for body in op.bodies for inner in body.ops for handle in changed_handles(inner)}
    return handles


def _origin(op: Op, variables: Mapping[int, Dependence]) -> Dependence:
    if op.type in families.VARIABLE_READS:
        return variables.get(id(op.inputs[0].captured), Dependence.LATE)
    if op.type in families.CALLS:
        origins = {_origin(inner, variables) for body in op.bodies for inner in body.ops} - {
            Dependence.CONSTANT
        }
        return Dependence.LATE if len(origins) > 1 else next(iter(origins), Dependence.CONSTANT)
    reads_files = any(inner.type in families.FILE_READS for inner in Function((), (op,), ()).all_ops())
    return Dependence.LATE if reads_files or effect_of(op) is not Effect.PURE else Dependence.CONSTANT


class TensorFlowOps:
    """The `OpRules` of a trace whose batches have `rows` examples, or any number if that is None."""

    def __init__(self, rows: int | None, variables: Mapping[int, Dependence]) -> None:
        self._rows, self._variables = rows, variables
        self._bodies: dict[Node, Function] = {}
        self._spans: dict[Value, int] = {}

    def span(self, tensor: Value) -> int:
        """Return how many consecutive rows belong to each example, as after joining two axes."""
        return self._spans.get(tensor, 1)

    def is_stacked(self, tensor: Value) -> bool:
        return self.span(tensor) == 1

    def row_bytes(self, tensor: Value) -> int | None:
        shape, dtype, span = tensor.shape, tensor.dtype, self.span(tensor)
        if not shape.rank or shape[0] not in (self._rows and self._rows * span, None):
            return None
        return span * _per_row(tensor) * dtype.size or None if dtype.is_numeric or dtype.is_bool else None

    def is_boolean(self, tensor: Value) -> bool:
        return bool(tensor.dtype.is_bool)

    def rule(self, node: Node, is_fixed: Sequence[bool]) -> RowRule | None:
        op = node.op
        if not node.outputs or any(value.shape.rank is None for value in (*op.inputs, *node.outputs)):
            return None
        rule = self._rule_for_rows(node, is_fixed)
        if rule is None or len(spans := {self.span(op.inputs[position]) for position in rule.rows}) != 1:
            return None
        [span] = spans
        if op.type == "Reshape":
            span, left_over = divmod(span * _per_row(op.inputs[0]), _per_row(op.outputs[0]) or -1)
            if span < 1 or left_over:
                return None
        self._spans.update(dict.fromkeys(node.outputs, span))
        return rule._replace(flops=rule.flops * span)

    def _rule_for_rows(self, node: Node, is_fixed: Sequence[bool]) -> RowRule | None:
        op = node.op
        if op.type == "FusedBatchNormV3":  # Its other results are statistics.
            return _FIRST if node.outputs == op.outputs[:1] and not op.attr("is_training") else None
        if op.type not in families.CALLS:
            return _RULES[op.type](op, is_fixed) if op.type in _RULES else None
        [body] = op.bodies
        results = tuple(new for old, new in zip(op.outputs, body.results, strict=True) if old in node.outputs)
        rows = [position for position, fixed in enumerate(is_fixed) if not fixed]
        if not all(self.is_stacked(op.inputs[position]) for position in rows):
            return None
        if (found := self.for_any_rows(replace(body, results=results), rows)) is None:
            return None
        self._bodies[node], flops = found
        return RowRule(rows, flops=flops)

    def for_any_rows(self, function: Function, rows: Collection[int]) -> tuple[Function, float] | None:
        """Return the function rewritten and its flops, if it only has row ops on the arguments at `rows`."""
        arguments = [function.arguments[position] for position in rows]
        nodes = nodes_of(function, self._variables)
        analysis = analyse_rows(nodes, dict.fromkeys(arguments, _BATCH_ROWS), self)
        ops = analysis.row_ops_for(function.results)
        if (
            any(node.must_run for node in nodes)
            or not all(map(self.row_bytes, arguments))
            or not all(Dependence.ROWS in analysis.origin(v) and self.is_stacked(v) for v in function.results)
            or not set(analysis.entries(ops)) <= set(arguments)
        ):
            return None
        rewritten = self.rewritten(analysis, ops, function.arguments, arguments, function.results)
        return replace(rewritten, compiled=function.compiled), sum(analysis.rules[node].flops for node in ops)

    def rewritten(
        self,
        analysis: RowAnalysis,
        row_ops: Collection[Node],
        arguments: Sequence[Value],
        with_rows: Collection[Value],
        results: Sequence[Value],
    ) -> Function:
        """Return the row ops as a function in which nothing tells the number of rows."""
        loose = {value: _of_any_rows(value) for value in with_rows}
        ops = []
        for node in analysis.with_fixed_operands(row_ops):
            op = replace(node.op, after=frozenset())
            if node in analysis.rules:
                rows = analysis.rules[node].rows
                loose.update((value, _of_any_rows(value)) for value in node.outputs)
                inputs = tuple(loose[value] if at in rows else value for at, value in enumerate(op.inputs))
                op = self._without_rows(node, replace(op, inputs=inputs), loose)
            ops.append(op)
        return Function(
            tuple(loose.get(v, v) for v in arguments), tuple(ops), tuple(map(loose.__getitem__, results))
        )

    def _without_rows(self, node: Node, op: Op, loose: Mapping[Value, Value]) -> Op:
        if node in self._bodies:
            outputs, body = tuple(value for value in op.outputs if value in loose), self._bodies[node]
            body = body.with_trace(graphs.from_concrete(traced_anew(body, body.compiled)))
            op = replace(op, outputs=tuple(map(loose.__getitem__, outputs)), functions={"f": (body,)})
            return op.with_attrs(Tout=[value.dtype for value in outputs])
        unused = tf.TensorShape(None)
        op = replace(
            op, outputs=tuple(loose.get(value) or Value(value.dtype, unused) for value in op.outputs)
        )
        if op.type == "Reshape":
            shape = Value.of([-1, *op.outputs[0].shape[1:]], tf.int32)
            return replace(op, inputs=(op.inputs[0], shape)).with_attrs(Tshape=tf.int32)
        if op.type == "BroadcastTo":
            sizes = zip(op.outputs[0].shape[1:], op.inputs[0].shape[1:], strict=True)
            times = Value.of([1, *(new // old for new, old in sizes)], tf.int32)
            return Op("Tile", (op.inputs[0], times), op.outputs).with_attrs(
                T=op.outputs[0].dtype, Tmultiples=tf.int32
            )
        return op.with_attrs(shape=op.outputs[0].shape) if op.type == "EnsureShape" else op


def traced_anew(function: Function, is_compiled: bool) -> Any:
    """Trace the function for the device that a step would run on."""

    def part_of_step(*tensors: tf.Tensor) -> list[tf.Tensor]:
        return replay(function, tensors, optimized=False)

    specs = [value.spec for value in function.arguments]
    return tf.function(
        part_of_step, specs, autograph=False, jit_compile=is_compiled or None
    ).get_concrete_function()


def _of_any_rows(value: Value) -> Value:
    return Value(value.dtype, tf.TensorShape([None, *value.shape[1:]]))


def _per_row(value: Value) -> int:
    return int((value.shape.rank and value.shape[1:].num_elements()) or 0)


def _spares_rows(axes: object, rank: int) -> bool:
    """Return whether the axes are known, and the first is none of them."""
    return axes is not None and bool(np.all(np.ravel(np.asarray(axes)) % rank != 0))


def _spanning_rows(op: Op) -> list[int]:
    """Return the operands that broadcasting does not repeat along the first axis."""
    rank = op.outputs[0].shape.rank
    return [
        at for at, value in enumerate(op.inputs) if rank and value.shape.rank == rank and value.shape[0] != 1
    ]


def _elementwise(op: Op, _: Sequence[bool]) -> RowRule:
    return RowRule(_spanning_rows(op))


def _of_images(op: Op, _: Sequence[bool]) -> RowRule | None:
    windows = (op.attr(name) for name in ("ksize", "strides", "ksizes", "rates") if name in op.attrs)
    is_padded = any(op.attr("explicit_paddings", [])[:2])
    return _FIRST if all(window[0] == 1 for window in windows) and not is_padded else None


def _convolution(op: Op, is_fixed: Sequence[bool]) -> RowRule | None:
    kernel = op.inputs[1].shape
    if not kernel.is_fully_defined() or _of_images(op, is_fixed) is None:
        return None
    terms = math.prod(kernel[: -2 if op.type.startswith("Depthwise") else -1])
    return RowRule([0], flops=2 * terms * _per_row(op.outputs[0]))


def _on_last_axis(op: Op, _: Sequence[bool]) -> RowRule | None:
    return _FIRST if op.inputs[0].shape.rank > 1 else None


def _along(
    position: int, data: slice = families.FIRST, adds_axis: bool = False
) -> Callable[..., RowRule | None]:
    """Return the rule of ops whose operand at `position` names the axes on which they work."""

    def rule(op: Op, _: Sequence[bool]) -> RowRule | None:
        rows = range(len(op.inputs))[data]
        rank = op.inputs[rows[0]].shape.rank + adds_axis
        return RowRule(rows) if rank and _spares_rows(op.inputs[position].constant, rank) else None

    return rule


def _along_attribute(op: Op, _: Sequence[bool]) -> RowRule | None:
    axes = op.attr("squeeze_dims" if op.type == "Squeeze" else "axis")
    rank = max(op.inputs[0].shape.rank, op.outputs[0].shape.rank)
    rows = range(len(op.inputs) if op.type == "Pack" else 1)
    return RowRule(rows) if np.size(axes) and _spares_rows(axes, rank) else None


def _starting_with(*firsts: object) -> Callable[..., RowRule | None]:
    """Return the rule of ops whose other operands have an entry for each axis, and begin with these."""

    def rule(op: Op, _: Sequence[bool]) -> RowRule | None:
        pairs = zip((np.asarray(value.constant) for value in op.inputs[1:]), firsts, strict=False)
        return _FIRST if all(given.ndim and np.all(given[0] == first) for given, first in pairs) else None

    return rule


def _strided_slice(op: Op, _: Sequence[bool]) -> RowRule | None:
    masks = {
        name: op.attr(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    if (strides := op.inputs[3].constant) is None or not strides.size:
        return None
    if masks["ellipsis"] & 1:
        named_axes = strides.size - 1 - masks["new_axis"].bit_count()
        return _FIRST if named_axes < op.inputs[0].shape.rank and not masks["new_axis"] & 1 else None
    is_whole = masks["begin"] & masks["end"] & ~masks["new_axis"] & ~masks["shrink_axis"] & 1
    return _FIRST if is_whole and strides[0] == 1 else None


def _reshape(op: Op, _: Sequence[bool]) -> RowRule | None:
    return RowRule([0], [1])


def _broadcast(op: Op, _: Sequence[bool]) -> RowRule | None:
    return RowRule([0], [1]) if op.inputs[0].shape.rank == op.outputs[0].shape.rank else None


def _gather(op: Op, is_fixed: Sequence[bool]) -> RowRule | None:
    axis = op.inputs[2].constant if op.type == "GatherV2" else np.array(0)
    if op.attr("batch_dims") or axis is None:
        return None
    if is_fixed[0]:
        return RowRule([1]) if axis == 0 else None
    return _FIRST if op.type == "GatherV2" and _spares_rows(axis, op.inputs[0].shape.rank) else None


def _matrix_product(op: Op, _: Sequence[bool]) -> RowRule | None:
    left, result = op.inputs[0].shape, op.outputs[0]
    is_transposed = op.attr("transpose_a") or op.attr("adj_x")
    flops = 2 * (left[-2 if is_transposed else -1] or 0) * _per_row(result)
    if result.shape.rank > 2:
        return RowRule(_spanning_rows(op), flops=flops)
    return None if is_transposed else RowRule([0], flops=flops)


def _einsum(op: Op, _: Sequence[bool]) -> RowRule | None:
    operands, result = tf.compat.as_str(op.attr("equation")).split("->")
    *inputs, labels = (
        _spelled_out(text, value.shape.rank)
        for text, value in zip((*operands.split(","), result), (*op.inputs, *op.outputs), strict=True)
    )
    if not labels or any(labels[0] in each[1:] for each in (*inputs, labels)):
        return None
    pairs = list(zip(inputs, (value.shape for value in op.inputs), strict=True))
    sizes = {
        label: size for each, shape in pairs for label, size in zip(each, shape, strict=True) if size != 1
    }
    rows = [at for at, (each, shape) in enumerate(pairs) if each[:1] == labels[:1] and shape[0] != 1]
    return RowRule(
        rows, flops=2 * math.prod(size or 1 for label, size in sizes.items() if label != labels[0])
    )


def _spelled_out(text: str, rank: int) -> list[object]:
    """Return a label for each axis. Those of an ellipsis are numbered from its end, as they broadcast."""
    before, _, after = text.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def _family(
    names: Collection[str] | str, rule: Callable[..., RowRule | None]
) -> dict[str, Callable[..., RowRule | None]]:
    return dict.fromkeys(families.names(names) if isinstance(names, str) else names, rule)


_RULES = {
    **_family(families.ELEMENTWISE | {"AddN", "ClipByValue", "EnsureShape"}, _elementwise),
    **_family("Conv2D Conv3D DepthwiseConv2dNative", _convolution),
    **_family(
        "MaxPool MaxPool3D AvgPool AvgPool3D LRN DepthToSpace SpaceToDepth ExtractImagePatches "
        "ResizeBilinear ResizeBicubic ResizeNearestNeighbor ResizeArea ScaleAndTranslate",
        _of_images,
    ),
    **_family("BiasAdd Softmax LogSoftmax", _on_last_axis),
    **_family(families.REDUCTIONS | {"ArgMax", "ArgMin", "Cumsum", "ReverseV2"}, _along(1)),
    **_family("Pack Unpack Squeeze OneHot", _along_attribute),
    **_family("Pad PadV2 MirrorPad Transpose", _starting_with(0)),
    **_family("GatherV2 ResourceGather", _gather),
    **_family("MatMul BatchMatMulV2 BatchMatMulV3", _matrix_product),
    "BroadcastTo": _broadcast,
    "ConcatV2": _along(-1, families.ALL_BUT_LAST),
    "Einsum": _einsum,
    "ExpandDims": _along(1, adds_axis=True),
    "Reshape": _reshape,
    "Roll": _along(2),
    "Slice": _starting_with(0, -1),
    "Split": _along(0, slice(1, 2)),
    "SplitV": _along(2),
    "StridedSlice": _strided_slice,
    "Tile": _starting_with(1),
}
