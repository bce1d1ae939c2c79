"""Reach what Keras's trainer for JAX keeps private. Imports neither JAX nor TensorFlow.

Its steps are pure functions of a *state*: the values of the trainable, the other, the optimizer's and the
metrics' variables. Within an epoch the model holds the latest state, and its variables hold nothing.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

from tfspeed.internals.keras.attributes import overridden

State = tuple[Any, ...]
Entry = TypeVar("Entry")
_PARTS = ("trainable_variables", "non_trainable_variables", "optimizer_variables", "metrics_variables")


def variables_of(model: keras.Model) -> tuple[list[keras.Variable], ...]:
    """Return the variables whose values make up a train step's state."""
    optimizer = model.optimizer.variables
    return model.trainable_variables, model.non_trainable_variables, optimizer, model.metrics_variables


def state_of(model: keras.Model) -> State:
    attributes = vars(model)
    if attributes["_jax_state_synced"] or not attributes.get("_jax_state"):
        return tuple([variable.value for variable in part] for part in variables_of(model))
    return tuple(attributes["_jax_state"].values())


def hold(model: keras.Model, state: State) -> None:
    """Make this the model's latest state, as `fit` does after a step."""
    vars(model).update(_jax_state=dict(zip(_PARTS, state, strict=True)), _jax_state_synced=False)


def sync(model: keras.Model) -> None:
    """Write the latest state into the model's variables. Other backends keep it there all the time."""
    if hasattr(model, "jax_state_sync"):
        model.jax_state_sync()
        vars(model)["_jax_state"] = None


def set_values(variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
    """Store the results of a step. The checks of `assign` would take longer than a small step."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


def build_for(model: keras.Model, batch: Any) -> None:
    """Make all variables that are still missing, as `fit` does before its first step."""
    model._symbolic_build(data_batch=batch)


def after_building(model: keras.Model, then: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Call `then` in the block whenever Keras has made the model's missing variables."""
    build = model._symbolic_build

    def build_and_tell(*args: Any, **kwargs: Any) -> None:
        build(*args, **kwargs)
        then()

    return overridden(model, _symbolic_build=build_and_tell)


def is_plain() -> bool:
    """Return whether steps are traced by `jax.jit`, for one device, with JAX's usual types."""
    return (
        keras.distribution.distribution() is None
        and not getattr(keras.config, "is_nnx_enabled", bool)()
        and getattr(keras.src.backend.config, "x64_mode", str)() != "explicit_x64"
    )


def is_compiled(model: keras.Model) -> bool:
    return bool(model.jit_compile) and not (model.run_eagerly or sys.modules["jax"].config.jax_disable_jit)


def side_table(function: Any, key: object, default: Entry) -> Entry:
    """Return what is kept under `key` for a train function of Keras's, which is `default` at first."""
    return vars(function).setdefault("_tfspeed_entries", {}).setdefault(key, default)


def state_untracked(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Spare each step of the block a search for layers and variables among the arrays of its state."""
    track = model._tracker.track

    def tracked(value: Any) -> Any:
        is_state = type(value) is dict and _PARTS[0] in value and value.keys() <= set(_PARTS)
        return value if is_state else track(value)

    return overridden(model._tracker, track=tracked)


class HostBatches:
    """Gives the NumPy batches that Keras makes of these arguments. Each iterator is an epoch."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._adapter = data_adapters.get_data_adapter(**arguments)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._adapter.get_jax_iterator())


def calling_reader() -> EpochIterator | None:
    """Return Keras's reader of the input, in the call whose callbacks are now being told of its start."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "keras.src.backend.jax.trainer":
            return frame.f_locals.get("epoch_iterator")
    return None


def makes_new_batches(reader: EpochIterator) -> bool:
    """Return whether a batch stays as it is. A generator or a PyDataset may write the next one into it."""
    return type(reader.data_adapter) in (ArrayDataAdapter, TFDatasetAdapter)


def reading_on_host(
    reader: EpochIterator, is_wanted: Callable[[], bool], passing: Callable[[Iterator[Any]], Iterator[Any]]
) -> contextlib.AbstractContextManager[None]:
    """Have the reader hand on its NumPy batches through `passing`, whenever that `is_wanted`."""
    as_written = reader._get_iterator

    def iterator() -> Iterator[Any]:
        return passing(reader.data_adapter.get_jax_iterator()) if is_wanted() else as_written()

    return overridden(reader, _get_iterator=iterator)
