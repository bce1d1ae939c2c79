"""The traces that Keras has made of a train step, and the variables that a trace writes."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs
from tensorflow.python.ops import resource_variable_ops

_COMPILED = {"_XlaMustCompile": True, "_noinline": True}


def step_function(train_function: Callable[..., Any]) -> Any:
    """The tf.function that Keras's train function calls with each batch."""
    held = inspect.getclosurevars(inspect.unwrap(train_function)).nonlocals["one_step_on_data"]
    return inspect.unwrap(held, stop=lambda function: hasattr(function, "get_concrete_function"))


def spec_of(trace: Any) -> Any:
    """The batches that the trace accepts."""
    return trace.structured_input_signature[0][0]


def narrower_specs(function: Any, trace: Any) -> list[Any]:
    """The specs of the function's traces that TensorFlow prefers to this one, for the batches they accept."""
    others = function._list_all_concrete_functions()
    return [spec_of(other) for other in others if _accepts(trace, other) and not _accepts(other, trace)]


def _accepts(wide: Any, narrow: Any) -> bool:
    [ours], [theirs] = wide.function_type.parameters.values(), narrow.function_type.parameters.values()
    return bool(theirs.type_constraint.is_subtype_of(ours.type_constraint))


def with_xla(trace: Any, xla: bool) -> Any:
    """The same graph as a function that is compiled, or is not. No Python is traced again."""
    return ConcreteFunction.from_func_graph(trace.graph, trace.function_type, _COMPILED if xla else {})


def arguments_by_placeholder(trace: Any, batch: Any) -> dict[Any, tf.Tensor]:
    """What each of the graph's inputs would hold in a call with this batch, by the input's `ref()`."""
    given = trace.function_type.unpack_inputs(trace.function_type.bind(batch))
    pairs = zip(trace.graph.inputs, (*given, *trace.captured_inputs), strict=True)
    return {placeholder.ref(): value for placeholder, value in pairs}


def written_variables(graph: Any) -> Iterator[tuple[tf.Tensor, tf.DType]]:
    """The handle and type of each variable that the graph may write, also while it is being traced."""
    written = {id(used) for op in graph.get_operations() for used in get_read_write_resource_inputs(op)[1]}
    for handle, placeholder in graph.captures:
        if id(placeholder) in written and not tf.is_symbolic_tensor(handle):
            held = resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type
            # A mutable table has two entries, and a static one none.
            if len(held) == 1 or (held and held[0].dtype == tf.variant):
                yield handle, tf.as_dtype(held[0].dtype)


def shape_behind(handle: tf.Tensor) -> tf.TensorShape:
    """The shape of the variable that has this handle."""
    held = resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type
    return tf.TensorShape(held[0].shape if held else None)


def copied(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """The results of the same op on other inputs, in the graph that is being traced."""
    types, graph = [output.dtype for output in op.outputs], tf.compat.v1.get_default_graph()
    return list(graph._create_op_internal(op.type, inputs, types, attrs=dict(op.node_def.attr)).outputs)
