"""Carry out a plan in one `fit`. What this script or machine rules out is left as written."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras

from tfspeed.adapters import inputs, train_function
from tfspeed.adapters.calls import ModelCall, Proceed, epochs_of
from tfspeed.adapters.inputs import FitInput
from tfspeed.experiment.engine import rejecting_failures
from tfspeed.internals.keras import keras_models, output_losses
from tfspeed.messages import say
from tfspeed.plan.settings import Plan, Recipe, StepSettings
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision
from tfspeed.training import callbacks
from tfspeed.training.recipes import applying, progressive, rates
from tfspeed.training.step import by_framework, variants
from tfspeed.training.step.driver import StepDriver
from tfspeed.training.step.feed.groups import Group
from tfspeed.training.step.feed.planned import planned_feed
from tfspeed.training.step.runner import StepRunner
from tfspeed.training.step.single_step import KerasStep, Progress, RetracedStep, StepTransform, graph_function
from tfspeed.training.step.variants import StepVariants

_CHANGED = "`trainable` has changed since the planned fit, and Keras needs `compile` to take that up."


class SkippedTrace:
    """Makes up for Keras's own trace of `function` for batches of this spec, which a planned `fit` skips.

    A trace holds the `trainable` of its time, so in Keras a change counts only after `compile`. Traced first
    in a later `fit`, the step would take the change up at once, or fail on weights that its optimizer does
    not know. The trace takes time, so it is made only where there has been a change.
    """

    def __init__(self, model: keras.Model, function: train_function.StepFunction, spec: Any) -> None:
        self.function, self._spec = function, spec
        parts = (*keras_models.all_layers(model), *model.weights)
        self._trainable = [(part, part.trainable) for part in parts]

    def schedule(self, model: keras.Model) -> None:
        """Make up for the trace before the model's next step of any kind, unless it is compiled first."""
        if train_function.original(model) is self.function:
            step = train_function.next_step(model)
            step.preparation = step.preparation or self._make_up

    def _make_up(self) -> None:
        if changed := [(part, then) for part, then in self._trainable if part.trainable != then]:
            say(_CHANGED)
            with contextlib.suppress(Refusal), rejecting_failures(), keras_models.with_trainable(changed):
                graph_function(lambda batch: self.function(iter([batch]))).get_concrete_function(self._spec)


class PlannedFit(StepDriver):
    """Runs a `fit` by a plan. `on_declined` is told what is left out; without it, that raises Refusal."""

    def __init__(
        self,
        call: ModelCall,
        plan: Plan,
        on_declined: Callable[[Decision], None] | None = None,
        is_direct: bool = True,
    ) -> None:
        super().__init__(call, on_declined, is_direct)
        self._settings, self._recipe = StepSettings(), Recipe()  # the parts of the plan that are in force
        self._epoch_steps = FitInput(call.arguments).steps or plan.tuned_for.batches
        self._outer: list[StepTransform] = []  # these go outside the precision's transform
        self._schedule: list[rates.ScheduledRate] = []  # this, if any, goes inside it
        self._ramps: list[StepTransform] = []  # and so do these, which depend on the epoch
        self._variants: StepVariants | None = None
        self._runner: StepRunner | None = None
        self._group: Group | None = None  # with the batch of a runner's first step
        self._skipped: SkippedTrace | None = None
        with self.declining("recipe"):
            self._adopt_recipe(plan)
        self._adopt_settings(plan.step)

    def fit(self, proceed: Proceed) -> Any:
        if not self._settings.changes_function and self._recipe == Recipe(epochs=self._recipe.epochs):
            return proceed(self.call)
        try:
            return super().fit(proceed)
        finally:
            if self._skipped is not None:
                self._skipped.schedule(self.call.model)

    def _adopt_recipe(self, plan: Plan) -> None:
        recipe, model = plan.recipe, self.call.model
        if recipe != Recipe() and callbacks.has_progressive(self.call.arguments):
            raise Refusal("own-schedule", "the script's progressive callbacks are a recipe of its own")
        call, growth = applying.with_batch_size(self.call, plan)
        steps = FitInput(call.arguments).steps
        if recipe.schedule != "script" and not self._epoch_steps:
            raise Refusal("unknown-length", "a schedule needs the input's length; set `batches` in the plan")
        if recipe.sample_from < 1 and not steps:
            raise Refusal("unknown-length", "progressive sampling needs an input of known length")
        call = applying.shortened(call, recipe.epochs)
        if recipe.optimizer != "script":
            self._outer = [rates.LayerWiseOptimizer.of(model, recipe.optimizer)]
        if schedule := applying.schedule(call, recipe, growth):
            self._schedule = [rates.ScheduledRate(model, *schedule)]
        self.call, self._recipe = call, recipe
        self._epoch_steps = steps or int(-(-self._epoch_steps // growth))

    def _adopt_settings(self, wanted: StepSettings) -> None:
        model, arguments = self.call.model, self.call.arguments
        refusals, kind = variants.refusals(model, arguments), FitInput(arguments).kind
        if wanted.xla == model.jit_compile:
            refusals.pop("xla", None)
        for key in ("steps_per_execution", "arrays", "xla", "augment_on_device", "precision"):
            if (value := getattr(wanted, key)) == getattr(StepSettings(), key):
                continue
            name = f"precision-{value}" if key == "precision" else key.replace("_", "-")
            with self.declining(name):
                if name in refusals:
                    raise refusals.pop(name)
                if name == "arrays" and (kind != "arrays" or self._settings.steps_per_execution == 1):
                    raise Refusal("not-arrays", "it needs arrays, and steps that are taken in groups")
                self._settings = replace(self._settings, **{key: value})
        if kind == "dataset":
            dataset = inputs.with_threads(self.call.arguments["x"], wanted.input_threads)
            self.call = self.call.with_arguments(x=dataset)

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        if self._settings.arrays or self._settings.augment_on_device:
            with (
                self.declining("arrays" if self._settings.arrays else "augment-on-device"),
                rejecting_failures(),
            ):
                self.feed = planned_feed(
                    self.call, self.keras_epochs.dataset, self._settings, self.steps_left
                )

    def begin_epoch(self, epoch: int, is_new_step: bool) -> int | None:
        epoch, epochs = epoch - self.call.arguments.get("initial_epoch", 0), epochs_of(self.call.arguments)
        taken, steps = self._steps_before(epoch, epochs), self._steps_before(epochs, epochs)
        for schedule in self._schedule:
            schedule.set_position(taken, max(steps, 1))
        starts = {
            progressive.ResizeImages: self._recipe.resize_from,
            progressive.AugmentSomeBatches: self._recipe.augment_from,
        }
        transforms: list[StepTransform] = [
            transform(self.call.model, share)
            for transform, start in starts.items()
            if (share := progressive.share_in(epoch, epochs, start, stages=progressive.TRACED_STAGES)) < 1
        ]
        if is_new_step:
            self._variants = None
        if is_new_step or transforms != self._ramps:
            self._ramps, self._runner = transforms, None
        if self._runner is not None:
            self._runner.begin_epoch()
        limit = self._steps_before(epoch + 1, epochs) - taken
        return limit if limit < self._epoch_steps else None

    def _steps_before(self, epoch: int, epochs: int) -> int:
        if (start := self._recipe.sample_from) == 1:
            return epoch * self._epoch_steps
        return sum(
            progressive.steps_in(earlier, epochs, self._epoch_steps, start) for earlier in range(epoch)
        )

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        if self._runner is not None:
            return self._runner.advance(iterator, index, room)
        is_fed, model = self.feed is not None and not self.feed.is_dropped, self.call.model
        self._group = self.feed.group_at(iterator, index) if self.feed is not None and is_fed else None
        batch = next(iterator) if self._group is None else self._group.batch(index)
        if self._variants is None:
            logs_by_output = not self.is_jax and output_losses.may_have_several(model)
            usual_rows = inputs.examples_in(batch) if logs_by_output else None
            self._variants = by_framework.variants_of(model, self.keras_step, batch, usual_rows)
        assert self._variants is not None
        logs, self._group = self._first_step(self._variants, batch), None
        return 1, logs

    def on_end_of_input(self) -> None:
        if self._variants is not None and self._skipped is None:  # Keras's own trace is in use
            self._variants.keras_step.meet_end_of_input()

    def _first_step(self, built: StepVariants, batch: Any) -> Any:
        """Make the runner and take its first step. One that fails has not trained, so try a plainer one."""
        in_float32 = replace(self._settings, precision="float32")
        attempts = [(self._settings, tuple(self._ramps)), (self._settings, ()), (in_float32, ())]
        for settings, with_ramps in dict.fromkeys(attempts):
            if settings.precision == "float32" and not (self._outer or self._schedule or with_ramps):
                continue
            with self.declining("recipe" if with_ramps else "step"), rejecting_failures():
                step = built.retraced(settings, self._outer, [*self._schedule, *with_ramps])
                # On JAX a change of `trainable` is one of the state, so Keras takes it up at once.
                is_new = (
                    self._skipped is None or self._skipped.function is not built.keras_step.train_function
                )
                if is_new and not self.is_jax:
                    spec = inputs.of_any_size(built.spec) if self._recipe.batch_size else built.spec
                    self._skipped = SkippedTrace(self.call.model, built.keras_step.train_function, spec)
                return self._start(built, settings, step, batch)
        self._skipped = None
        if in_float32.changes_function:
            return self._start(built, in_float32, built.keras_step, batch)
        self._runner = (
            built.runner(StepSettings(), built.keras_step)
            if self.is_jax
            else StepRunner(built.keras_step, feed=self.feed)
        )
        return self._runner.run(batch)

    def _start(
        self, built: StepVariants, settings: StepSettings, step: KerasStep | RetracedStep, batch: Any
    ) -> Any:
        self._runner, self._settings = built.runner(settings, step, self.feed, self.declining), settings
        if self.is_jax or self._group is None or not built.compiles_loops(self.feed):
            return self._runner.run(batch)
        # Only the loop is compiled, and not the step as well.
        self._runner.loop_on(batch, head_start=1)
        return self._runner.take_from(self._group, self._taken, 1)[1]
