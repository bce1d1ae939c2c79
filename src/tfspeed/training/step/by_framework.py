"""Make the steps of the framework on which Keras runs. Those for JAX have the methods of TensorFlow's."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from tfspeed.training.step.single_step import KerasStep, RetracedStep, StepTransform, transformed
from tfspeed.training.step.variants import StepVariants


def is_jax() -> bool:
    return keras.backend.backend() == "jax"


def keras_step(model: keras.Model, function: Any, spec: Any, transforms: Sequence[StepTransform] = ()) -> Any:
    """Return a `KerasStep` of this train function, or its like."""
    if is_jax():
        from tfspeed.training.step.on_jax.steps import JitStep

        return JitStep(model, function, transforms)
    return KerasStep(function, spec, model.steps_per_execution, transforms)


def retraced_step(
    model: keras.Model, spec: Any, batch: Any, transforms: Sequence[StepTransform] = (), xla: bool = False
) -> Any:
    """Return a `RetracedStep` for batches of the spec, such as this one, or its like."""
    if is_jax():
        from tfspeed.training.step.on_jax.steps import RetracedJitStep

        return RetracedJitStep(model, transforms, batch)
    return RetracedStep(model, spec, transforms, xla)


def variants_of(model: keras.Model, step: Any, batch: Any, usual_rows: int | None = None) -> Any:
    """Return the `StepVariants` of Keras's step, or their like. `batch` is a usual one."""
    if is_jax():
        from tfspeed.training.step.on_jax.variants import JitVariants

        return JitVariants(step, batch)
    return StepVariants(model, step, usual_rows)


def cond(condition: Any, work: Callable[[], Any], otherwise: Any, layer: keras.Layer | None) -> Any:
    """Return `work()`, which may move this layer's seeds on, or `otherwise`."""
    if is_jax():
        from tfspeed.training.step.on_jax import steps

        return steps.cond(condition, work, otherwise, layer)
    return keras.ops.cond(condition, work, lambda: otherwise)


def train_step_with(model: keras.Model, transforms: Sequence[StepTransform]) -> Callable[..., Any]:
    """Return what takes the place of the model's `train_step`, with transforms that have no variables."""
    if is_jax():
        from tfspeed.training.step.on_jax.steps import stateless

        return stateless(model, transforms)
    return transformed(model.train_step, transforms)
