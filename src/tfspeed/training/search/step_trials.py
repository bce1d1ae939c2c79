"""Check and time settings of the train step for `tune`, with steps that are taken back afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfspeed.adapters import inputs
from tfspeed.adapters.calls import ModelCall
from tfspeed.adapters.state import Snapshot
from tfspeed.adapters.train_function import UNLIMITED
from tfspeed.experiment import policy
from tfspeed.plan.settings import StepSettings
from tfspeed.refusal import Refusal
from tfspeed.report.units import duration
from tfspeed.training.step import checks
from tfspeed.training.step.checks import StepResult
from tfspeed.training.step.feed.planned import planned_feed
from tfspeed.training.step.runner import StepRunner, iterator_of
from tfspeed.training.step.variants import StepVariants


@dataclass
class StepTrials:
    """Checks settings against the step as written, and makes runners whose steps `snapshot` can undo."""

    variants: StepVariants
    call: ModelCall
    dataset: tf.data.Dataset  # that Keras has made for it
    snapshot: Snapshot
    batches: Sequence[Any]  # Keras's step has run on the first
    steps: float  # over which compiling has to be repaid
    step_seconds: float
    first_step_seconds: float

    def runner(self, settings: StepSettings, splits: bool = True) -> StepRunner:
        """Return a runner with these settings whose loop is already traced, or raise Refusal.

        If it `splits` the pipeline for `augment_on_device`, it reads that whatever iterator it is given.
        """
        step = self.variants.single_step(settings)
        if not settings.changes_function:
            return StepRunner(step)
        is_fed = settings.arrays or settings.augment_on_device
        feed = (
            planned_feed(self.call, self.dataset, settings, lambda _: UNLIMITED, splits) if is_fed else None
        )
        runner = self.variants.runner(settings, step, feed)
        runner.loop_on(self.batches[0], len(self.batches))
        return runner

    def check(self, settings: StepSettings) -> None:
        """Raise Refusal unless one step with these settings does what one step as written does."""
        if not settings.changes_function:
            return
        if settings.precision == "float32":
            trace = self.variants.keras_step.trace_for(self.batches[0])
            checks.require_loopable(trace, self.variants.contents(trace))
        runner, model, batch = self.runner(settings), self.variants.model, self.batches[0]
        if (compiling := self.compile_seconds_per_step(settings)) > self.step_seconds:
            reason = f"compiling for every shape would take about {duration(compiling * self.steps)}"
            raise Refusal("compile-time", reason)
        iterator, runner.feed = iterator_of(inputs.resident([batch], self.variants.spec)), None
        new = StepResult.of(model, lambda: runner.advance(iterator, 0, 1)[1], self.snapshot)
        reference = self.runner(StepSettings())
        old = StepResult.of(model, lambda: reference.run(batch), self.snapshot)
        contents = self.variants.contents(runner.step.trace_for(batch))
        checks.require_alike(new, old, checks.tolerance_for(settings, contents))

    def compile_seconds_per_step(self, settings: StepSettings) -> float:
        """Return XLA's time to compile for all the shapes of the training, shared out over its steps."""
        if not self.variants.uses_xla(settings) or not policy.current().weighs_cost:
            return 0.0
        trace = self.variants.single_step(settings).trace_for(self.batches[0])
        measured = {} if self.variants.model.jit_compile else self.variants.compile_seconds
        shapes = inputs.shapes_to_expect(
            self.variants.spec, list(map(inputs.shapes_of, self.batches)), self.steps
        )
        return measured.get(trace, self.first_step_seconds) * shapes / self.steps


class JaxStepTrials(StepTrials):
    """Its variants check themselves, on a copy of the state. Every version is compiled for every shape."""

    variants: Any

    def runner(self, settings: StepSettings, splits: bool = True) -> StepRunner:
        runner = self.variants.runner(settings, self.variants.single_step(settings))
        runner.loop_on(self.batches[0])
        return runner

    def check(self, settings: StepSettings) -> None:
        if settings.precision != "float32":
            self.variants.require_alike_in_precision(settings)
        self.runner(settings)

    def compile_seconds_per_step(self, settings: StepSettings) -> float:
        return 0.0
