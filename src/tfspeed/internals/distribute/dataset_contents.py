"""Look inside any dataset, so that two processes can tell whether they have the same one."""

from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper

from tfspeed.internals.data import datasets

# A dataset's own tensor, and where it keeps its cache or snapshot.
_NO_CONTENTS = ("_variant_tensor_attr", "_filename", "_path")


def outline(dataset: tf.data.Dataset) -> list[Any]:
    """Return a summary that tells one plan for a pipeline from another."""
    parts = dataset._parts if type(dataset) is datasets.Built else None
    settings = parts and [parts.op, sorted(parts.arguments), sorted(parts.functions)]
    shapes = str(datasets.flat_specs(dataset.element_spec))
    return [type(dataset).__name__, shapes, settings, [outline(source) for source in dataset._inputs()]]


def contents_of(dataset: tf.data.Dataset) -> tuple[str, list[Any], list[Any], list[tf.data.Dataset]]:
    """Return any dataset's class, its tensors and settings, its traced functions and its inputs."""
    held = {name: value for name, value in sorted(vars(dataset).items()) if name not in _NO_CONTENTS}
    settings = [
        part
        for name, value in held.items()
        if name.startswith("_") and not name.startswith("_tfspeed")
        for part in (value if isinstance(value, list | tuple) else [value])
        if isinstance(part, bool | int | float | str | tf.Tensor | tf.SparseTensor | tf.data.Dataset)
    ]
    functions = [each.function for each in held.values() if isinstance(each, StructuredFunctionWrapper)]
    traced = [function for function in functions if hasattr(function, "graph")]
    return type(dataset).__name__, settings, traced, list(dataset._inputs())


def nodes_of_dataset(variant: tf.Tensor) -> list[Any]:
    """List the ops of a dataset that is known only by its tensor. Raise an OpError for another variant."""
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE.value
    text = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=policy).numpy()
    graph = tf.compat.v1.GraphDef.FromString(text)
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return [node for node in nodes if "dtype" not in node.attr or node.attr["dtype"].type != tf.resource]
