"""Apply a plan from `tfspeed tune`, and `--allow recipe`, to a `fit` on several replicas.

With the latter, each replica gets a batch of the script's size, and the learning rate grows to match.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import inputs
from tfspeed.adapters.calls import ModelCall
from tfspeed.cluster.transport import batches
from tfspeed.cluster.transport.team import Team
from tfspeed.experiment.decisions import declined
from tfspeed.messages import say
from tfspeed.plan.settings import Plan, Recipe, StepSettings
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision
from tfspeed.training.callbacks import listed, why_not_grouped
from tfspeed.training.recipes import applying, rates
from tfspeed.training.step import precision
from tfspeed.training.step.single_step import StepTransform, TrainStep

_ASSUMED_STEPS = 100
_FOR_ONE_DEVICE = {
    "step": ("arrays", "augment_on_device"),
    "recipe": ("resize_from", "sample_from", "augment_from"),
}


@dataclass
class PlannedCall:
    call: ModelCall
    transforms: list[StepTransform] = field(default_factory=list)  # of the train step
    callbacks: list[Any] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    xla: bool | None = None
    joined: int = 1  # how many of a pipeline's batches make one


@dataclass(eq=False)
class _LazyMixedPrecision:
    """Transforms the step to mixed precision, and picks the layers once there is a batch."""

    model: Any
    dtype: str
    _transform: StepTransform | None = None

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        if self._transform is None:
            with tf.init_scope():
                spec = batches.widened(None, batch)
                self._transform = precision.MixedPrecision.of(self.model, self.dtype, spec)
        return self._transform(step, batch)


class RateScheduleCallback(keras.callbacks.Callback):
    """Sets the rate of each step. `rates.ScheduledRate` counts in a variable, which devices cannot share."""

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
def apply_plan(call: ModelCall, plan: Plan, replicas: int, team: Team) -> Iterator[PlannedCall]:
    """Yield the call as planned, with batches `replicas` times as large. Then restore the rate."""
    result = PlannedCall(call)
    for section, names in _FOR_ONE_DEVICE.items():
        for name in names:
            if getattr(getattr(plan, section), name) != getattr(getattr(Plan(), section), name):
                _decline(
                    result,
                    team,
                    name.replace("_", "-"),
                    Refusal("distributed", "it works on one device only"),
                )
    _apply_step(result, plan.step, team)
    recipe = replace(plan.recipe, **{name: getattr(Recipe(), name) for name in _FOR_ONE_DEVICE["recipe"]})
    with contextlib.ExitStack() as afterwards:
        if recipe != Recipe() or replicas > 1:
            _apply_recipe(result, replace(plan, recipe=recipe), replicas, team, afterwards)
        if plan.step.steps_per_execution > 1:
            _group_steps(result, plan.step.steps_per_execution, team, afterwards)
        yield result


def _decline(result: PlannedCall, team: Team, name: str, refusal: Refusal) -> None:
    result.decisions.append(declined(name, refusal))
    if team.is_chief:
        say(f"{name} is left out: {refusal}.")


def _objection(own: Refusal | None, name: str, team: Team) -> Refusal | None:
    """Return the first of the workers' refusals of a setting, on all of them."""
    objections = [each for each, _ in team.gather(name, own and [own.code, own.reason])]
    objection = team.broadcast(name, next(filter(None, objections), None))[0]
    return Refusal(*objection) if objection else None


def _group_steps(result: PlannedCall, most: int, team: Team, afterwards: contextlib.ExitStack) -> None:
    """Return to Keras's loop less often, where no callback can tell."""
    model, name = result.call.model, "steps-per-execution"
    arguments = {**result.call.arguments, "callbacks": [*result.callbacks, *listed(result.call.arguments)]}
    if objection := _objection(why_not_grouped(model, arguments), name, team):
        return _decline(result, team, name, objection)
    # Keras would finish a group that reaches past the last step.
    counts = [int(arguments.get(key) or 0) for key in ("steps_per_epoch", "validation_steps")]
    size = max(size for size in range(1, most + 1) if not math.gcd(*counts) % size)
    afterwards.callback(setattr, model, "steps_per_execution", 1)
    model.steps_per_execution = size
    result.decisions.append(Decision(name, "kept", "planned", f"the plan asks for it ({size} at a time)"))


def _apply_step(result: PlannedCall, step: StepSettings, team: Team) -> None:
    call, result.xla = result.call, step.xla
    if step.xla is not None:
        result.decisions.append(Decision("xla", "kept", "planned", "the plan asks for it"))
    if step.input_threads and inputs.kind_of(x := call.arguments.get("x")) == "dataset":
        result.call = call.with_arguments(x=inputs.with_threads(x, step.input_threads))
    if step.precision != "float32":
        name = f"precision-{step.precision}"
        if objection := _objection(precision.why_not(call.model, step.precision), name, team):
            _decline(result, team, name, objection)
        else:
            result.transforms.append(_LazyMixedPrecision(call.model, step.precision))
            result.decisions.append(Decision(name, "kept", "planned", "the plan asks for it"))


def _apply_recipe(
    result: PlannedCall, plan: Plan, replicas: int, team: Team, afterwards: contextlib.ExitStack
) -> None:
    call, recipe, growth, refusal = result.call, plan.recipe, 1.0, None
    try:
        # Only the chief has the data.
        call, growth = applying.with_batch_size(call, plan, replicas) if team.is_chief else (call, growth)
    except Refusal as rejection:
        refusal = [rejection.code, rejection.reason]
    steps = call.arguments.get("steps_per_epoch")
    (refusal, growth, steps), _ = team.broadcast("the recipe", [refusal, growth, steps and int(steps)])
    if refusal is not None:
        return _decline(result, team, "recipe", Refusal(*refusal))
    call, optimizer = call.with_arguments(steps_per_epoch=steps), call.model.optimizer
    result.call, result.joined = applying.shortened(call, recipe.epochs), int(growth * replicas)
    if (schedule := applying.schedule(call, recipe, growth, replicas)) is None:
        return None
    (name, peak), written = schedule, float(optimizer.learning_rate)
    afterwards.callback(setattr, optimizer, "learning_rate", written)
    if recipe.optimizer != "script":
        result.transforms.insert(0, layer_wise := rates.LayerWiseOptimizer.of(call.model, recipe.optimizer))
        optimizer = layer_wise.optimizer
    expected = math.ceil(plan.tuned_for.batches / (growth * replicas)) or _ASSUMED_STEPS
    first_epoch = call.arguments.get("initial_epoch", 0)
    result.callbacks.append(RateScheduleCallback(optimizer, name, peak, first_epoch, expected))
    reason = f"batches {growth * replicas:g} times as large; learning rate {written:.3g} to {peak:.3g}"
    result.decisions.append(Decision("recipe", "kept", "allowed", reason + f" ({name})" * (name != "script")))
