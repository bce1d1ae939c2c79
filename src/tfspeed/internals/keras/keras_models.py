"""Reach what Keras and TensorFlow keep private about a model, its optimizers, its data and its `fit`."""

import contextlib
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.layers.preprocessing.image_preprocessing.base_image_preprocessing_layer import (
    BaseImagePreprocessingLayer,
)
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.epoch_iterator import EpochIterator
from tensorflow.python.eager import context
from tensorflow.python.framework import config
from tensorflow.python.util import _pywrap_util_port

from tfspeed.internals.keras.attributes import overridden as overridden
from tfspeed.internals.keras.attributes import overrides as overrides

KERAS_BATCH_SIZE = 32


def all_layers(model: keras.Model) -> list[keras.Layer]:
    """Return the model itself, and then its layers at any depth."""
    return list(model._flatten_layers())


def all_metrics(model: keras.Model) -> list[keras.Metric]:
    """Return the model's metrics, with each of those given to `compile`, which Keras lists as one."""
    compiled = model._compile_metrics
    given = keras.tree.flatten([compiled._user_metrics, compiled._user_weighted_metrics]) if compiled else []
    return [metric for metric in (*model.metrics, *given) if isinstance(metric, keras.Metric)]


def was_given_a_seed(value: Any) -> bool:
    """Return whether this is a generator whose draws the script has chosen. Some layers make up a `seed`."""
    if isinstance(value, keras.random.SeedGenerator):
        return value._initial_seed is not None
    return isinstance(value, tf.random.Generator)


def is_seed_state(variable: keras.Variable) -> bool:
    return "seed_generator_state" in variable.path


def is_deterministic() -> bool:
    """Return whether ops must be deterministic. TensorFlow then runs a map that holds state serially."""
    return bool(config.is_op_determinism_enabled())


def operation_seeds() -> random.Random | None:
    """Return the stream that eager ops and datasets take their seeds from, once a global seed is set."""
    return getattr(context.context(), "_rng", None)


def global_seed_generator() -> Any:
    return global_state.get_global_attribute("global_seed_generator")


def forget_global_seed_generator() -> None:
    global_state.set_global_attribute("global_seed_generator", None)


def parts_of(holder: Any) -> tuple[bool, int]:
    """Return whether a layer or metric is built, and how many variables, layers and generators it tracks."""
    return getattr(holder, "built", True), sum(map(len, holder._tracker.stored_ids.values()))


def snapshot_attributes(owner: Any) -> Callable[[], None]:
    """Return a function that restores the attributes of an optimizer, layer or metric, and their items.

    It makes an optimizer unbuilt again, which Keras has no way to do.
    """
    saved: list[tuple[Any, Any]] = []

    def save(value: Any, depth: int) -> None:
        if isinstance(value, list) and hasattr(value, "_storage"):
            save(vars(value), 1)  # TensorFlow's wrapper of a list, which keeps its items elsewhere
        value = getattr(value, "__wrapped__", value) if isinstance(value, dict) else value
        # The plain classes' own methods, since the tracking ones would note every change.
        for kind in (dict, list, set):
            if issubclass(type(value), kind):
                saved.append((value, kind(value)))
        if depth and isinstance(value, dict | list | tuple):
            for inner in value.values() if isinstance(value, dict) else value:
                save(inner, depth - 1)

    for holder in (owner, owner._tracker):
        save(vars(holder), 2)

    def restore() -> None:
        for container, contents in saved:
            kind = type(contents)
            kind.clear(container)
            (list.extend if kind is list else kind.update)(container, contents)

    return restore


def split_arrays(arrays: Any, share: float) -> tuple[Any, Any]:
    """Return the arrays to train on, and the share of them that `fit` holds out for validation."""
    return array_slicing.train_validation_split(arrays, share)


@contextlib.contextmanager
def as_dataset(**arguments: Any) -> Iterator[tf.data.Dataset]:
    """Open the dataset that Keras's data adapter makes of these arguments. Its workers stop afterwards."""
    adapter = data_adapters.get_data_adapter(**arguments)
    try:
        yield adapter.get_tf_dataset()
    finally:
        if getattr(adapter, "enqueuer", None) is not None:
            adapter.enqueuer.stop()


def is_arrays(value: Any) -> bool:
    return value is not None and all(map(array_slicing.can_slice_array, keras.tree.flatten(value)))


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def has_strategy(model: keras.Model) -> bool:
    return getattr(model, "_distribute_strategy", None) is not None or tf.distribute.has_strategy()


class KerasEpochs:
    """Finds Keras's own reader of the input, in the `fit` whose `on_train_begin` is running."""

    def __init__(self) -> None:
        held = (value for frame, _ in traceback.walk_stack(None) for value in frame.f_locals.values())
        self._reader = next(value for value in held if issubclass(type(value), EpochIterator))

    @property
    def dataset(self) -> tf.data.Dataset:
        return self._reader._distributed_dataset

    @property
    def steps(self) -> int | None:
        """The steps in an epoch. For an input of unknown length, Keras has counted them after the first."""
        return self._reader.num_batches

    def steps_left(self, taken: int) -> int | None:
        """Return how many steps Keras will still ask for in this epoch, with the current one.

        Keras also ends an epoch where the data has ended before. None means until the input ends.
        """
        reader, limits = self._reader, []
        if reader.steps_per_epoch:
            limits.append(reader.steps_per_epoch - taken)
        if reader._num_batches:
            limits.append(reader._num_batches - reader._steps_seen + 1)
        return min(limits, default=None)


def arrays_in(dataset: tf.data.Dataset) -> tuple[list[tf.Tensor], Any]:
    """Return the copies of `fit`'s arrays from which Keras's dataset gathers its batches, and their spec."""
    while inputs := dataset._inputs():
        dataset = inputs[-1]
    return list(dataset._tensors), dataset.element_spec


def has_fixed_rate(optimizer: keras.Optimizer) -> bool:
    """Return whether the learning rate is a number, and not a schedule or a function."""
    return isinstance(getattr(optimizer, "inner_optimizer", optimizer)._learning_rate, keras.Variable)


def excludes_some_from_decay(optimizer: keras.Optimizer) -> bool:
    return any(getattr(optimizer, f"_exclude_from_weight_decay{how}", None) for how in ("", "_pattern"))


def with_rate(optimizer: keras.Optimizer, rate: Any) -> contextlib.AbstractContextManager[None]:
    """Have steps traced in the block read this rate, in place of the optimizer's rate or schedule."""
    return overridden(getattr(optimizer, "inner_optimizer", optimizer), _learning_rate=rate)


@contextlib.contextmanager
def with_trainable(flags: Sequence[tuple[Any, bool]]) -> Iterator[None]:
    """Set `trainable` of just these layers and weights for the block. Its setter would reach sublayers."""
    before = [(part, part._trainable) for part, _ in flags]
    for part, flag in flags:
        part._trainable = flag
    try:
        yield
    finally:
        for part, flag in before:
            part._trainable = flag


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layers that this layer holds directly."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def has_own_weights(layer: keras.Layer) -> bool:
    return bool(layer._trainable_variables)


def any_input_size(layer: keras.Layer) -> dict[str, Any]:
    """Return the attributes with which a functional model does not check the shapes of its inputs."""
    return {"_manual_input_spec": None} if isinstance(layer, keras.Function) else {}


def is_augmentation(layer: keras.Layer) -> bool:
    return isinstance(layer, BaseImagePreprocessingLayer) and hasattr(layer, "generator")


def watches_batches(callback: keras.callbacks.Callback) -> bool:
    """Return whether a TensorBoard callback logs or profiles single batches."""
    return callback.update_freq != "epoch" or bool(getattr(callback, "_should_trace", True))
