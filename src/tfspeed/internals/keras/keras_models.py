"""Reach what Keras and TensorFlow keep private about a model, its optimizers and its data."""

import contextlib
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_slicing
from tensorflow.python.eager import context
from tensorflow.python.framework import config

KERAS_BATCH_SIZE = 32
LAYERS_FOLDER = os.path.join(os.path.dirname(keras.__file__), "src", "layers")


def all_layers(model: keras.Model) -> list[keras.Layer]:
    """Return the model itself, and then its layers at any depth."""
    return list(model._flatten_layers())


def all_metrics(model: keras.Model) -> list[keras.Metric]:
    """Return the model's metrics, with each of those given to `compile`, which Keras lists as one."""
    compiled = model._compile_metrics
    given = keras.tree.flatten([compiled._user_metrics, compiled._user_weighted_metrics]) if compiled else []
    return [metric for metric in (*model.metrics, *given) if isinstance(metric, keras.Metric)]


def overrides(instance: object, base: type, method: str) -> bool:
    return getattr(getattr(instance, method, None), "__func__", None) is not getattr(base, method, None)


@contextlib.contextmanager
def overridden(owner: object, **attributes: Any) -> Iterator[None]:
    """Set attributes for the block. Keras would track, and later save, what `setattr` sets."""
    held = vars(owner)
    before = {name: held[name] for name in attributes if name in held}
    held.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del held[name]
        held.update(before)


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
