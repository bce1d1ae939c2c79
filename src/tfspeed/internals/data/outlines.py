"""Tell what can be told of a dataset without reading its functions, which would cost a peek too much."""

import math
from collections.abc import Iterator, Mapping

import tensorflow as tf
from tensorflow.core.framework import dataset_options_pb2

from tfspeed.internals.data import datasets
from tfspeed.internals.data.datasets import Dataset, DatasetParts
from tfspeed.internals.graph import resources

# These give at most one element for each that they read.
_NEVER_MORE = ("Map", "ParallelMap", "Batch", "PaddedBatch", "Filter", "Prefetch", "Options", "Shuffle")


def _stages(dataset: Dataset) -> Iterator[tuple[Dataset, DatasetParts | None]]:
    waiting, seen = [dataset], set()
    while waiting:
        if id(current := datasets.unwrapped(waiting.pop())) not in seen:
            seen.add(id(current))
            yield current, (parts := datasets.take_apart(current))
            waiting.extend(parts.inputs if parts else ())


def outline(dataset: Dataset) -> tuple[object, ...]:
    """Return what the datasets that one piece of code builds have in common, whatever their data."""
    return tuple((type(stage).__name__, parts and parts.code) for stage, parts in _stages(dataset))


def most_elements(dataset: Dataset) -> float:
    """Return the dataset's length, or else a bound that a `take` sets, or else infinity."""
    while (length := int(dataset.cardinality())) == tf.data.UNKNOWN_CARDINALITY:
        parts = datasets.take_apart(datasets.unwrapped(dataset))
        if parts is not None and parts.op == "TakeDataset" and int(parts.arguments["count"]) >= 0:
            return int(parts.arguments["count"])
        if parts is None or parts.op.partition("Dataset")[0] not in _NEVER_MORE:
            return math.inf
        [dataset] = parts.inputs
    return length if length >= 0 else math.inf


def worked_on_before_the_first(dataset: Dataset) -> float:
    """Return how many elements' worth of examples are worked on to fill a shuffle's buffer."""
    examples, held = 1, 0.0
    while (parts := datasets.take_apart(datasets.unwrapped(dataset))) is not None and len(parts.inputs) == 1:
        if held and parts.op.startswith(("Map", "ParallelMap", "Window")):
            return held
        [dataset], examples = parts.inputs, examples * int(parts.arguments.get("batch_size", 1))
        if parts.op.startswith("Shuffle"):
            size = int(parts.arguments["buffer_size"])
            held = max(held, min(size if size > 0 else math.inf, most_elements(dataset)) / examples)
    return 0


def reshuffles(arguments: Mapping[str, object]) -> bool:
    """Return whether a stage with these arguments gives another order to each iterator."""
    return any(map(arguments.get, ("reshuffle_each_iteration", "rerandomize_each_iteration")))


def reshuffling(dataset: Dataset) -> Iterator[tuple[Dataset, DatasetParts]]:
    """Yield the stages that give another order to each iterator."""
    return ((s, parts) for s, parts in _stages(dataset) if parts and reshuffles(parts.arguments))


def seed_variables(dataset: Dataset) -> list[tf.Tensor]:
    """Return the handles of the seeds of the Keras layers that the dataset calls."""
    functions = (function for _, parts in _stages(dataset) if parts for function in parts.functions.values())
    handles = {id(held): held for f in functions for held in f.captures if held.dtype == tf.resource}
    return list(filter(resources.is_seed_variable, handles.values()))


def bytes_in_memory(dataset: Dataset) -> int:
    """Return the size of the arrays that the dataset's stages hold, which serializing it would copy."""
    tensors: list[tf.Tensor] = []
    for stage, parts in _stages(dataset):
        tensors += datasets.source_tensors(stage)
        tensors += [
            held for function in (parts.functions if parts else {}).values() for held in function.captures
        ]
    return sum(size_of(tensor) for tensor in tensors if tf.is_tensor(tensor))


def size_of(tensor: tf.Tensor) -> int:
    """Return the bytes of an eager tensor, or 0 for a variant, which does not tell."""
    if tensor.dtype == tf.string:
        return int(tf.strings.length(tensor).numpy().sum(dtype="int64"))
    return 0 if tensor.dtype == tf.variant else int(tensor.shape.num_elements() * tensor.dtype.size)


def without_slack(serialized_options: bytes) -> bytes:
    options = dataset_options_pb2.Options.FromString(serialized_options)
    options.ClearField("slack")
    return bytes(options.SerializeToString())


def may_hold(dataset: Dataset, size: int) -> bool:
    """Return whether the dataset's arrays have so many bytes, or it has a cache of unknown size."""
    has_a_cache = any(parts and parts.op.startswith("Cache") for _, parts in _stages(dataset))
    return has_a_cache or bytes_in_memory(dataset) >= size


def derives_from(dataset: Dataset, source: Dataset) -> bool:
    """Return whether the dataset is `source`, or that with stages added."""
    while dataset is not source and len(inputs := dataset._inputs()) == 1:
        [dataset] = inputs
    return dataset is source


def must_repeat_exactly() -> bool:
    """Return whether the script has called `tf.config.experimental.enable_op_determinism`."""
    from tensorflow.python.framework import config

    return bool(config.is_op_determinism_enabled())
