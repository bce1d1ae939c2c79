"""Check the model and the data that `tune`, `find_learning_rate` and `find_batch_size` are given."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import input_copies, state
from tfspeed.adapters.inputs import FitInput, kind_of
from tfspeed.refusal import Refusal
from tfspeed.training import callbacks


def checked(function: str, model: keras.Model, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments for `fit`, or raise TypeError or ValueError for the caller of `function`."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"tfspeed.{function} takes a Keras model, not {type(model).__name__}")
    if unknown := arguments.keys() - inspect.signature(keras.Model.fit).parameters.keys():
        raise TypeError(f"tfspeed.{function} got the argument {min(unknown)!r}, which `fit` does not take")
    x = arguments["x"]
    if kind_of(x) in (None, "generator"):
        raise TypeError(
            f"tfspeed.{function} takes a tf.data.Dataset, a PyDataset or arrays, not {type(x).__name__}"
        )
    with as_value_error(function):
        callbacks.require_usual_fit(model, arguments)
    return {name: value for name, value in arguments.items() if value is not None}


@contextlib.contextmanager
def as_value_error(function: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise ValueError(f"tfspeed.{function} cannot go on: {refusal}") from None


@contextlib.contextmanager
def borrowed_batches(
    function: str, model: keras.Model, arguments: Mapping[str, Any]
) -> Iterator[tf.data.Dataset]:
    """Open an epoch's batches to train on. Afterwards the model and the data are as they were."""
    with (
        as_value_error(function),
        state.preserved(model),
        input_copies.borrowed(arguments["x"]) as x,
        FitInput({**arguments, "x": x}).batches() as dataset,
    ):
        yield dataset
