"""Check a step in half precision against float32 without taking it, and without a copy of the weights."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import step_effects
from tfspeed.adapters.state import optimizers_of
from tfspeed.internals.keras import step_traces
from tfspeed.internals.keras.keras_models import overridden
from tfspeed.plan.settings import StepSettings
from tfspeed.refusal import Refusal
from tfspeed.training.step import checks
from tfspeed.training.step.single_step import TrainStep, without_optionals
from tfspeed.training.step.variants import StepVariants


@dataclass(frozen=True)
class WithoutUpdates:
    """Transforms the step to give the size of its gradients beside its logs, and to apply none of them."""

    model: Any

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        graph, sizes = tf.compat.v1.get_default_graph(), [tf.constant(0.0)]

        def measuring(optimizer: keras.Optimizer) -> Any:
            def apply(gradients: Any, variables: Any = None) -> None:
                # A size cannot be handed out of a branch or an inner function. The losses are still compared.
                if tf.compat.v1.get_default_graph() is graph:
                    size = tf.linalg.global_norm([each for each in gradients if each is not None])
                    sizes.append(tf.cast(size, tf.float32) / optimizer.scale_loss(1.0))

            return apply

        with contextlib.ExitStack() as stack:
            for optimizer in optimizers_of(self.model):
                stack.enter_context(overridden(optimizer, apply=measuring(optimizer)))
            return step(batch), tf.norm(tf.stack(sizes))


def require_alike_in_precision(variants: StepVariants, settings: StepSettings, batch: Any) -> None:
    """Raise Refusal unless the losses and the gradients on this batch are near those of float32."""
    model, results = variants.model, []
    # Keras logs a loss as the mean so far.
    means = [metric for metric in model.metrics if type(metric) is keras.metrics.Mean]
    zeroed = {id(variable.value.handle) for metric in means for variable in metric.variables}
    for each in (settings, StepSettings()):
        trace = variants.retraced(each, inner=[WithoutUpdates(model)]).trace
        step_effects.require_repeatable(variants.contents(trace).nodes)
        logs, size = step_traces.call_on_stand_ins(trace, without_optionals(batch), zeroed)
        results.append((checks.losses_in(logs), float(size)))
    (losses, size), (expected_losses, expected_size) = results
    checks.require_alike_losses(
        losses, expected_losses, checks.tolerance_for(settings, variants.contents(trace))
    )
    # Loss scaling skips a step that overflows, and lowers its scale.
    if math.isfinite(size) or settings.precision != "float16":
        checks.require_alike_sizes("gradient", size, expected_size)


def require_same_variables(new: Any, old: Any, model: keras.Model) -> None:
    """Raise Refusal unless two traces write the same weights. A trace holds the `trainable` of its time."""
    weights = {id(weight.value.handle) for weight in model.weights}
    ours, theirs = ({id(handle) for handle, _ in step_traces.written_variables(t.graph)} for t in (new, old))
    if (ours ^ theirs) & weights:
        raise Refusal(
            "other-results", "the step would change other weights, as after a change of `trainable`"
        )
