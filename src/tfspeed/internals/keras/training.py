"""Reach what Keras and TensorFlow keep private about training."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.layers.preprocessing.image_preprocessing.base_image_preprocessing_layer import (
    BaseImagePreprocessingLayer,
)
from keras.src.trainers.epoch_iterator import EpochIterator
from tensorflow.python.util import _pywrap_util_port

from tfspeed.internals.keras.keras_models import overridden


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def has_strategy(model: keras.Model) -> bool:
    return model._distribute_strategy is not None or tf.distribute.has_strategy()


class KerasEpochs:
    """Finds Keras's own reader of the input, in the `fit` whose `on_train_begin` is running."""

    def __init__(self) -> None:
        held = (value for frame, _ in traceback.walk_stack(None) for value in frame.f_locals.values())
        self._reader = next(value for value in held if issubclass(type(value), EpochIterator))

    @property
    def dataset(self) -> tf.data.Dataset:
        return self._reader._distributed_dataset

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


def with_rate(optimizer: keras.Optimizer, rate: tf.Tensor) -> contextlib.AbstractContextManager[None]:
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
