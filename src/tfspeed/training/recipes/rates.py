"""Set learning rates for a larger batch: scaling, warm-up, one cycle, and layer-wise optimizers."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.internals.keras import keras_models
from tfspeed.internals.keras.keras_models import overridden
from tfspeed.refusal import Refusal
from tfspeed.training.step.single_step import TrainStep

_SHARE_TO_RISE = {"warm-up": 0.1, "one-cycle": 0.25}
_FIRST_SHARE_OF_PEAK = 0.04
_KEPT_SETTINGS = ("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor")


def _inner(optimizer: keras.Optimizer) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def is_adaptive(optimizer: keras.Optimizer) -> bool:
    return not isinstance(_inner(optimizer), keras.optimizers.SGD)


def rate_scaling(optimizer: keras.Optimizer, growth: float) -> float:
    """Return the rate's factor for a batch `growth` times as large: linear for SGD, or else the root."""
    return math.sqrt(growth) if is_adaptive(optimizer) else growth


def share_of_peak(schedule: str, progress: Any) -> Any:
    """Return the rate as a share of its peak. `progress` runs from 0 to 1 over the whole training."""
    if schedule not in _SHARE_TO_RISE:
        return 1.0
    rise = _SHARE_TO_RISE[schedule]
    rising = _FIRST_SHARE_OF_PEAK + (1 - _FIRST_SHARE_OF_PEAK) * progress / rise
    falling = (1 - progress) / (1 - rise) if schedule == "one-cycle" else 1.0
    return keras.ops.maximum(keras.ops.minimum(rising, falling), 0.0)


class ScheduledRate:
    """Transforms the step to follow a schedule. The optimizer's own learning rate is never written."""

    def __init__(self, model: keras.Model, schedule: str, peak: float) -> None:
        self._model, self._schedule, self._peak = model, schedule, peak
        # JAX has no float64, and TensorFlow keeps an int32 off the accelerator.
        dtype = "int32" if keras.backend.backend() == "jax" else "float64"
        self._position = keras.Variable(np.array([0, 1], dtype), None, dtype, False, False, name="position")
        self.variables = [self._position]

    def set_position(self, step: int, steps: int) -> None:
        self._position.assign(np.array([step, steps], self._position.dtype))

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        taken, steps = keras.ops.unstack(self._position.value)
        share = share_of_peak(self._schedule, keras.ops.cast(taken / steps, "float32"))
        self._position.assign_add(np.array([1, 0], self._position.dtype))
        rate = keras.ops.convert_to_tensor(self._peak * share, "float32")
        with keras_models.with_rate(self._model.optimizer, rate):
            return step(batch)


class Lars(keras.optimizers.SGD):
    """This is SGD with each layer's step in proportion to its weights (You, Gitman and Ginsburg, 2017)."""

    _TRUST = 0.001

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if isinstance(gradient, tf.IndexedSlices):
            gradient = tf.convert_to_tensor(gradient)
        ratio = 1.0
        # Biases and normalizations start at zero or one, so their size says nothing of their scale.
        if len(variable.shape) > 1:
            sizes = (keras.ops.sqrt(keras.ops.sum(keras.ops.square(each))) for each in (variable, gradient))
            ratio = keras.ops.divide_no_nan(*sizes)
            ratio = keras.ops.where(ratio > 0, ratio, keras.ops.ones_like(ratio))
        super().update_step(gradient * self._TRUST * ratio, variable, learning_rate)


def require_replaceable(optimizer: keras.Optimizer) -> None:
    """Raise Refusal if the optimizer does something that a layer-wise one would not."""
    core = _inner(optimizer)
    for has, what in (
        (core.use_ema, "keeps a moving average of the weights"),
        (core.gradient_accumulation_steps, "accumulates gradients"),
        (keras_models.excludes_some_from_decay(core), "spares some weights from decay"),
    ):
        if has:
            raise Refusal("own-optimizer", f"the script's optimizer {what}, which LAMB or LARS would not")


@dataclass(eq=False)
class LayerWiseOptimizer:
    """Transforms the step to use LAMB or LARS. The script's own optimizer is left as it was."""

    model: keras.Model
    optimizer: keras.Optimizer

    @classmethod
    def of(cls, model: keras.Model, name: str) -> "LayerWiseOptimizer":
        require_replaceable(model.optimizer)
        written = _inner(model.optimizer)
        settings = {key: getattr(written, key) for key in _KEPT_SETTINGS}
        if name == "lamb":
            optimizer = keras.optimizers.Lamb(**settings)
        else:
            optimizer = Lars(momentum=getattr(written, "momentum", 0) or 0.9, **settings)
        wrapped = written is not model.optimizer
        return cls(model, keras.optimizers.LossScaleOptimizer(optimizer) if wrapped else optimizer)

    def optimizer_for(self, optimizer: keras.Optimizer) -> keras.Optimizer:
        """Return the optimizer that the step has in place of this one."""
        return self.optimizer

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        with overridden(self.model, optimizer=self.optimizer):
            return step(batch)
