"""Show a function to Grappler, TensorFlow's graph optimizer, and read back what it makes of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.canonicalize.simplify import with_inferred_shapes
from tfspeed.compiler.ir import Function, Op, Value, edit
from tfspeed.compiler.ir.effects import must_run
from tfspeed.compiler.ir.ops import INLINED, computes_with_floats
from tfspeed.internals.graph import graphs, grappler

LARGEST_SHOWN = 1 << 12  # elements of a constant; Grappler is told only the shape of a larger one
_OURS = "tfspeed."  # starts the names of the nodes that the function as traced did not have


def optimized(function: Function, names: Mapping[Value, str]) -> Function:
    """Return the function, whose calls must have been inlined, as Grappler rewrites it."""
    # Grappler sorts operands by name: `names` overrides the traced ones.
    graph = _Graph(function, names)
    kept = [name for name, op in graph.ops.items() if must_run(op)]
    nodes = {node.name: node for node in grappler.optimized(graph.nodes, [*graph.results, *kept]).node}
    values, ops, waits = dict(graph.given), list[Op](), dict[str, frozenset[object]]()
    # Arithmetic may have been given other operands, and goes where it is needed.
    in_order = [name for name, op in graph.ops.items() if name in nodes and not computes_with_floats(op)]
    for node in _inputs_first(nodes, [*in_order, *kept, *graph.results]):
        inputs = tuple(values[name.removesuffix(":0")] for name in node.input if name[0] != "^")
        controls = (name[1:] for name in node.input if name[0] == "^")
        waits[node.name] = after = frozenset().union(*(waits[name] for name in controls))
        if node.name in values or node.op == "NoOp":
            continue
        if node.name in graph.shapes:
            values[node.name] = inputs[0]
        elif node.op == "Const":
            constant = tf.make_ndarray(node.attr["value"].tensor)
            values[node.name] = Value.of(constant, tf.as_dtype(node.attr["dtype"].type))
        else:
            written = graph.ops.get(node.name) or graph.results.get(node.name)
            ops.extend(_read(node, inputs, after, written, ops[-1] if ops else None))
            values.update((_tensor_name(node.name, i), value) for i, value in enumerate(ops[-1].outputs))
            waits[node.name] = frozenset({ops[-1].done})
    results = tuple(values[name] for name in graph.results)
    return edit.pruned(replace(function, ops=tuple(ops), results=results))


class _Graph:
    """Holds the function's ops as nodes, under the names that they have where tf.data runs it."""

    def __init__(self, function: Function, names: Mapping[Value, str]) -> None:
        self.nodes = grappler.GraphDef()
        self.ops: dict[str, Op] = {}
        self.results: dict[str, Op] = {}
        self.given: dict[str, Value] = {}
        self.shapes: set[str] = set()  # the nodes that only tell a shape which Grappler could not infer
        self._names, self._taken = names, set[str]()
        self._tensors: dict[Value, str] = {}
        self._done: dict[object, str] = {}
        for op in function.ops:
            self._write(op, self.ops)
        for value in function.results:
            self._write(edit.identity(value, Value(value.dtype, value.shape)), self.results)

    def _unused(self, wanted: str = "") -> str:
        name = wanted if wanted and wanted not in self._taken else f"{_OURS}{len(self._taken)}"
        self._taken.add(name)
        return name

    def _add(self, name: str, op_type: str, inputs: Sequence[str], **attrs: object) -> None:
        encoded = {key: graphs.encode_attr(op_type, key, value) for key, value in attrs.items()}
        self.nodes.node.add(name=name, op=op_type, input=inputs, attr=encoded)

    def _write(self, op: Op, among: dict[str, Op]) -> None:
        inputs = [*map(self._tensor, op.inputs), *(f"^{self._done[d]}" for d in op.after if d in self._done)]
        if INLINED in op.attrs:
            # Grappler meets it only after its first pruning, which spares an op that waits for another.
            inputs.append(f"^{inputs[0].partition(':')[0]}")
        name = self._done[op.done] = self._unused("" if _is_hidden(op) else op.name)
        among[name] = op
        made = {index: value for index, value in enumerate(op.outputs) if not value.given}
        if not _is_hidden(op):
            self.nodes.node.add(name=name, op=op.type, input=inputs, attr=op.attrs)
            self._tensors.update((value, _tensor_name(name, index)) for index, value in made.items())
            return
        taken, given = ([value.dtype for value in values] for values in (op.inputs, op.outputs))
        self._add(name, "PyFunc", inputs, token=name, Tin=taken, Tout=given)
        for index, value in made.items():
            self._declare(value, _tensor_name(name, index), f"{op.name}.{index}" if index else op.name)

    def _tensor(self, value: Value) -> str:
        if value in self._tensors:
            return self._tensors[value]
        wanted = self._names.get(value, value.name)
        if value.literal and value.constant is not None and value.constant.size <= LARGEST_SHOWN:
            name = self._tensors[value] = self._unused(wanted)
            self.nodes.node.add(
                name=name, op="Const", attr=graphs.constant_attrs(value.constant, value.dtype)
            )
        else:
            self._add(name := self._unused(), "_Arg", [], T=value.dtype, index=len(self.given))
            self._declare(value, name, wanted)
        self.given[name] = value
        return self._tensors[value]

    def _declare(self, value: Value, tensor: str, wanted: str) -> None:
        self.shapes.add(name := self._unused(wanted))
        self._tensors[value] = name
        if value.shape.rank is None:
            self._add(name, "DebugGradientIdentity", [tensor], T=value.dtype)
        else:
            self._add(name, "EnsureShape", [tensor], T=value.dtype, shape=value.shape)


def _tensor_name(node: str, index: int) -> str:
    return f"{node}:{index}" if index else node


def _is_hidden(op: Op) -> bool:
    """Return whether Grappler is shown only the op's types and shapes, as it lacks functions and variables.

    It would fuse AsString with a hash, to no other result but an op that has no batched form.
    """
    has_handles = any(value.dtype in (tf.resource, tf.variant) for value in op.inputs)
    return bool(op.functions) or has_handles or op.type == "AsString"


def _read(
    node: grappler.NodeDef,
    inputs: tuple[Value, ...],
    after: frozenset[object],
    written: Op | None,
    previous: Op | None,
) -> Iterator[Op]:
    """Yield the ops for one of Grappler's nodes."""
    # `written` is the op that had the node's name. A new node gets the source line of the `previous` op.
    if written is not None and _is_hidden(written):
        yield replace(written, inputs=inputs, after=written.after | after)
        return
    if written is not None and _is_as_written(node, inputs, written):
        yield replace(written, inputs=inputs, after=written.after | after)
        return
    attrs = {name: value for name, value in node.attr.items() if name[0] != "_"}
    types = [node.op]
    if node.op == "_UnaryOpsComposition":
        types = [name.decode() for name in graphs.decode_attr(attrs.pop("op_names"))]
    for op_type in types:
        outputs = tuple(Value(dtype, tf.TensorShape(None)) for dtype in graphs.output_types(op_type, attrs))
        op = Op(op_type, inputs, outputs, attrs, after=after, traceback=previous and previous.traceback)
        op = with_inferred_shapes(op)
        yield op if written is None else _in_place_of(written, op)
        inputs = op.outputs


def _is_as_written(node: grappler.NodeDef, inputs: Sequence[Value], written: Op) -> bool:
    """Return whether the node is the same op on the same operands, so that its shapes stand."""
    return (
        (node.op, len(inputs)) == (written.type, len(written.inputs))
        and all(new is old for new, old in zip(inputs, written.inputs, strict=True))
        and all(node.attr.get(name) == value for name, value in written.attrs.items() if name[0] != "_")
    )


def _in_place_of(written: Op, op: Op) -> Op:
    """Return `op` with the written op's marks, and with its declared shapes where those still fit."""
    marks = {name: value for name, value in written.attrs.items() if name[0] == "_"}
    outputs = list(op.outputs)
    for index, (new, old) in enumerate(zip(op.outputs, written.outputs, strict=False)):
        if new.shape.is_compatible_with(old.shape):
            outputs[index] = old if old.given else replace(new, shape=new.shape.merge_with(old.shape))
    attrs, after = {**op.attrs, **marks}, written.after | op.after
    return replace(written, type=op.type, inputs=op.inputs, outputs=tuple(outputs), attrs=attrs, after=after)


def _inputs_first(nodes: Mapping[str, grappler.NodeDef], wanted: Sequence[str]) -> Iterator[grappler.NodeDef]:
    done, waiting = set[str](), list(reversed(wanted))
    while waiting:
        node = nodes[waiting[-1]]
        sources = (name.removeprefix("^").partition(":")[0] for name in reversed(node.input))
        if missing := [name for name in sources if name not in done]:
            waiting.extend(missing)
        elif waiting.pop() not in done:
            done.add(node.name)
            yield node
