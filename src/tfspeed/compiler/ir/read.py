"""Read a function as TensorFlow traced it. Tracing the Python again could change its meaning."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.ops import CACHED, DRAW, Function, Op, Value, cache_op, computes_with_floats
from tfspeed.internals.graph import graphs

# These describe the graph that the op stood in, and are worked out again for a new one.
_STALE_ATTRS = ("_class", "_output_shapes", "_has_manual_control_dependencies")
_FIRST_OWN_DRAW = 1 << 30  # numbers a draw that our own code has written, apart from those of the user


def trace(body: Callable[..., Sequence[tf.Tensor]], specs: Sequence[tf.TensorSpec]) -> Function:
    """Return the function that some TensorFlow code of our own builds."""
    return _to_be_emitted(read(graphs.trace(body, specs, compiled=False), itertools.count(_FIRST_OWN_DRAW)))


def _to_be_emitted(function: Function) -> Function:
    """Return the function without its traces, if it computes with floats."""
    # TensorFlow's own copy of arithmetic is open to Grappler. What `emit` writes is not.
    if function.compiled or not any(map(computes_with_floats, function.all_ops())):
        return function
    return replace(function, ops=tuple(op.with_bodies(_to_be_emitted) for op in function.ops))


def read(
    traced: graphs.Traced, draws: Iterator[int], operands: Sequence[Value | None] = (), scope: str = ""
) -> Function:
    """Return a traced function as IR. Its random ops are numbered from `draws`.

    `operands`, where the caller's are known, tell which variable or table a handle argument is.
    """
    graph = traced.graph
    names = dict(zip((tensor.name for tensor in graph.inputs), traced.input_names, strict=True))
    count = len(graph.inputs) - len(traced.captures)
    values: dict[str, Value] = {}
    for tensor, operand in itertools.zip_longest(graph.inputs[:count], operands[:count]):
        handle = operand.captured if operand is not None and operand.dtype in _HANDLES else None
        values[tensor.name] = Value(tensor.dtype, tensor.shape, captured=handle, name=names[tensor.name])
    for tensor, captured in zip(graph.inputs[count:], traced.captures, strict=True):
        array = None if captured.dtype in _HANDLES else np.asarray(captured)
        values[tensor.name] = Value(captured.dtype, captured.shape, array, captured, names[tensor.name])

    ops: dict[str, Op] = {}
    waits: dict[str, frozenset[object]] = {}
    for source in _in_running_order(graph):
        after = frozenset().union(*(waits.get(earlier.name, ()) for earlier in source.control_inputs))
        if source.type == "Const":
            [tensor] = source.outputs
            name = names.get(tensor.name, scope + source.name)
            constant = Value.of(_constant_of(source), tensor.dtype)
            values[tensor.name] = replace(constant, name=name, passed=tensor.name in names)
            waits[source.name] = after
        elif source.type == "NoOp":
            waits[source.name] = after
        elif not (source.outputs and source.outputs[0].name in values):
            inputs = tuple(values[tensor.name] for tensor in source.inputs)
            op = _read_op(source, inputs, after, scope + source.name, draws)
            values.update(zip((tensor.name for tensor in source.outputs), op.outputs, strict=True))
            ops[source.name], waits[source.name] = op, frozenset({op.done})
    return Function(
        tuple(values[tensor.name] for tensor in graph.inputs[:count]),
        tuple(ops.values()),
        tuple(values[tensor.name] for tensor in graph.outputs),
        traced.compiled,
    ).with_trace(traced)


_HANDLES = (tf.resource, tf.variant)


def _in_running_order(graph: tf.Graph) -> list[tf.Operation]:
    """Return the ops as they were made, but each after its inputs. A gradient gives a loop later ones."""
    ordered: dict[tf.Operation, None] = {}
    waiting = graph.get_operations()[::-1]
    while waiting:
        if missing := [tensor.op for tensor in waiting[-1].inputs if tensor.op not in ordered]:
            waiting += missing
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


def _constant_of(source: tf.Operation) -> np.ndarray:
    shape = source.outputs[0].shape
    # make_ndarray trips over an empty tensor that holds a fill value, as tf.zeros([0], tf.string) does.
    is_empty = shape.num_elements() == 0
    return np.empty(shape.as_list()) if is_empty else tf.make_ndarray(source.get_attr("value"))


def _read_op(
    source: tf.Operation, inputs: tuple[Value, ...], after: frozenset[object], path: str, draws: Iterator[int]
) -> Op:
    attrs = {name: value for name, value in source.node_def.attr.items() if name not in _STALE_ATTRS}
    functions = {}
    for name, value in attrs.items():
        if callees := [value.func] if value.HasField("func") else list(value.list.func):
            functions[name] = tuple(_read_body(source, each.name, inputs, path, draws) for each in callees)
    # A handle that passes through an op is still the same handle.
    through = source.type == "Identity" or source.type in families.LOOPS
    outputs = tuple(
        inputs[i]
        if through and inputs[i].captured is not None and t.dtype == tf.resource
        else Value(t.dtype, t.shape)
        for i, t in enumerate(source.outputs)
    )
    if (look_up := getattr(source, CACHED, None)) is not None:
        op = cache_op(look_up, inputs, outputs)
    else:
        op = Op(source.type, inputs, outputs, attrs, functions, device=source.device, name=path)
    op = replace(op, after=after, traceback=graphs.OpTraceback(source))
    if op.type in families.DRAWS and DRAW not in attrs:
        return op.with_attrs(**{DRAW: next(draws)})
    return op


def _read_body(
    caller: tf.Operation, name: str, inputs: tuple[Value, ...], scope: str, draws: Iterator[int]
) -> Function:
    traced = graphs.nested_function(caller.graph, name)
    operands: Sequence[Value | None] = ()
    if caller.type in families.BRANCHES:
        operands = inputs[1:]
    elif caller.type in families.CALLS | families.LOOPS:
        operands = [value if value.dtype == tf.resource else None for value in inputs]
    body = read(traced, draws, operands, f"{scope}/")
    # TensorFlow's copy of the body lacks the numbers that its draws have just been given.
    return body.with_trace(None) if any(DRAW in op.attrs for op in body.all_ops()) else body
