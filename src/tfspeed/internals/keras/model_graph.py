"""Read a Keras model's graph of layers and its compiled settings, which Keras does not tell in public."""

import re
from collections.abc import Callable, Collection
from typing import Any

import keras
from keras.src.models.functional import Functional

# What `x + y` and keras.ops leave in a graph.
ELEMENTWISE_OPERATORS = frozenset(
    ("Add", "Divide", "Multiply", "Subtract", "TrueDivide", "Relu", "Relu6", "Sigmoid", "Silu", "Tanh")
)


def functional(model: Any) -> Any:
    """Return the graph of layers that `model` runs, or None if it has a `call` of its own."""
    if isinstance(model, keras.Sequential) and type(model).call is keras.Sequential.call:
        return model._functional
    return model if isinstance(model, Functional) and type(model).call is Functional.call else None


def replay(graph: Any, inputs: list[Any], call: Callable[..., Any]) -> Any:
    """Return the graph's outputs, with `call(node, args, kwargs)` in place of each of its operations."""
    values = {id(tensor): value for tensor, value in zip(graph.inputs, inputs, strict=True)}
    for _, nodes in sorted(graph._nodes_by_depth.items(), reverse=True):
        for node in nodes:
            if node.operation and not node.is_input:
                results = call(node, *node.arguments.fill_in(values))
                values.update(zip(map(id, node.outputs), keras.tree.flatten(results), strict=True))
    return keras.tree.map_structure(lambda tensor: values[id(tensor)], graph._outputs_struct)


def input_structure(graph: Any) -> Any:
    return graph._inputs_struct


def compiled_metrics(model: Any) -> Any:
    """Return the metrics as they were given to `compile`."""
    metrics = getattr(model, "_compile_metrics", None)
    return metrics and (metrics._user_metrics or metrics._user_weighted_metrics)


def compiled_loss_weights(model: Any) -> Any:
    return getattr(getattr(model, "_compile_loss", None), "_user_loss_weights", None)


def layer_of(op: str, layers: Collection[str]) -> str:
    """Return the innermost layer in an op's name, or "". `layers` has the model's own name too.

    Some versions of Keras add a number to each part of that name, so `dense_1` may stand for `dense`.
    """
    parts = [part for part in op.split("/")[:-1] if part not in ("gradient_tape", "StatefulPartitionedCall")]
    stripped = [re.sub(r"_\d+$", "", part) for part in parts]
    is_numbered = bool(parts) and parts[0] not in layers and stripped[0] in layers
    forms = (stripped, parts) if is_numbered else (parts, stripped)
    candidates = (name for pair in reversed(list(zip(*forms, strict=True))) for name in pair)
    return next((name for name in candidates if name in layers), "")
