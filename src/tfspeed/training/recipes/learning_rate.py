"""Find a learning rate by raising it with every step (Smith, 2017)."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.experiment.budget import Budget
from tfspeed.internals.keras import jax_trainer, keras_models
from tfspeed.refusal import Refusal
from tfspeed.report.parts.training import RateSweep
from tfspeed.report.record import Report
from tfspeed.training import callbacks, public_arguments
from tfspeed.training.step import by_framework
from tfspeed.training.step.runner import iterator_of
from tfspeed.training.step.single_step import StepTransform, TrainStep

LOWEST, HIGHEST, STEPS = 1e-7, 10.0, 160
_LEAST_STEPS = 10
_DIVERGED = 4.0  # times the loss at the start
_SMOOTHING = 1 / 40  # of the steps: the deviation of a bell curve, which unlike a running mean has no lag


class RateReport(Report):
    """Prints its verdict, and shows its plots in a notebook or by `save("rates.html")`."""

    @property
    def _sweep(self) -> RateSweep:
        assert isinstance(self.parts[0], RateSweep)
        return self.parts[0]

    @property
    def suggestion(self) -> float | None:
        """The rate at which the loss falls fastest. None if it falls at none."""
        return self._sweep.suggestion

    @property
    def rates(self) -> tuple[float, ...]:
        return self._sweep.rates

    @property
    def losses(self) -> tuple[float, ...]:
        return self._sweep.losses


def find_learning_rate(
    model: keras.Model,
    dataset: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    lowest: float = LOWEST,
    highest: float = HIGHEST,
    steps: int = STEPS,
) -> RateReport:
    """Train with a rate that grows exponentially, then restore the weights and the optimizer exactly.

    Args:
        model: A compiled model. Its optimizer may have a schedule, which the sweep sets aside.
        dataset: A batched dataset or a PyDataset, which is repeated as needed; or arrays, as for `fit`.
        y: The targets, for arrays.
        batch_size: For arrays.
        lowest: The first rate.
        highest: The last rate, unless the loss diverges sooner.
        steps: From the first rate to the last.
    """
    given = {"x": dataset, "y": y, "batch_size": batch_size}
    arguments = public_arguments.checked("find_learning_rate", model, given)
    if not 0 < lowest < highest < math.inf:
        raise ValueError(f"the rates must be above 0, and lowest ({lowest}) below highest ({highest})")
    if not isinstance(steps, int) or steps < _LEAST_STEPS:
        raise ValueError(f"steps must be a whole number, at least {_LEAST_STEPS}, not {steps!r}")
    with public_arguments.borrowed_batches("find_learning_rate", model, arguments) as batches:
        return RateReport(parts=(sweep(model, batches, np.geomspace(lowest, highest, steps)),))


class _AtRate:
    """Transforms the step to take its learning rate from `rate`."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.rate = keras.Variable(0.0, dtype="float32", trainable=False, autocast=False, name="rate")
        self.variables = [self.rate]

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        with keras_models.with_rate(self._model.optimizer, self.rate.value * 1):
            return step(batch)


def sweep(
    model: keras.Model,
    dataset: tf.data.Dataset,
    rates: Any,
    outer: Sequence[StepTransform] = (),
    budget: Budget | None = None,
) -> RateSweep:
    """Train a `preserved` model for one step at each rate, and analyze its losses. It may raise Refusal."""
    if refusal := callbacks.no_single_rate(model):
        raise refusal
    at_rate, retraced = _AtRate(model), None
    losses: list[float] = []
    for value, batch in zip(rates, iterator_of(dataset.repeat()), strict=False):
        if budget is not None:
            budget.check()
        retraced = retraced or by_framework.retraced_step(
            model, dataset.element_spec, batch, [*outer, at_rate]
        )
        at_rate.rate.assign(float(value))
        jax_trainer.sync(model)
        # Keras logs the mean since the last reset.
        model.reset_metrics()
        if not math.isfinite(loss := _loss_in(retraced.run(batch))):
            break
        losses.append(loss)
        if _has_diverged(losses):
            break
    if len(losses) < 2:
        raise Refusal(
            "no-data", "the input gave no batch, or the loss was not finite even at the lowest rate"
        )
    return analyze(rates[: len(losses)], losses, _SMOOTHING * len(rates))


def _loss_in(logs: Any) -> float:
    names = sorted((name for name in logs if "loss" in name), key=len) if isinstance(logs, dict) else []
    if not names:
        raise Refusal("no-loss", "the model's train_step logs no loss")
    return float(np.mean(np.asarray(logs[names[0]])))


def _has_diverged(losses: Sequence[float]) -> bool:
    start, now = np.mean(losses[:_LEAST_STEPS]), np.median(losses[-3:])
    return len(losses) > _LEAST_STEPS and now > start + (_DIVERGED - 1) * abs(start)


def analyze(rates: Iterable[float], losses: Sequence[float], width: float) -> RateSweep:
    """Smooth the losses over `width` steps, and find where they fall fastest and where they are lowest."""
    exponents, values = np.log10(list(rates)), np.array(losses)
    # The last losses may be vast, and would reach far back through the smoothing.
    values = np.minimum(values, values[:_LEAST_STEPS].max() + np.ptp(values[: values.argmin() + 1]))
    offsets = np.arange(-math.ceil(3 * width), math.ceil(3 * width) + 1)
    bell = np.exp(-0.5 * (offsets / width) ** 2)
    smoothed = np.convolve(np.pad(values, len(bell) // 2, "reflect"), bell / bell.sum(), "valid")
    slopes, lowest = np.gradient(smoothed, exponents), int(smoothed.argmin())
    # Batches differ, so a small fall is only noise.
    noise = np.median(np.abs(np.diff(values)))
    fell = np.median(smoothed[: lowest // 2 + 1]) - smoothed[lowest] > 2 * noise
    listed = [float(10**exponent) for exponent in exponents]
    steepest, at_lowest = (
        (listed[int(slopes[: lowest + 1].argmin())], listed[lowest]) if fell else (None, None)
    )
    curves = tuple(listed), tuple(losses), tuple(smoothed.tolist()), tuple(slopes.tolist())
    return RateSweep(*curves, steepest, at_lowest)
