"""Build and cache the variants of one model's train step, and the runners that take steps with them."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters.inputs import FitInput, shapes_of
from tfspeed.experiment.engine import rejecting_failures
from tfspeed.experiment.timing import Stopwatch
from tfspeed.failures import described
from tfspeed.internals.keras import keras_models, step_traces
from tfspeed.plan.settings import StepSettings
from tfspeed.refusal import Refusal
from tfspeed.runtime import device_memory
from tfspeed.training import callbacks
from tfspeed.training.step import checks, precision
from tfspeed.training.step.compiled_loop import CompiledLoop
from tfspeed.training.step.feed import pipelines
from tfspeed.training.step.feed.groups import Feed
from tfspeed.training.step.runner import StepLoop, StepRunner
from tfspeed.training.step.single_step import (
    KerasLossWeighting,
    KerasStep,
    RetracedStep,
    StepTransform,
    synchronized,
    without_optionals,
)
from tfspeed.training.step.xla import XlaSwitchedStep

# Makes a context that reports a Refusal as that of the named setting, and goes on.
Declining = Callable[[str], contextlib.AbstractContextManager[object]]
_NOT_ON_JAX = {
    "arrays": "on JAX, Keras cuts the batches of arrays without tf.data",
    "xla": "on JAX, every step is compiled by XLA",
    "augment-on-device": "TensorFlow's maps cannot run inside a step of JAX",
    **dict.fromkeys(
        ("onednn", "intra-op-threads", "inter-op-threads"), "it is TensorFlow's, and the step runs on JAX"
    ),
}


def refusals(model: keras.Model, arguments: Mapping[str, Any]) -> dict[str, Refusal]:
    """Return, by the name of each setting, what rules it out without any tracing."""
    found = {f"precision-{dtype}": precision.why_not(model, dtype) for dtype in ("bfloat16", "float16")}
    found["steps-per-execution"] = callbacks.why_not_grouped(model, arguments)
    found["augment-on-device"] = found["steps-per-execution"] or pipelines.why_not_split(arguments)
    data = FitInput(arguments)
    if data.kind == "arrays" and (data.step_limit or arguments.get("shuffle") == "batch"):
        reason = "with steps_per_epoch, a limit on it or shuffle='batch', only Keras knows the order"
        found["arrays"] = Refusal("own-order", reason)
    if keras.backend.backend() == "jax":
        found |= {name: Refusal("other-backend", reason) for name, reason in _NOT_ON_JAX.items()}
    elif model.steps_per_execution != 1:
        found["xla"] = found["steps-per-execution"]
    elif not all(layer.supports_jit for layer in keras_models.all_layers(model)):
        found["xla"] = Refusal("not-compilable", "a layer of the model does not support XLA")
    elif not model.jit_compile and keras_models.is_deterministic():
        reason = "the script asks for deterministic ops, and XLA lacks some of those"
        found["xla"] = Refusal("not-compilable", reason)
    return {name: refusal for name, refusal in found.items() if refusal is not None}


class StepVariants:
    """Builds the train step for given settings, and keeps what was traced or compiled for that.

    Settings that keep the results reuse Keras's own traces, so they run none of the script's Python.
    """

    def __init__(self, model: keras.Model, keras_step: KerasStep, usual_rows: int | None = None) -> None:
        """`usual_rows` is the size of the first batch. It is needed where the script will see the logs."""
        self.model, self.keras_step, self.spec = model, keras_step, keras_step.spec
        self.contents = functools.cache(checks.TraceContents.of)
        self.compile_seconds: dict[Any, float] = {}  # by trace, where XLA was switched
        self._logging = [KerasLossWeighting(model, usual_rows)] if usual_rows else []
        self._mixed = functools.cache(functools.partial(precision.MixedPrecision.of, model, spec=self.spec))
        self._retraced: dict[object, RetracedStep] = {}
        self._loops: dict[object, StepLoop | CompiledLoop] = {}

    def uses_xla(self, settings: StepSettings) -> bool:
        return bool(self.model.jit_compile) if settings.xla is None else settings.xla

    def _switches_xla(self, settings: StepSettings) -> bool:
        return self.uses_xla(settings) != bool(self.model.jit_compile)

    def single_step(self, settings: StepSettings) -> KerasStep | RetracedStep:
        """Return the step for one batch: Keras's own, unless the precision is another."""
        return self.keras_step if settings.precision == "float32" else self.retraced(settings)

    def retraced(
        self, settings: StepSettings, outer: Sequence[StepTransform] = (), inner: Sequence[StepTransform] = ()
    ) -> RetracedStep:
        """Trace the step anew, with transforms outside and inside that of the precision, or raise Refusal."""
        try:
            mixed = [] if settings.precision == "float32" else [self._mixed(settings.precision)]
            progressive = self.keras_step.transforms
            transforms: tuple[Any, ...] = (*self._logging, *outer, *mixed, *inner, *progressive)
            if transforms not in self._retraced:
                step = RetracedStep(self.model, self.spec, transforms, bool(self.model.jit_compile))
                self.contents(step.trace)
                self._retraced[transforms] = step
        except (TypeError, ValueError) as error:
            # Such as that of a model which needs to know its batch size.
            raise Refusal(
                "cannot-trace", f"the step cannot be traced with this change: {described(error)}"
            ) from error
        return self._retraced[transforms]

    def runner(
        self,
        settings: StepSettings,
        step: KerasStep | RetracedStep,
        feed: Feed | None = None,
        declining: Declining = contextlib.nullcontext,
    ) -> StepRunner:
        """Return a runner of `step`. A setting that a later trace rules out is refused inside `declining`."""
        group = max(settings.steps_per_execution, self.model.steps_per_execution)
        attempts = [("xla", settings)] * self._switches_xla(settings)
        attempts += [("steps-per-execution", replace(settings, xla=None))] * (group > 1)

        def loop_for(batch: Any) -> StepLoop | CompiledLoop | None:
            while attempts:
                name, wanted = attempts[0]
                with declining(name), rejecting_failures():
                    return self._loop(wanted, step, batch, feed)
                attempts.pop(0)
            return None

        runner = StepRunner(step, group, loop_for if attempts else None, feed)
        if feed is not None and self.model.jit_compile:  # XLA writes only at a step's end.
            runner.make_room = feed.release
        return runner

    def compiles_loops(self, feed: Feed | None) -> bool:
        """Return whether XLA compiles whole groups of this feed's steps, in which it may round otherwise."""
        is_on_device = feed is not None and device_memory.is_accelerator(feed.device)
        return is_on_device and bool(self.model.jit_compile) and not keras_models.is_deterministic()

    def _loop(
        self, settings: StepSettings, step: KerasStep | RetracedStep, batch: Any, feed: Feed | None
    ) -> StepLoop | CompiledLoop:
        trace, xla = step.trace_for(batch), self.uses_xla(settings)
        device = feed.device if feed is not None and xla and self.compiles_loops(feed) else None
        if (key := (trace, xla, device and shapes_of(batch))) not in self._loops:
            checks.require_loopable(trace, self.contents(trace))
            if device is not None:
                return self._loops.setdefault(key, CompiledLoop(trace, batch, device))
            switched = self._switch_xla(trace, xla, batch) if self._switches_xla(settings) else None
            loop = StepLoop(trace, step_traces.narrower_specs(step.function, trace), switched)
            loop.prepare(self.spec, feed, batch)
            self._loops[key] = loop
        return self._loops[key]

    def _switch_xla(self, trace: Any, on: bool, batch: Any) -> XlaSwitchedStep:
        stopwatch = Stopwatch()
        switched = XlaSwitchedStep(trace, on)
        try:
            synchronized(switched.rehearse(without_optionals(batch)))
        except tf.errors.OpError as error:
            reason = f"the step does not run {'with' if on else 'without'} XLA: {described(error)}"
            raise Refusal("not-compilable", reason) from error
        stopwatch.lap()
        self.compile_seconds[trace] = stopwatch.seconds
        return switched
