"""One whole training of a `preserved` model, by which a recipe is judged."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from tfspeed.adapters.calls import ModelCall
from tfspeed.experiment.budget import Budget
from tfspeed.internals.keras import keras_models
from tfspeed.training import callbacks, data
from tfspeed.training.plan.apply import Planned
from tfspeed.training.plan.settings import Plan
from tfspeed.training.recipes import ramps
from tfspeed.training.search.job import Run
from tfspeed.training.search.moves import Obstacle

_SHARE_HELD_OUT = 0.1
_SEED_STRIDE = 7919


def _validates(arguments: Mapping[str, Any]) -> bool:
    return arguments.get("validation_data") is not None or bool(arguments.get("validation_split"))


def obstacles(model: keras.Model, arguments: Mapping[str, Any]) -> dict[str, Obstacle]:
    """Against "recipe" as a whole, against changing the "rates", and against single moves."""
    found, x = {}, arguments.get("x")
    if data.is_read_once(x) or data.is_read_once(arguments.get("validation_data")):
        found["recipe"] = "cannot-repeat", "a generator cannot be read again for each training"
    elif not _validates(arguments) and not keras_models.is_arrays(x):
        found["recipe"] = (
            "no-validation",
            "recipes are judged by a validation metric; give fit validation_data",
        )
    elif reason := callbacks.unrepeatable_schedule(arguments):
        found["recipe"] = "own-schedule", reason
    if reason := callbacks.own_schedule(model, arguments):
        found["rates"] = "own-schedule", reason
    if isinstance(x, keras.utils.PyDataset):
        found["batch-size"] = "own-batches", "a PyDataset makes its own batches"
    if not ramps.augmentations(model):
        found["progressive-augmentation"] = "no-augmentation", "the model has no random image layers"
    return found


class _Watch(keras.callbacks.Callback):
    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.budget = budget
        self.epochs: list[dict[str, float]] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.budget.check()

    on_test_batch_begin = on_train_batch_begin

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.epochs.append({k: float(v) for k, v in logs.items() if k.startswith("val_") and np.ndim(v) == 0})


def train(given: ModelCall, plan: Plan, seed: int, budget: Budget) -> Run:
    """A seed changes the order of the examples and the model's draws, but not its first weights."""
    model, arguments = given.model, _reseeded(given.arguments, seed)
    for variable in model.variables:
        if keras_models.is_seed_state(variable):
            variable.assign(variable.numpy() + np.array([seed * _SEED_STRIDE, 0], variable.dtype))
    steering = callbacks.for_a_trial(arguments)
    # The script's callbacks still settle what the plan may do.
    planned = Planned(replace(given, arguments=arguments), plan)
    watch, start = _Watch(budget), budget.spent
    with planned.fitting() as call:
        ours = callbacks.listed(call.arguments)[len(callbacks.listed(arguments)) :]
        quiet = {"callbacks": [*steering, watch, *ours], "verbose": 0}
        keras.Model.fit(model, **{**call.arguments, **quiet})
    final = next(filter(None, reversed(watch.epochs)), {})
    for callback in steering:
        if getattr(callback, "restore_best_weights", False) and callback.best_weights is not None:
            final = watch.epochs[callback.best_epoch - arguments.get("initial_epoch", 0)] or final
    return Run(budget.spent - start, tuple(watch.epochs), final)


def _reseeded(arguments: Mapping[str, Any], seed: int) -> dict[str, Any]:
    if not keras_models.is_arrays(arguments.get("x")):
        return dict(arguments)  # its shuffles go on from one training to the next
    if not _validates(arguments):
        arguments = {**data.shuffled(arguments, 0), "validation_split": _SHARE_HELD_OUT}
    split = keras_models.split_off_validation(arguments)
    return data.shuffled(split, seed) if seed and arguments.get("shuffle", True) else split
