"""Build, check and cache the variants of one model's train step on JAX.

A step is a pure function, so a check takes it on a copy of the state, and the model stays as it is.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np

from tfspeed.experiment.engine import rejecting_failures
from tfspeed.failures import described
from tfspeed.internals.keras import jax_trainer, keras_models
from tfspeed.internals.keras.attributes import overridden
from tfspeed.plan.settings import StepSettings
from tfspeed.refusal import Refusal
from tfspeed.training.step import checks, precision
from tfspeed.training.step.on_jax import steps
from tfspeed.training.step.on_jax.groups import JitLoop, JitRunner
from tfspeed.training.step.on_jax.steps import JitStep, RetracedJitStep
from tfspeed.training.step.single_step import StepTransform
from tfspeed.training.step.variants import Declining

_STEPS_TO_COMPARE = 8
_SCOPE = re.compile(r"tfspeed_layer_(\d+)")


class JitVariants:
    """Builds the train step for given settings, as `StepVariants` does on TensorFlow."""

    split = None

    def __init__(self, keras_step: JitStep, batch: Any) -> None:
        """`batch` has the usual form."""
        self.model, self.keras_step, self.batch = keras_step.model, keras_step, steps.for_jax(batch)
        self._mixed = functools.cache(self._mixed_precision)
        self._retraced: dict[object, RetracedJitStep] = {}
        self._loops: dict[object, JitLoop] = {}

    @property
    def steps(self) -> list[JitStep]:
        return [self.keras_step, *self._retraced.values()]

    def single_step(self, settings: StepSettings) -> JitStep:
        """Return the step for one batch: Keras's own, unless the precision is another."""
        return self.keras_step if settings.precision == "float32" else self.retraced(settings)

    def retraced(
        self, settings: StepSettings, outer: Sequence[StepTransform] = (), inner: Sequence[StepTransform] = ()
    ) -> JitStep:
        """Trace the step anew, with transforms outside and inside that of the precision, or raise Refusal."""
        try:
            mixed = [] if settings.precision == "float32" else [self._mixed(settings.precision)]
            transforms: tuple[Any, ...] = (*outer, *mixed, *inner, *self.keras_step.transforms)
            if transforms not in self._retraced:
                self._retraced[transforms] = self._traced(transforms)
        except (TypeError, ValueError) as error:
            raise Refusal(
                "cannot-trace", f"the step cannot be traced with this change: {described(error)}"
            ) from error
        return self._retraced[transforms]

    def _traced(self, transforms: Sequence[StepTransform]) -> RetracedJitStep:
        step = RetracedJitStep(self.model, transforms, self.batch)
        step.jaxpr(self.batch)
        return step

    def runner(
        self,
        settings: StepSettings,
        step: JitStep,
        feed: None = None,
        declining: Declining = contextlib.nullcontext,
    ) -> JitRunner:
        """Return a runner of `step`. Groups that its first batch rules out are refused inside `declining`."""

        def loop_for(batch: Any) -> JitLoop | None:
            with declining("steps-per-execution"), rejecting_failures():
                return self._loop(step, batch, settings.steps_per_execution)
            return None

        return JitRunner(step, loop_for if settings.steps_per_execution > 1 else None)

    def _loop(self, step: JitStep, batch: Any, size: int) -> JitLoop:
        parts, form = steps.flattened(batch)
        if (key := (step, form, size)) not in self._loops:
            steps.require_repeatable(step, batch)
            loop = JitLoop(step, batch, size)
            count, single = min(_STEPS_TO_COMPARE, loop.size), (None, _copied(step.state()))
            for _ in range(count):
                single = step.pure(single[1], form[0].unflatten(parts))
            try:
                grouped = loop.pure(_copied(step.state()), [parts] * count)
            except TypeError as error:  # The step gives a state of other types than it takes.
                raise Refusal("cannot-trace", f"the step cannot be looped: {described(error)}") from error
            # Another precision has given up the last bits already.
            if not _is_in_half_precision(step, self._retraced) and _bits(grouped) != _bits(single):
                raise Refusal("other-results", "in a loop, XLA computes this step with other rounding")
            self._loops[key] = loop
        return self._loops[key]

    def require_alike_in_precision(self, settings: StepSettings) -> None:
        """Raise Refusal unless the losses and the update on the usual batch are near those of float32."""
        steps.require_repeatable(self.keras_step, self.batch)
        new, old = (self._result(step) for step in (self.retraced(settings), self.keras_step))
        draws = any(map(keras_models.is_seed_state, self.model.non_trainable_variables))
        checks.require_alike(new, old, checks.OTHER_DRAWS if draws else checks.HALF_PRECISION)

    def _result(self, step: JitStep) -> checks.StepResult:
        trainable, others, optimizer, metrics, *own = _copied(step.state())
        before = _sampled(trainable)
        # Keras logs a loss as the mean so far.
        state = (trainable, others, optimizer, jax.tree.map(np.zeros_like, metrics), *own)
        losses = None
        for _ in range(checks.MOST_SKIPPED_STEPS):
            logs, state = step.pure(jax.device_put(state), self.batch)
            losses = losses or checks.losses_in(logs)
            if (update := _sampled(state[0]) - before).any():
                break
        return checks.StepResult(losses or [], update)

    def _mixed_precision(self, dtype: str) -> precision.MixedPrecision:
        return precision.MixedPrecision.picked(self.model, dtype, self._sources(), self._traced)

    def _sources(self) -> dict[keras.Layer, set[keras.Layer]]:
        """Return, for each layer in the order of its call, the layers whose results it takes."""
        layers = list(dict.fromkeys(precision.units(self.model)))
        with contextlib.ExitStack() as stack:
            for number, layer in enumerate(layers):
                stack.enter_context(overridden(layer, call=_named(f"tfspeed_layer_{number}", layer.call)))
            train_step = steps.stateless(self.model, ())
            jaxpr = jax.make_jaxpr(train_step)(jax_trainer.state_of(self.model), self.batch).jaxpr
        sources: dict[keras.Layer, set[keras.Layer]] = {}
        made_by: dict[int, set[keras.Layer]] = {}
        for equation in jaxpr.eqns:
            makers = {maker for value in equation.invars for maker in made_by.get(id(value), ())}
            name = str(equation.source_info.name_stack)
            if (scope := _SCOPE.search(name)) and "transpose(" not in name:
                sources.setdefault(layer := layers[int(scope[1])], set()).update(makers - {layer})
                makers = {layer}
            made_by.update(dict.fromkeys(map(id, equation.outvars), makers))
        return sources


def _is_in_half_precision(step: JitStep, retraced: dict[Any, RetracedJitStep]) -> bool:
    transforms = next((key for key, other in retraced.items() if other is step), ())
    return any(isinstance(transform, precision.MixedPrecision) for transform in transforms)


def _named(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
    def named(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(name):
            return call(*args, **kwargs)

    return named


def _copied(state: Any) -> Any:
    # A copy on the device would be compiled for each shape.
    return jax.tree.map(lambda value: jax.device_put(np.array(value)), state)


def _bits(values: Any) -> list[bytes]:
    return [np.asarray(value).tobytes() for value in jax.tree.leaves(values)]


def _sampled(values: Sequence[Any]) -> np.ndarray:
    parts = (np.asarray(value, np.float32).reshape(-1) for value in values)
    return np.concatenate([[], *(part[:: 1 + len(part) // 100_000] for part in parts)])
