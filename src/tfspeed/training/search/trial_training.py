"""Run one whole training of a `preserved` model, by which a recipe is judged."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.adapters import inputs
from tfspeed.adapters.calls import ModelCall
from tfspeed.adapters.inputs import FitInput
from tfspeed.experiment.budget import Budget
from tfspeed.internals.keras import keras_models
from tfspeed.refusal import Refusal
from tfspeed.training import callbacks
from tfspeed.training.plan.settings import Plan
from tfspeed.training.planned.fit import PlannedFit
from tfspeed.training.recipes import ramps
from tfspeed.training.search.job import TrainingResult

_SHARE_HELD_OUT = 0.1
_SEED_STRIDE = 7919


def _validates(arguments: Mapping[str, Any]) -> bool:
    return arguments.get("validation_data") is not None or bool(arguments.get("validation_split"))


def refusals(model: keras.Model, arguments: Mapping[str, Any]) -> dict[str, Refusal]:
    """Return what rules out any "recipe", any change of the "rates", and single moves."""
    kind, found = FitInput(arguments).kind, {"rates": callbacks.own_schedule(model, arguments)}
    if "generator" in (kind, inputs.kind_of(arguments.get("validation_data"))):
        found["recipe"] = Refusal("cannot-repeat", "a generator cannot be read again for each training")
    elif not _validates(arguments) and kind != "arrays":
        reason = "recipes are judged by a validation metric; give fit validation_data"
        found["recipe"] = Refusal("no-validation", reason)
    else:
        found["recipe"] = callbacks.unrepeatable_schedule(arguments)
    if kind == "py-dataset":
        found["batch-size"] = Refusal("own-batches", "a PyDataset makes its own batches")
    if not ramps.augmentations(model):
        found["progressive-augmentation"] = Refusal("no-augmentation", "the model has no random image layers")
    return {name: refusal for name, refusal in found.items() if refusal is not None}


class _Monitor(keras.callbacks.Callback):
    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.budget = budget
        self.epochs: list[dict[str, float]] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.budget.check()

    on_test_batch_begin = on_train_batch_begin

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.epochs.append({k: float(v) for k, v in logs.items() if k.startswith("val_") and np.ndim(v) == 0})


def train(given: ModelCall, plan: Plan, seed: int, budget: Budget) -> TrainingResult:
    """Train by the plan. The seed changes the examples' order and the draws, but not the first weights."""
    model, arguments = given.model, _reseeded(given.arguments, seed)
    for variable in model.variables:
        if keras_models.is_seed_state(variable):
            variable.assign(variable.numpy() + np.array([seed * _SEED_STRIDE, 0], variable.dtype))
    steering = callbacks.copies_for_trial(arguments)

    def fit(call: ModelCall) -> None:
        drivers = callbacks.listed(call.arguments)[len(callbacks.listed(arguments)) :]
        keras.Model.fit(
            model, **{**call.arguments, "callbacks": [*steering, monitor, *drivers], "verbose": 0}
        )

    monitor, start = _Monitor(budget), budget.spent
    # The script's callbacks do not run, but they still settle what the plan may do.
    PlannedFit(replace(given, arguments=arguments), plan).fit(fit)
    final = next(filter(None, reversed(monitor.epochs)), {})
    for callback in steering:
        if getattr(callback, "restore_best_weights", False) and callback.best_weights is not None:
            final = monitor.epochs[callback.best_epoch - arguments.get("initial_epoch", 0)] or final
    return TrainingResult(budget.spent - start, tuple(monitor.epochs), final)


def _reseeded(arguments: Mapping[str, Any], seed: int) -> dict[str, Any]:
    if FitInput(arguments).kind != "arrays":
        return dict(arguments)  # its shuffles go on from one training to the next
    if not _validates(arguments):
        arguments = {**_shuffled(arguments, 0), "validation_split": _SHARE_HELD_OUT}
    split = FitInput(arguments).split_off_validation()
    return _shuffled(split, seed) if seed and arguments.get("shuffle", True) else split


def _shuffled(arguments: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Return the arguments with their arrays in another order. Keras's own shuffle of them takes no seed."""
    order = np.random.default_rng(seed).permutation(int(keras.tree.flatten(arguments["x"])[0].shape[0]))

    def taken(array: Any) -> Any:
        if array is None or isinstance(array, np.ndarray):
            return array if array is None else array[order]
        return array.iloc[order] if hasattr(array, "iloc") else tf.gather(array, order)

    return {
        **arguments,
        **{name: keras.tree.map_structure(taken, arguments.get(name)) for name in inputs.ARRAY_ARGUMENTS},
    }
