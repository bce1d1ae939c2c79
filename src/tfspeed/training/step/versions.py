"""The versions of one model's train step: making them, checking them, and what their compiling costs."""

import collections
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import feeds, step_effects
from tfspeed.adapters.state import Snapshot
from tfspeed.experiment.engine import rejecting_failures
from tfspeed.internals.keras import keras_models, step_traces
from tfspeed.refusal import Refusal
from tfspeed.training import callbacks, data
from tfspeed.training.plan.settings import StepSettings
from tfspeed.training.search.moves import OF_PRECISION, Obstacle, failure
from tfspeed.training.step import checks, precision
from tfspeed.training.step.augment import Moved
from tfspeed.training.step.changes import Change, LoggedAsByKeras
from tfspeed.training.step.checks import StepResult, TraceContents
from tfspeed.training.step.loop import CompiledSteps
from tfspeed.training.step.pace import Grouped, StepRunner, iterator_of
from tfspeed.training.step.rows import ArrayFeed, against_rows
from tfspeed.training.step.stepper import AsWritten, Stepper, finished, plain
from tfspeed.training.step.switched import Switched

# Gives a context, for the move of this name, that reports a Refusal and goes on.
Declining = Callable[[str], contextlib.AbstractContextManager[None]]


def obstacles(model: keras.Model, arguments: Mapping[str, Any]) -> dict[str, Obstacle]:
    """By move: what can be told without a trace."""
    found = {name: precision.against(model, name.removeprefix("precision-")) for name in OF_PRECISION}
    found["steps-per-execution"] = callbacks.against_grouping(model, arguments)
    if keras_models.is_arrays(arguments.get("x")):
        found["arrays"] = against_rows(arguments)
    if model.steps_per_execution != 1:
        found["xla"] = found["augment-on-device"] = found["steps-per-execution"]
    elif not all(layer.supports_jit for layer in keras_models.all_layers(model)):
        found["xla"] = "not-compilable", "a layer of the model does not support XLA"
    elif not model.jit_compile and keras_models.is_deterministic():
        found["xla"] = "not-compilable", "the script asks for deterministic ops, and XLA lacks some of those"
    return {name: obstacle for name, obstacle in found.items() if obstacle is not None}


class Versions:
    """Settings that keep the results use Keras's own traces, so they run none of the script's Python."""

    def __init__(self, model: keras.Model, spec: Any, usual_rows: int | None = None) -> None:
        """`spec` is that of the script's batches. `usual_rows` is needed where it will see the logs."""
        self.model, self.spec = model, spec
        self._logging: list[Change] = [LoggedAsByKeras(model, usual_rows)] if usual_rows else []
        self.moved: Moved | None = None
        self.contents = functools.cache(TraceContents.of)
        self.compile_seconds: dict[Any, float] = {}  # by trace, where XLA was switched
        self._mixed = functools.cache(functools.partial(precision.Mixed.of, model, spec=spec))
        self._steppers: dict[object, Stepper] = {}
        self._loops: dict[object, CompiledSteps] = {}

    def uses_xla(self, step: StepSettings) -> bool:
        return bool(self.model.jit_compile) if step.xla is None else step.xla

    def _switches_xla(self, step: StepSettings) -> bool:
        return self.uses_xla(step) != bool(self.model.jit_compile)

    def retraced(
        self, step: StepSettings, outer: Sequence[Change] = (), inner: Sequence[Change] = ()
    ) -> Stepper:
        """The changes lie outside and inside that of the precision. Raises Refusal."""
        try:
            mixed: list[Change] = [] if step.precision == "float32" else [self._mixed(step.precision)]
            changes = (*self._logging, *outer, *mixed, *inner)
            if changes not in self._steppers:
                stepper = Stepper(self.model, self.spec, changes, bool(self.model.jit_compile))
                self.contents(stepper.traced)
                self._steppers[changes] = stepper
        except (TypeError, ValueError) as error:
            # Such as that of a model which needs to know its batch size.
            raise Refusal("cannot-trace", f"the step cannot be traced so: {failure(error)[1]}") from error
        return self._steppers[changes]

    def stepper(self, step: StepSettings, written: AsWritten) -> AsWritten | Stepper:
        """Raises Refusal."""
        return written if step.precision == "float32" else self.retraced(step)

    def pace(
        self,
        step: StepSettings,
        stepper: AsWritten | Stepper,
        rows: ArrayFeed | None,
        declining: Declining | None = None,
    ) -> Grouped:
        """Each trace is vetted as it comes. What it rules out raises Refusal inside `declining`."""
        group = max(step.steps_per_execution, self.model.steps_per_execution)
        attempts = [("xla", step)] * self._switches_xla(step)
        attempts += [("steps-per-execution", replace(step, xla=None))] * (group > 1)

        def loop_for(batch: Any) -> CompiledSteps | None:
            while attempts:
                name, wanted = attempts[0]
                with declining(name) if declining else contextlib.nullcontext(), rejecting_failures():
                    return self._loop(wanted, stepper, batch)
                attempts.pop(0)
            return None

        moved = self.moved if step.augment_on_device else None
        return Grouped(stepper, group, loop_for if attempts else None, rows if step.arrays else None, moved)

    def _loop(self, step: StepSettings, stepper: AsWritten | Stepper, batch: Any) -> CompiledSteps:
        trace, moved = stepper.trace_for(batch), self.moved if step.augment_on_device else None
        if (key := (trace, self.uses_xla(step), moved)) not in self._loops:
            checks.require_loopable(trace, self.contents(trace))
            switched = self._switched(trace, self.uses_xla(step), batch) if self._switches_xla(step) else None
            loop = CompiledSteps(trace, step_traces.narrower_specs(stepper.function, trace), switched, moved)
            loop.prepare(moved.dataset.element_spec if moved else self.spec)
            self._loops[key] = loop
        return self._loops[key]

    def _switched(self, trace: Any, on: bool, batch: Any) -> Switched:
        """One step shows what XLA cannot compile, or what has no kernel without it. It is taken back."""
        start = time.perf_counter()
        switched, snapshot = Switched(trace, on), Snapshot()
        snapshot.note_written(trace.graph)
        try:
            finished(switched.rest(switched.prelude(plain(batch))[1]))
        except tf.errors.OpError as error:
            reason = f"the step does not run {'with' if on else 'without'} XLA: {failure(error)[1]}"
            raise Refusal("not-compilable", reason) from error
        finally:
            snapshot.rewind()
        self.compile_seconds[trace] = time.perf_counter() - start
        return switched


@dataclass
class StepTrials:
    """Checks and paces whose steps `snapshot` can take back. Keras has taken the first of `batches`."""

    versions: Versions
    arguments: Mapping[str, Any]
    written: AsWritten
    snapshot: Snapshot
    batches: Sequence[Any]
    steps: float  # over which compiling has to be repaid
    step_seconds: float
    first_step_seconds: float
    live: bool = False  # whether the script's own training goes on afterwards. Keras has taken every batch.

    @functools.cached_property
    def rows(self) -> ArrayFeed:
        return ArrayFeed.of(self.written.dataset, self.arguments)

    @functools.cached_property
    def _batch(self) -> Any:
        """A batch for the trace that most of them need."""
        return self.batches[self._traces.index(statistics.mode(self._traces))]

    @functools.cached_property
    def _traces(self) -> list[Any]:
        return [self.written.trace_for(batch) for batch in self.batches[: None if self.live else 1]]

    def _admit(self, trace: Any) -> None:
        """Raises Refusal unless the trace's steps can be taken back. Others are `preserved`."""
        if self.live:
            step_effects.require_repeatable(self.versions.contents(trace).nodes)
            self.snapshot.note_written(trace.graph)

    def pace(self, step: StepSettings, declining: Declining | None = None) -> StepRunner:
        """Raises Refusal."""
        stepper = self.versions.stepper(step, self.written)
        if not step.changes_function:
            if not (self.live and any(self.versions.contents(trace).seeded for trace in self._traces)):
                return self.written
            stepper = self.versions.retraced(step)  # A step of Keras's own would use up its seeded draws.
        if isinstance(stepper, Stepper):
            self._admit(stepper.traced)
        pace = self.versions.pace(step, stepper, self.rows if step.arrays else None, declining)
        pace.loop_with(self._batch, len(self.batches))
        return pace

    def check(self, step: StepSettings) -> None:
        """Raises Refusal."""
        if not step.changes_function:
            return
        for trace in set(self._traces):
            self._admit(trace)
            if step.precision == "float32" and not step.augment_on_device:
                checks.require_loopable(trace, self.versions.contents(trace))
        pace, model, batch = self.pace(step), self.versions.model, self._batch
        if (compiling := self.compiling(step)) > self.step_seconds:
            reason = f"compiling for every shape would take about {compiling * self.steps:.0f} s"
            raise Refusal("compile-time", reason)
        assert isinstance(pace, Grouped)
        source = pace.moved.dataset if pace.moved else feeds.resident([batch], self.versions.spec)
        iterator, pace.rows = iterator_of(source), None
        new = StepResult.of(model, lambda: pace.advance(iterator, 0, 1)[1], self.snapshot)
        reference = self.pace(StepSettings())
        old = StepResult.of(model, lambda: reference.one(batch), self.snapshot)
        contents = self.versions.contents(pace.stepper.trace_for(batch))
        checks.require_alike(new, old, checks.tolerance(step, contents))

    def compiling(self, step: StepSettings) -> float:
        """XLA's seconds for all the shapes of the training, shared out over its steps."""
        if not self.versions.uses_xla(step):
            return 0.0
        trace = self.versions.stepper(step, self.written).trace_for(self._batch)
        is_as_written = self.versions.model.jit_compile or trace not in self.versions.compile_seconds
        seconds = self.first_step_seconds if is_as_written else self.versions.compile_seconds[trace]
        return seconds * _shapes_to_expect(self.batches, self.versions.spec, self.steps) / self.steps


def _shapes_to_expect(batches: Sequence[Any], spec: Any, steps: float) -> float:
    if data.has_steady_shapes(spec):
        return 2  # a full batch, and the last one
    seen = collections.Counter(
        tuple(str(part.shape) for part in tf.nest.flatten(batch) if tf.is_tensor(part)) for batch in batches
    )
    # The share of shapes that came only once estimates the chance that the next is new (Good and Turing).
    return len(seen) + 1 + steps * list(seen.values()).count(1) / len(batches)
