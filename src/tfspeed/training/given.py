"""The model and the data that the public functions are given, checked and borrowed."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import state
from tfspeed.internals.keras import keras_models
from tfspeed.refusal import Refusal
from tfspeed.training import callbacks, data


def fit_arguments(function: str, model: keras.Model, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Raises TypeError or ValueError, with a message for the caller of `function`."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"tfspeed.{function} takes a Keras model, not {type(model).__name__}")
    if unknown := arguments.keys() - inspect.signature(keras.Model.fit).parameters.keys():
        raise TypeError(f"tfspeed.{function} got the argument {min(unknown)!r}, which `fit` does not take")
    x = arguments["x"]
    if not (isinstance(x, tf.data.Dataset | keras.utils.PyDataset) or keras_models.is_arrays(x)):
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
def batches(model: keras.Model, arguments: Mapping[str, Any]) -> Iterator[tf.data.Dataset]:
    """An epoch's batches, to train on. Afterwards the model and the data are as they were."""
    with (
        state.preserved(model),
        data.borrowed(arguments["x"]) as x,
        keras_models.adapted({**arguments, "x": x}) as dataset,
    ):
        yield dataset
