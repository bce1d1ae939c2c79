"""Describe a machine and a training, so that a plan or a remembered decision can be matched to them."""

import hashlib
from collections.abc import Mapping
from typing import Any

import keras

from tfspeed.adapters import devices
from tfspeed.adapters.inputs import FitInput
from tfspeed.internals.keras import keras_models
from tfspeed.report.units import counted


def describe_machine() -> str:
    return devices.describe_machine(keras.backend.backend())


def describe_model(model: keras.Model) -> str:
    # Names of layers are left out, since they depend on what else the script has built.
    layers = keras_models.all_layers(model)
    kinds = [type(layer).__name__ for layer in layers]
    shapes = [(tuple(weight.shape), weight.trainable) for weight in model.weights]
    # A model that is not built yet has no weights.
    widths = [vars(layer).get(name) for layer in layers for name in ("units", "filters")]
    digest = hashlib.sha256(repr((kinds, shapes, widths)).encode()).hexdigest()[:8]
    return f"{kinds[0]} {digest}, {type(model.optimizer).__name__}"


def describe_training(model: keras.Model, arguments: Mapping[str, Any]) -> str:
    words = [describe_model(model), counted(arguments.get("epochs", 1), "epoch")]
    if batches := FitInput(arguments).steps:
        words.append(f"{counted(batches, 'step')} in each")
    return ", ".join(words)
