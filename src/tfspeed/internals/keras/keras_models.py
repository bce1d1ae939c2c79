"""What Keras and TensorFlow keep to themselves about a model, its optimizers and its data."""

import contextlib
import os
import random
from collections.abc import Callable, Iterator, Mapping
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
_DATA_ARGUMENTS = ("x", "y", "sample_weight", "batch_size", "steps_per_epoch", "shuffle", "class_weight")


def all_layers(model: keras.Model) -> list[keras.Layer]:
    """The model itself first."""
    return list(model._flatten_layers())


def all_metrics(model: keras.Model) -> list[keras.Metric]:
    """With those given to `compile`, which Keras lists as one."""
    compiled = model._compile_metrics
    given = keras.tree.flatten([compiled._user_metrics, compiled._user_weighted_metrics]) if compiled else []
    return [metric for metric in (*model.metrics, *given) if isinstance(metric, keras.Metric)]


def overrides(instance: object, base: type, method: str) -> bool:
    return getattr(getattr(instance, method, None), "__func__", None) is not getattr(base, method, None)


def was_given_a_seed(value: Any) -> bool:
    """Whether this is a generator whose draws the script has chosen. Some layers make up a `seed`."""
    if isinstance(value, keras.random.SeedGenerator):
        return value._initial_seed is not None
    return isinstance(value, tf.random.Generator)


def is_seed_state(variable: keras.Variable) -> bool:
    return "seed_generator_state" in variable.path


def is_deterministic() -> bool:
    """TensorFlow then runs a map that holds state serially."""
    return bool(config.is_op_determinism_enabled())


def operation_seeds() -> random.Random | None:
    """Where eager ops and datasets take their seeds from, once a global seed is set."""
    return getattr(context.context(), "_rng", None)


def global_seed_generator() -> Any:
    return global_state.get_global_attribute("global_seed_generator")


def forget_global_seed_generator() -> None:
    global_state.set_global_attribute("global_seed_generator", None)


def parts_of(holder: Any) -> tuple[bool, int]:
    """Whether a layer or a metric is built, and how many variables, layers and generators it tracks."""
    return getattr(holder, "built", True), sum(map(len, holder._tracker.stored_ids.values()))


def snapshot_attributes(owner: Any) -> Callable[[], None]:
    """Gives a function that restores the attributes of an optimizer, a layer or a metric, and their items.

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


def steps_per_epoch(arguments: Mapping[str, Any]) -> int | None:
    """Keras's limit for debugging stands in for the argument, even where a pass is shorter than the limit."""
    most = getattr(keras.config, "max_steps_per_epoch", lambda: None)()
    return min(filter(None, (arguments.get("steps_per_epoch"), most)), default=None)


def split_off_validation(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `fit`, with `validation_split` carried out as it would."""
    if not arguments.get("validation_split") or arguments.get("validation_data") is not None:
        return dict(arguments)
    names = ("x", "y", "sample_weight")
    kept, held = array_slicing.train_validation_split(
        tuple(arguments.get(name) for name in names), arguments["validation_split"]
    )
    return {
        **arguments,
        **dict(zip(names, kept, strict=True)),
        "validation_data": held,
        "validation_split": 0,
    }


@contextlib.contextmanager
def adapted(arguments: Mapping[str, Any]) -> Iterator[tf.data.Dataset]:
    """The dataset that `fit` would make of these arguments, for one epoch."""
    arguments = split_off_validation(arguments)
    given = {"shuffle": True} | {name: arguments[name] for name in _DATA_ARGUMENTS if name in arguments}
    if not is_arrays(given["x"]):
        # Keras warns that it cannot shuffle these.
        given["shuffle"] = given["shuffle"] and getattr(given["x"], "num_batches", None) is not None
    adapter = data_adapters.get_data_adapter(**given)
    try:
        yield adapter.get_tf_dataset()
    finally:
        if getattr(adapter, "enqueuer", None) is not None:
            adapter.enqueuer.stop()


def is_arrays(value: Any) -> bool:
    return value is not None and all(map(array_slicing.can_slice_array, keras.tree.flatten(value)))
