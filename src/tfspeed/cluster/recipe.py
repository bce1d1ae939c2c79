"""Changes to a `fit` that were asked for: a plan from `tfspeed tune`, and `--allow recipe`.

With the latter, each replica gets a batch of the script's size, and the learning rate grows to match.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tfspeed.cluster import batches
from tfspeed.cluster.team import Team
from tfspeed.experiment.engine import Rejected
from tfspeed.messages import say
from tfspeed.models.calls import ModelCall
from tfspeed.report.record import Decision
from tfspeed.training import callbacks, data, precision, rates
from tfspeed.training.changes import Change, TrainStep
from tfspeed.training.plan import Plan, Step

_ASSUMED_STEPS = 100
_FOR_ONE_DEVICE = {
    "step": ("steps_per_execution", "arrays", "xla", "augment_on_device"),
    "recipe": ("resize_from", "sample_from", "augment_from"),
}


@dataclass
class Changed:
    call: ModelCall
    changes: list[Change] = field(default_factory=list)  # of the train step
    callbacks: list[Any] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)


@dataclass(eq=False)
class _Mixed:
    """A Change. Which layers it switches is known only once there is a batch."""

    model: Any
    dtype: str
    _change: Change | None = None

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        if self._change is None:
            with tf.init_scope():
                self._change = precision.Mixed.of(self.model, self.dtype, batches.widened(None, batch))
        return self._change(step, batch)


class Schedule(keras.callbacks.Callback):
    def __init__(
        self, optimizer: Any, name: str, peak: float, first_epoch: int, expected: int = _ASSUMED_STEPS
    ) -> None:
        """`expected` is the number of steps in a first epoch of unknown length."""
        super().__init__()
        self._expected = expected
        self._optimizer, self._name, self._peak, self._first = optimizer, name, peak, first_epoch
        self._epoch, self._steps = first_epoch, 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._steps = max(self._steps, batch + 1)
        steps = self.params["steps"] or max(self._steps, self._expected * (self._epoch == self._first))
        progress = (self._epoch - self._first + batch / steps) / (self.params["epochs"] - self._first)
        self._optimizer.learning_rate = self._peak * float(rates.share_of_peak(self._name, progress))


@contextlib.contextmanager
def changed(call: ModelCall, plan: Plan, growth: int, team: Team) -> Iterator[Changed]:
    """`growth` multiplies the batch size. The script's own rate is put back afterwards."""
    result = Changed(call)
    for section, names in _FOR_ONE_DEVICE.items():
        for name in names:
            if getattr(getattr(plan, section), name) != getattr(getattr(Plan(), section), name):
                _decline(result, team, name.replace("_", "-"), "distributed", "it is for one device")
    _apply_step(result, plan.step, team)
    with contextlib.ExitStack() as afterwards:
        _apply_recipe(result, plan, growth, team, afterwards)
        yield result


def _decline(result: Changed, team: Team, name: str, code: str, reason: str) -> None:
    result.decisions.append(Decision(name, "declined", code, reason))
    if team.is_chief:
        say(f"{name} is left out: {reason}.")


def _apply_step(result: Changed, step: Step, team: Team) -> None:
    call = result.call
    if step.input_threads and isinstance(x := call.arguments.get("x"), tf.data.Dataset):
        result.call = call.with_arguments(x=data.with_threads(x, step.input_threads))
    if step.precision != "float32":
        name = f"precision-{step.precision}"
        objections = [each for each, _ in team.collect(name, precision.against(call.model, step.precision))]
        if objection := team.tell(name, next(filter(None, objections), None))[0]:
            _decline(result, team, name, *objection)
        else:
            result.changes.append(_Mixed(call.model, step.precision))
            result.decisions.append(Decision(name, "kept", "planned", "the plan asks for it"))


def _apply_recipe(
    result: Changed, plan: Plan, growth: int, team: Team, afterwards: contextlib.ExitStack
) -> None:
    call, recipe, first = result.call, plan.recipe, result.call.arguments.get("initial_epoch", 0)
    if recipe.changes_rates or growth > 1:
        planned, refusal = 1.0, None
        try:
            call, planned = _with_larger_batches(call, plan, growth) if team.is_chief else (call, 1)
        except Rejected as rejection:
            refusal = [rejection.code, str(rejection)]
        told = [refusal, planned, call.arguments.get("steps_per_epoch")]
        (refusal, planned, steps), _ = team.tell("the recipe", told)
        if refusal is not None:
            return _decline(result, team, "recipe", *refusal)
        call, optimizer = call.with_arguments(steps_per_epoch=steps), call.model.optimizer
        written = float(optimizer.learning_rate)
        peak = rates.scaled_rate(optimizer, growth * planned)
        if recipe.learning_rate:
            peak *= recipe.learning_rate / rates.scaled_rate(optimizer, planned)
        afterwards.callback(setattr, optimizer, "learning_rate", written)
        if recipe.optimizer != "script":
            result.changes.insert(0, layer_wise := rates.LayerWise.of(call.model, recipe.optimizer))
            optimizer = layer_wise.optimizer
        name = "warm-up" if recipe.schedule == "script" and growth > 1 else recipe.schedule
        expected = math.ceil(plan.tuned_for.batches / (growth * planned)) or _ASSUMED_STEPS
        result.callbacks.append(Schedule(optimizer, name, peak, first, expected))
        reason = f"batches {growth * planned:g} times as large; learning rate {written:.3g} to {peak:.3g}"
        result.decisions.append(
            Decision("recipe", "kept", "allowed", reason + f" ({name})" * (name != "script"))
        )
    result.call = data.shortened(call, recipe.epochs) if recipe.epochs else call


def _with_larger_batches(call: ModelCall, plan: Plan, growth: int) -> tuple[ModelCall, float]:
    """Also gives the plan's batch size as a multiple of the script's."""
    recipe, assumed = plan.recipe, plan.tuned_for.batch_size
    if (reason := callbacks.own_schedule(call.model, call.arguments)) is not None:
        raise Rejected("own-schedule", reason)
    if recipe.optimizer != "script":
        rates.require_replaceable(call.model.optimizer)
    planned = data.with_batch_size(call, recipe.batch_size, assumed)[1] if recipe.batch_size else 1.0
    return data.with_larger_batches(call, planned * growth), planned
