"""Check and time settings of the train step with real steps, which are taken back afterwards."""

import collections
import contextlib
import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfspeed.adapters import inputs, step_effects
from tfspeed.adapters.state import Snapshot
from tfspeed.experiment import policy
from tfspeed.refusal import Refusal
from tfspeed.training.plan.settings import StepSettings
from tfspeed.training.step import checks
from tfspeed.training.step.array_batches import ArrayBatches
from tfspeed.training.step.checks import StepResult
from tfspeed.training.step.runner import StepRunner, iterator_of
from tfspeed.training.step.single_step import RetracedStep
from tfspeed.training.step.variants import Declining, StepVariants


@dataclass
class StepTrials:
    """Checks settings against the step as written, and makes runners whose steps `snapshot` can undo."""

    variants: StepVariants
    arguments: Mapping[str, Any]  # of the `fit`
    dataset: tf.data.Dataset  # that Keras has made of those
    snapshot: Snapshot
    batches: Sequence[Any]  # Keras's step has run on the first, and with `in_fit` on all of them
    steps: float  # over which compiling has to be repaid
    step_seconds: float
    first_step_seconds: float
    in_fit: bool = False  # whether the script's own training goes on afterwards

    @functools.cached_property
    def arrays(self) -> ArrayBatches:
        return ArrayBatches.of(self.dataset, self.arguments)

    @functools.cached_property
    def _traces(self) -> list[Any]:
        return list(map(self.variants.keras_step.trace_for, self.batches[: None if self.in_fit else 1]))

    @functools.cached_property
    def _usual_batch(self) -> Any:
        """A batch for the trace that most batches need."""
        return self.batches[self._traces.index(statistics.mode(self._traces))]

    def _require_undoable(self, trace: Any) -> None:
        # Outside the script's `fit`, `state.preserved` sees to this.
        if self.in_fit:
            step_effects.require_repeatable(self.variants.contents(trace).nodes)
            self.snapshot.note_written(trace.graph)

    def runner(self, settings: StepSettings, declining: Declining = contextlib.nullcontext) -> StepRunner:
        """Return a runner with these settings whose loop is already traced, or raise Refusal."""
        step = self.variants.single_step(settings)
        if not settings.changes_function:
            if not (self.in_fit and any(self.variants.contents(trace).seeded for trace in self._traces)):
                return StepRunner(step)
            step = self.variants.retraced(settings)  # A step of Keras's own would use up its seeded draws.
        if isinstance(step, RetracedStep):
            self._require_undoable(step.trace)
        runner = self.variants.runner(settings, step, self.arrays if settings.arrays else None, declining)
        runner.loop_on(self._usual_batch, len(self.batches))
        return runner

    def check(self, settings: StepSettings) -> None:
        """Raise Refusal unless one step with these settings does what one step as written does."""
        if not settings.changes_function:
            return
        for trace in set(self._traces):
            self._require_undoable(trace)
            if settings.precision == "float32" and not settings.augment_on_device:
                checks.require_loopable(trace, self.variants.contents(trace))
        runner, model, batch = self.runner(settings), self.variants.model, self._usual_batch
        if (compiling := self.compile_seconds_per_step(settings)) > self.step_seconds:
            reason = f"compiling for every shape would take about {compiling * self.steps:.0f} s"
            raise Refusal("compile-time", reason)
        source = runner.split.dataset if runner.split else inputs.resident([batch], self.variants.spec)
        iterator, runner.arrays = iterator_of(source), None
        new = StepResult.of(model, lambda: runner.advance(iterator, 0, 1)[1], self.snapshot)
        reference = self.runner(StepSettings())
        old = StepResult.of(model, lambda: reference.run(batch), self.snapshot)
        contents = self.variants.contents(runner.step.trace_for(batch))
        checks.require_alike(new, old, checks.tolerance_for(settings, contents))

    def compile_seconds_per_step(self, settings: StepSettings) -> float:
        """Return XLA's time to compile for all the shapes of the training, shared out over its steps."""
        if not self.variants.uses_xla(settings) or not policy.current().weighs_cost:
            return 0.0
        trace = self.variants.single_step(settings).trace_for(self._usual_batch)
        measured = {} if self.variants.model.jit_compile else self.variants.compile_seconds
        return measured.get(trace, self.first_step_seconds) * self._shapes_to_expect() / self.steps

    def _shapes_to_expect(self) -> float:
        if inputs.has_steady_shapes(self.variants.spec):
            return 2  # a full batch, and the last one
        seen = collections.Counter(map(inputs.shapes_of, self.batches))
        # The share of shapes that came only once estimates the chance that the next is new (Good and Turing).
        return len(seen) + 1 + self.steps * list(seen.values()).count(1) / len(self.batches)
