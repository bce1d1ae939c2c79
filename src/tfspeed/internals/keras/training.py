"""What Keras and TensorFlow do not publish about a train step."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.layers.preprocessing.image_preprocessing.base_image_preprocessing_layer import (
    BaseImagePreprocessingLayer,
)
from keras.src.trainers.epoch_iterator import EpochIterator
from tensorflow.python.util import _pywrap_util_port


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def has_strategy(model: keras.Model) -> bool:
    return model._distribute_strategy is not None or tf.distribute.has_strategy()


def is_supported() -> bool:
    """Whether the train function can be given a Python iterator, as from Keras 3.7 on."""
    return hasattr(keras.Model, "_make_function")


def is_made_by_keras(train_function: Callable[..., Any]) -> bool:
    return inspect.isfunction(train_function) and train_function.__module__.startswith("keras.")


class KerasEpochs:
    """Keras's own reader of the input, in the `fit` whose `on_train_begin` is running."""

    def __init__(self) -> None:
        held = (value for frame, _ in traceback.walk_stack(None) for value in frame.f_locals.values())
        self._reader = next(value for value in held if issubclass(type(value), EpochIterator))

    @property
    def dataset(self) -> tf.data.Dataset:
        return self._reader._distributed_dataset

    def steps_left(self, taken: int) -> int | None:
        """How many steps Keras will ask for in this epoch, with the one that it is asking for.

        It also ends an epoch where a pass ended before. None means until the input ends.
        """
        reader, limits = self._reader, []
        if reader.steps_per_epoch:
            limits.append(reader.steps_per_epoch - taken)
        if reader._num_batches:
            limits.append(reader._num_batches - reader._steps_seen + 1)
        return min(limits, default=None)


def arrays_in(dataset: tf.data.Dataset) -> tuple[list[tf.Tensor], Any]:
    """The copies of `fit`'s arrays from which a dataset made by Keras gathers its batches, and their spec."""
    while inputs := dataset._inputs():
        dataset = inputs[-1]
    return list(dataset._tensors), dataset.element_spec


def has_fixed_rate(optimizer: keras.Optimizer) -> bool:
    """As against a schedule or a function."""
    return isinstance(getattr(optimizer, "inner_optimizer", optimizer)._learning_rate, keras.Variable)


def spares_some_from_decay(optimizer: keras.Optimizer) -> bool:
    return any(getattr(optimizer, f"_exclude_from_weight_decay{how}", None) for how in ("", "_pattern"))


@contextlib.contextmanager
def with_rate(optimizer: keras.Optimizer, rate: tf.Tensor) -> Iterator[None]:
    """Whatever it has as its learning rate, also a schedule, steps traced in the block read this one."""
    held = vars(getattr(optimizer, "inner_optimizer", optimizer))
    before, held["_learning_rate"] = held["_learning_rate"], rate
    try:
        yield
    finally:
        held["_learning_rate"] = before


@contextlib.contextmanager
def with_trainable(flags: Sequence[tuple[Any, bool]]) -> Iterator[None]:
    """For these layers and weights alone. A layer's own setter would reach all that it holds."""
    before = [(part, part._trainable) for part, _ in flags]
    for part, flag in flags:
        part._trainable = flag
    try:
        yield
    finally:
        for part, flag in before:
            part._trainable = flag


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Those that it holds itself."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def has_own_weights(layer: keras.Layer) -> bool:
    return bool(layer._trainable_variables)


def any_input_size(layer: keras.Layer) -> dict[str, Any]:
    """The attributes with which a functional model does not check the shapes of its inputs."""
    return {"_manual_input_spec": None} if isinstance(layer, keras.Function) else {}


def is_augmentation(layer: keras.Layer) -> bool:
    return isinstance(layer, BaseImagePreprocessingLayer) and hasattr(layer, "generator")


def watches_batches(callback: keras.callbacks.Callback) -> bool:
    """Of a TensorBoard callback."""
    return callback.update_freq != "epoch" or bool(getattr(callback, "_should_trace", True))
