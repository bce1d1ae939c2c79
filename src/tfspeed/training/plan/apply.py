"""Carry out a plan in one `fit`. What this script or machine rules out is left as written."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfspeed.adapters import feeds
from tfspeed.adapters.calls import ModelCall, epochs_of
from tfspeed.experiment.engine import rejecting_failures
from tfspeed.internals.keras import keras_models, output_losses
from tfspeed.refusal import Refusal
from tfspeed.report.record import Decision
from tfspeed.training import data
from tfspeed.training.plan.settings import Plan, Recipe, StepSettings
from tfspeed.training.recipes import applying, ramps, rates
from tfspeed.training.search import moves
from tfspeed.training.step import augment, versions
from tfspeed.training.step.changes import Change
from tfspeed.training.step.driver import driven
from tfspeed.training.step.pace import StepRunner
from tfspeed.training.step.rows import ArrayFeed
from tfspeed.training.step.skipped_trace import SkippedTrace, of_any_size
from tfspeed.training.step.stepper import AsWritten, Progress, Stepper
from tfspeed.training.step.versions import Versions


class Planned:
    """A Course. `decline` is told what is left out; without it, as in a trial, that raises Refusal."""

    def __init__(
        self, given: ModelCall, plan: Plan, decline: Callable[[Decision], None] | None = None
    ) -> None:
        self._given, self._call, self._plan, self._decline = given, given, plan, decline
        self._model, self._step, self._recipe = given.model, plan.step, plan.recipe
        self._batches = data.batches_of(given.arguments) or plan.tuned_for.batches
        self._outer: list[Change] = []
        self._schedule: rates.Scheduled | None = None
        self._moved: augment.Moved | None = None
        self._rows: ArrayFeed | None = None
        self._versions: Versions | None = None
        self._written: AsWritten | None = None
        self._pace: StepRunner | None = None
        self._inner: list[Change] = []
        self._skipped: SkippedTrace | None = None

    @contextlib.contextmanager
    def fitting(self) -> Iterator[ModelCall]:
        """Gives the call to make."""
        self._settle_recipe()
        self._settle_step()
        if not self._step.changes_function and self._recipe == Recipe(epochs=self._recipe.epochs):
            yield self._call
        else:
            try:
                with driven(self._call, self) as call:
                    yield call
            finally:
                if self._skipped is not None and self._decline is not None:  # a trial leaves nothing behind
                    self._skipped.leave_with(self._model)

    @contextlib.contextmanager
    def _declining(self, name: str) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            if self._decline is None:
                raise
            self._decline(moves.decision(name, "declined", (refusal.code, str(refusal)), self._call.place))

    def _settle_recipe(self) -> None:
        wanted, self._recipe = self._recipe, Recipe()
        with self._declining("recipe"):
            call, growth = applying.batched(self._call, self._plan)
            if wanted.schedule != "script" and not self._batches:
                raise Refusal(
                    "unknown-length", "a schedule needs the input's length; set `batches` in the plan"
                )
            if wanted.sample_from < 1 and not data.batches_of(call.arguments):
                raise Refusal("unknown-length", "progressive sampling needs an input of known length")
            if wanted.epochs:
                call = data.shortened(call, wanted.epochs)
            if wanted.optimizer != "script":
                self._outer = [rates.LayerWise.of(self._model, wanted.optimizer)]
            if schedule := applying.schedule(call, wanted, growth):
                self._schedule = rates.Scheduled(self._model, *schedule)
            self._batches = data.batches_of(call.arguments) or int(-(-self._batches // growth))
            self._call, self._recipe = call, wanted

    def _settle_step(self) -> None:
        wanted, arguments = self._step, self._call.arguments
        blocked = versions.obstacles(self._model, arguments)
        is_dataset = isinstance(arguments.get("x"), tf.data.Dataset)
        self._step = StepSettings(input_threads=wanted.input_threads if is_dataset else 0)
        for name, key in (
            ("steps-per-execution", "steps_per_execution"),
            ("arrays", "arrays"),
            ("xla", "xla"),
            ("augment-on-device", "augment_on_device"),
            (f"precision-{wanted.precision}", "precision"),
        ):
            if getattr(wanted, key) != getattr(StepSettings(), key):
                with self._declining(name):
                    if name in blocked and (key != "xla" or wanted.xla != self._model.jit_compile):
                        raise Refusal(*blocked[name])
                    self._prepare(name)
                    self._step = replace(self._step, **{key: getattr(wanted, key)})
        if self._step.input_threads:
            self._call = self._call.with_arguments(
                x=data.with_threads(self._call.arguments["x"], self._step.input_threads)
            )

    def _prepare(self, name: str) -> None:
        arguments = self._call.arguments
        if name == "arrays":
            if not keras_models.is_arrays(arguments.get("x")) or self._step.steps_per_execution == 1:
                raise Refusal("not-arrays", "it needs arrays, and steps that are taken in groups")
        elif name == "augment-on-device":
            if arguments.get("x") is not self._given.arguments.get("x"):
                raise Refusal("own-batches", "the maps were traced for the pipeline's own batch size")
            self._moved = augment.moved(self._given.ir, arguments)
            self._call = self._call.with_arguments(x=self._moved.dataset)

    def begin_epoch(self, epoch: int, written: AsWritten) -> int | None:
        epoch, epochs = epoch - self._call.arguments.get("initial_epoch", 0), epochs_of(self._call.arguments)
        taken, steps = self._steps_before(epoch, epochs), self._steps_before(epochs, epochs)
        if self._schedule is not None:
            self._schedule.stand_at(taken, max(steps, 1))
        inner: list[Change] = [self._schedule] if self._schedule else []
        for kind, start in (
            (ramps.Resized, self._recipe.resize_from),
            (ramps.Augmented, self._recipe.augment_from),
        ):
            if (share := ramps.share_in(epoch, epochs, start, stages=ramps.TRACED_STAGES)) < 1:
                inner.append(kind(self._model, share))
        if self._step.arrays and self._written is None:
            with self._declining("arrays"), rejecting_failures():
                self._rows = ArrayFeed.of(written.dataset, self._call.arguments)
        if written is not self._written:
            self._written, self._versions, self._pace = written, None, None
        if inner != self._inner:
            self._inner, self._pace = inner, None
        if self._pace is not None:
            self._pace.begin_epoch()
        elif self._rows is not None:
            self._rows.begin_epoch()
        quota = self._steps_before(epoch + 1, epochs) - taken
        return quota if quota < self._batches else None

    def _steps_before(self, epoch: int, epochs: int) -> int:
        if (start := self._recipe.sample_from) == 1:
            return epoch * self._batches
        return sum(ramps.steps_in(earlier, epochs, self._batches, start) for earlier in range(epoch))

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        if self._pace is not None:
            return self._pace.advance(iterator, index, room)
        assert self._written is not None
        batch = next(iterator)
        if self._versions is None:
            spec = self._moved.spec if self._moved else iterator.element_spec  # type: ignore[attr-defined]
            usual_rows = feeds.examples_in(batch) if output_losses.may_have_several(self._model) else None
            self._versions = Versions(self._model, spec, usual_rows)
            self._versions.moved, self._written.spec = self._moved, spec
        if self._rows is not None and not self._rows.agrees(index, batch):
            self._rows = None
        return 1, self._first_step(self._versions, self._written, batch)

    def _first_step(self, made: Versions, written: AsWritten, batch: Any) -> Any:
        """A version that fails has not trained, so a plainer one can take over."""
        in_float32 = replace(self._step, precision="float32")
        scheduled: list[Change] = [self._schedule] if self._schedule else []
        attempts = [(self._step, self._inner), (self._step, scheduled), (in_float32, scheduled)]
        for step, inner in dict.fromkeys((step, tuple(inner)) for step, inner in attempts):
            if step.precision == "float32" and not (inner or self._outer):
                continue
            with (
                self._declining("recipe" if len(inner) > len(scheduled) else "step"),
                rejecting_failures(),
            ):
                stepper = made.retraced(step, self._outer, inner)
                self._note_skipped_trace(made.spec, written)
                return self._start(made, step, stepper, batch)
        self._skipped = None
        if in_float32.changes_function:
            return self._start(made, in_float32, written, batch)
        self._pace = written
        return written.one(batch)

    def _start(self, made: Versions, step: StepSettings, stepper: AsWritten | Stepper, batch: Any) -> Any:
        self._pace, self._step = made.pace(step, stepper, self._rows, self._declining), step
        return self._pace.one(batch)

    def _note_skipped_trace(self, spec: Any, written: AsWritten) -> None:
        if self._skipped is None or self._skipped.function is not written.train_function:
            spec = of_any_size(spec) if self._recipe.batch_size else spec
            self._skipped = SkippedTrace.of(self._model, written.train_function, spec)
