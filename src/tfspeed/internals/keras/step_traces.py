"""Inspect and copy the traces that Keras has made of a train step."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs
from tensorflow.python.ops import resource_variable_ops

from tfspeed.internals.patches import patched

Entry = TypeVar("Entry")


def step_function(train_function: Callable[..., Any]) -> Any:
    """Return the tf.function that Keras's train function calls with each batch."""
    held = inspect.getclosurevars(train_function).nonlocals["one_step_on_data"]
    return inspect.unwrap(held, stop=lambda function: hasattr(function, "get_concrete_function"))


def has_traces(function: Callable[..., Any]) -> bool:
    """Return whether Keras's train or test function calls a tf.function, and not the eager step."""
    try:
        return isinstance(step_function(function), Function)
    except KeyError:
        return False


def is_keras_predict_function(function: object) -> bool:
    if not isinstance(function, Function):
        return False
    code = getattr(inspect.unwrap(function.python_function), "__code__", None)
    return getattr(code, "co_name", "") == "one_step_on_data_distributed" and bool(function._reduce_retracing)


def only_trace(function: Any) -> Any:
    """Return the function's trace, or None if it has several."""
    traces = function._list_all_concrete_functions()
    return traces[0] if len(traces) == 1 else None


def reads_in_graph(train_function: Callable[..., Any]) -> bool:
    """Return whether the step is traced for a tf.data iterator's spec, as it is before Keras 3.16."""
    return "get_next_as_optional" not in train_function.__code__.co_names


def side_table(function: Any, key: object, default: Entry) -> Entry:
    """Return what is kept under `key` for a train, test or predict function, which is `default` at first.

    An entry refers to the model, so a weak dictionary would never free either. It hangs on the closure that
    Keras has given to TensorFlow, where Python's collector sees the cycle, and where the script never looks.
    """
    try:
        traced = function if isinstance(function, Function) else step_function(function)
    except (KeyError, TypeError):
        return default  # The script has put in a function of its own.
    return vars(traced.python_function).setdefault("_tfspeed_entries", {}).setdefault(key, default)


def isolating_inner_functions() -> contextlib.AbstractContextManager[None]:
    """Have each tf.function that is called in the block traced afresh, and keep nothing of that trace.

    The script would otherwise be served our trace later, with our rate or precision in it.
    """
    clones: dict[Function, Function] = {}
    thread = threading.get_ident()

    def call(original: Callable[..., Any], function: Function, *args: Any, **kwargs: Any) -> Any:
        if type(function) is Function and threading.get_ident() == thread:
            if function not in clones:
                clones[function] = function._clone(None)
            function = clones[function]
        return original(function, *args, **kwargs)

    return patched((Function, "__call__", call))


def spec_of(trace: Any) -> Any:
    """Return the spec of the batches that the trace accepts."""
    return trace.structured_input_signature[0][0]


def narrower_specs(function: Any, trace: Any) -> list[Any]:
    """Return the specs of the function's other traces that TensorFlow prefers wherever they fit."""
    others = function._list_all_concrete_functions()
    return [spec_of(other) for other in others if _accepts(trace, other) and not _accepts(other, trace)]


def _accepts(wide: Any, narrow: Any) -> bool:
    [ours], [theirs] = wide.function_type.parameters.values(), narrow.function_type.parameters.values()
    return bool(theirs.type_constraint.is_subtype_of(ours.type_constraint))


def batch_inputs(trace: Any) -> list[tf.Tensor]:
    """Return the placeholders for the batch, which come before those for what the trace has captured."""
    return list(trace.graph.inputs[: len(trace.graph.inputs) - len(trace.captured_inputs)])


def flattened(trace: Any, batch: Any) -> list[tf.Tensor]:
    """Return the values of `batch_inputs` in a call with this batch."""
    return list(trace.function_type.unpack_inputs(trace.function_type.bind(batch)))


def reads_python_at_each_call(trace: Any) -> bool:
    return bool(trace.graph.deferred_external_captures)


def live_operations(graph: Any) -> list[tf.Operation]:
    """Return the ops that a call of the graph runs, in the order in which they were made."""
    waiting = [*(tensor.op for tensor in graph.outputs), *graph.control_outputs]
    live = set(waiting)
    for op in waiting:
        waiting += (new := {*(given.op for given in op.inputs), *op.control_inputs} - live)
        live |= new
    return [op for op in graph.get_operations() if op in live]


def functions_called_by(op: tf.Operation) -> Iterator[Any]:
    """Yield the definitions of the functions that the op calls, at any depth."""
    nodes = [op.node_def]
    for node in nodes:
        for name in _function_names(node):
            yield (definition := op.graph._get_function(name).cached_definition)
            nodes += definition.node_def


def _function_names(node: Any) -> list[str]:
    return [held.name for value in node.attr.values() for held in (value.func, *value.list.func) if held.name]


def written_variables(graph: Any) -> Iterator[tuple[tf.Tensor, tf.DType]]:
    """Yield the handle and type of each variable that the graph may write, even while it is traced."""
    written = {id(used) for op in graph.get_operations() for used in get_read_write_resource_inputs(op)[1]}
    for handle, placeholder in graph.captures:
        if id(placeholder) in written and not tf.is_symbolic_tensor(handle):
            held = _held_by(handle)
            # A mutable table has two entries. A static one, and an iterator, have none.
            if len(held) == 1 or (held and held[0].dtype == tf.variant):
                yield handle, tf.as_dtype(held[0].dtype)


def writes(op: tf.Operation) -> bool:
    return bool(get_read_write_resource_inputs(op)[1])


def call_on_stand_ins(trace: Any, batch: Any, zeroed: Container[int] = ()) -> Any:
    """Call the trace with a copy in place of each variable that it writes, so that it changes nothing.

    The copy starts from zero where the `id` of the variable's handle is among `zeroed`.
    """
    copies = {}
    for handle, dtype in written_variables(trace.graph):
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        with tf.device(handle.device):
            copies[id(handle)] = tf.Variable(tf.zeros_like(value) if id(handle) in zeroed else value)
    captured = [copies[id(each)].handle if id(each) in copies else each for each in trace.captured_inputs]
    return trace._call_flat(flattened(trace, batch), captured)


def _held_by(handle: tf.Tensor) -> Sequence[Any]:
    return getattr(resource_variable_ops.get_eager_safe_handle_data(handle), "shape_and_type", ())


def static_shape(tensor: tf.Tensor) -> tf.TensorShape:
    """Return the tensor's shape, or for a handle that of its variable."""
    if tensor.dtype != tf.resource:
        return tensor.shape
    held = _held_by(tensor)
    return tf.TensorShape(held[0].shape if held else None)


class OpCopier:
    """Copies ops of a trace into the graph that is being traced, with `values` in place of `tensors`."""

    def __init__(self, trace: Any, tensors: Sequence[tf.Tensor], values: Sequence[tf.Tensor]) -> None:
        self._tensors = {tensor.ref(): value for tensor, value in zip(tensors, values, strict=True)}
        self._tensors.update((inner.ref(), outer) for outer, inner in trace.graph.captures)
        self._operations: dict[tf.Operation, tf.Operation] = {}

    def replace(self, tensor: tf.Tensor, value: tf.Tensor) -> None:
        self._tensors[tensor.ref()] = value

    def tensor(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return the tensor's copy, and copy its op if need be."""
        if tensor.ref() not in self._tensors:
            self.operation(tensor.op)
        return self._tensors[tensor.ref()]

    def awaited_by(self, operations: Iterable[tf.Operation]) -> list[tf.Operation]:
        """Return the copies of the ops that must run before these, although they may give them no value."""
        earlier = (before for op in operations for before in op.control_inputs)
        return [self._operations[before] for before in earlier if before in self._operations]

    def operation(self, op: tf.Operation) -> None:
        graph, inputs = tf.compat.v1.get_default_graph(), list(map(self.tensor, op.inputs))
        for name in _function_names(op.node_def):
            graph._add_function_recursive(op.graph._get_function(name))
        # `_class` names other ops of the old graph.
        attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
        with graph.device(op.device), graph.control_dependencies(self.awaited_by([op])):
            types = [output.dtype for output in op.outputs]
            self._operations[op] = graph._create_op_internal(op.type, inputs, types, attrs=attributes)
        for old, new in zip(op.outputs, self._operations[op].outputs, strict=True):
            new.set_shape(old.shape)
            self.replace(old, new)
