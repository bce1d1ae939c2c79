"""The data of a `fit`, as trials and recipes need it."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.adapters import feeds
from tfspeed.adapters.calls import ModelCall
from tfspeed.compiler.analysis.barriers import may_write_files
from tfspeed.compiler.analysis.facts import batch_size, written_variables
from tfspeed.compiler.backend.lower import lower
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.stages import Shuffle, Stage, walk
from tfspeed.internals.data import datasets, iterators, selfcheck
from tfspeed.internals.graph import resources
from tfspeed.internals.keras import keras_models
from tfspeed.refusal import Refusal

ARRAYS = ("x", "y", "sample_weight")


@contextlib.contextmanager
def borrowed(data: Any, root: Stage | None = None) -> Iterator[Any]:
    """The same examples, fully shuffled, to train on without moving a dataset's own shuffles and seeds on.

    Unlike a probe, it runs the Python stages, and fills a cache in memory. It writes no cache file,
    and raises Refusal where one cannot be left out. `root` is the dataset's rewritten form, if it has one.
    """
    if not isinstance(data, tf.data.Dataset):
        yield feeds.copied(data) if isinstance(data, keras.utils.PyDataset) else data
        return
    selfcheck.require_supported()
    lifted = lift(data)
    root = detached(root or lifted.root)
    if any(map(may_write_files, walk(root))):
        raise Refusal("side-effects", "a trial would write the pipeline's files")
    handles = filter(resources.is_variable, written_variables(lifted.root).values())
    values = [(handle, resources.copy_variable(handle)) for handle in handles]
    try:
        yield lower(root, lifted.written)
    finally:
        if values:
            iterators.wait_for_all()
        for handle, value in values:
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def detached(stage: Stage) -> Stage:
    """With shuffles of its own, and without the caches that would write files."""
    inputs = tuple(map(detached, stage.inputs))
    if _would_write(stage):
        return inputs[0]
    if isinstance(stage, Shuffle) and stage.keeps_state and stage.arguments["reshuffle_each_iteration"]:
        return replace(stage, inputs=inputs, owner=None)
    return stage if inputs == stage.inputs else replace(stage, inputs=inputs)


def _would_write(stage: Stage) -> bool:
    if stage.op != "CacheDatasetV2":
        return stage.op == "SnapshotDatasetV2"
    name = tf.convert_to_tensor(stage.arguments["filename"]).numpy()
    return bool(name) and not tf.io.gfile.exists(name + b".index")


def writes_files(dataset: Any) -> bool:
    return isinstance(dataset, tf.data.Dataset) and datasets.keeps_files(datasets.unwrapped(dataset))


def is_read_once(data: Any) -> bool:
    """An ImageDataGenerator's flow is an iterator too, but `fit` reads it by index."""
    return isinstance(data, Iterator) and not isinstance(data, keras.utils.PyDataset)


def examples_of(arguments: Mapping[str, Any]) -> int:
    """Of arrays, without those held out for validation."""
    count = int(keras.tree.flatten(arguments["x"])[0].shape[0])
    held = arguments.get("validation_split") or 0 if arguments.get("validation_data") is None else 0
    return int(count * (1.0 - held))


def batch_size_of(arguments: Mapping[str, Any]) -> int:
    """Of arrays."""
    steps = keras_models.steps_per_epoch(arguments)
    return arguments.get("batch_size") or (
        -(-examples_of(arguments) // steps) if steps else keras_models.KERAS_BATCH_SIZE
    )


def batch_size_in(stage: Stage) -> int | None:
    """Of a pipeline as written."""
    shape = getattr(tf.nest.flatten(stage.spec)[0], "shape", None)
    if shape is not None and shape.rank and shape[0]:
        return int(shape[0])
    return batch_size(stage)


def batches_of(arguments: Mapping[str, Any]) -> int | None:
    """In an epoch, where that is known."""
    limits = (keras_models.steps_per_epoch(arguments), _batches_in_a_pass(arguments))
    return min((int(limit) for limit in limits if limit), default=None)


def _batches_in_a_pass(arguments: Mapping[str, Any]) -> int | None:
    x = arguments.get("x")
    if isinstance(x, tf.data.Dataset):
        return length if (length := int(x.cardinality())) > 0 else None
    if keras_models.is_arrays(x):
        return -(-examples_of(arguments) // batch_size_of(arguments))
    return getattr(x, "num_batches", None)


def shuffled(arguments: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Arrays in another order. Keras's own shuffle of them does not depend on any seed."""
    order = np.random.default_rng(seed).permutation(int(keras.tree.flatten(arguments["x"])[0].shape[0]))

    def taken(array: Any) -> Any:
        if array is None or isinstance(array, np.ndarray):
            return array if array is None else array[order]
        return array.iloc[order] if hasattr(array, "iloc") else tf.gather(array, order)

    return {**arguments, **{name: keras.tree.map_structure(taken, arguments.get(name)) for name in ARRAYS}}


def has_steady_shapes(spec: Any) -> bool:
    """Whether only the number of examples varies from one batch to the next."""
    return all(
        isinstance(part, tf.TensorSpec) and part.shape.rank and part.shape[1:].is_fully_defined()
        for part in tf.nest.flatten(spec)
    )


def merged(dataset: tf.data.Dataset, count: int) -> tf.data.Dataset:
    """Each `count` batches as one. Unlike `rebatch`, this keeps the dataset's length known."""
    if count == 1:
        return dataset
    if not has_steady_shapes(dataset.element_spec):
        raise Refusal("varying-shapes", "batches of different shapes cannot be joined")

    def with_length(*parts: Any) -> Any:
        batch = parts if type(dataset.element_spec) is tuple else parts[0]
        return batch, tf.shape(tf.nest.flatten(batch)[0])[0]

    def joined(batches: Any, lengths: tf.Tensor) -> Any:
        real = tf.sequence_mask(lengths)
        return tf.nest.map_structure(lambda part: tf.boolean_mask(part, real), batches)

    return dataset.map(with_length).padded_batch(count).map(joined).prefetch(1)


def with_threads(dataset: tf.data.Dataset, threads: int) -> tf.data.Dataset:
    if not threads:
        return dataset
    options = tf.data.Options()
    options.threading.private_threadpool_size = threads
    options.threading.max_intra_op_parallelism = 1
    return dataset.with_options(options)


def growth_to(size: int, arguments: Mapping[str, Any], assumed: int) -> float:
    """Of the batches. `assumed` is their size where a pipeline does not show it. Raises Refusal."""
    x = arguments.get("x")
    if keras_models.is_arrays(x):
        return size / batch_size_of(arguments)
    if not isinstance(x, tf.data.Dataset):
        raise _own_batches(x)
    written = batch_size_in(lift(x).root) or assumed
    if not written or size % written:
        raise Refusal("own-batches", f"batch_size must be a multiple of the pipeline's {written or 'own'}")
    return size / written


def _own_batches(x: Any) -> Refusal:
    return Refusal("own-batches", f"a {type(x).__name__} makes its own batches")


def with_larger_batches(call: ModelCall, growth: float) -> ModelCall:
    """A pipeline's grow by a whole number. No more examples are read in an epoch than before."""
    if growth == 1:
        return call
    given, x = call.arguments, call.arguments.get("x")
    if keras_models.is_arrays(x):
        call = call.with_arguments(batch_size=round(batch_size_of(given) * growth))
        if given.get("validation_steps"):  # which would otherwise cover other examples
            call = call.with_arguments(validation_batch_size=_validation_batch_size(given))
    elif isinstance(x, tf.data.Dataset):
        call = call.with_arguments(x=merged(x, int(growth)))
    else:
        raise _own_batches(x)
    if not (steps := keras_models.steps_per_epoch(given)):
        return call
    # A whole pass must stay one: Keras would make the next epoch of the batch that is left over.
    whole = steps >= (_batches_in_a_pass(given) or math.inf)
    steps = _batches_in_a_pass(call.arguments) if whole else max(int(steps / growth), 1)
    return call.with_arguments(steps_per_epoch=steps)


def _validation_batch_size(arguments: Mapping[str, Any]) -> int | None:
    if size := arguments.get("validation_batch_size") or arguments.get("batch_size"):
        return int(size)
    held_out = keras_models.split_off_validation(arguments).get("validation_data")
    if not keras_models.is_arrays(x := keras.utils.unpack_x_y_sample_weight(held_out)[0]):
        return None
    return batch_size_of({"x": x, "steps_per_epoch": arguments["validation_steps"]})


def shortened(call: ModelCall, epochs: int) -> ModelCall:
    """Its last epoch is validated, since the script may read that from the history."""
    given = call.arguments
    last = min(given.get("initial_epoch", 0) + epochs, given.get("epochs", 1))
    if (every := given.get("validation_freq", 1)) != 1:
        validated = every if isinstance(every, list) else range(every, last, every)
        call = call.with_arguments(validation_freq=[*validated, last])
    return call.with_arguments(epochs=last)
