"""Search the step's settings inside a script's own `fit`.

`LiveSearch` decides, and times the real steps. This builds and checks the versions of the step on
TensorFlow, and `jax_steps.py` on JAX.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import keras

from tfspeed.adapters import inputs, state, step_effects
from tfspeed.adapters.calls import ModelCall, Proceed
from tfspeed.adapters.inputs import FitInput
from tfspeed.experiment import policy
from tfspeed.experiment.decisions import declined
from tfspeed.experiment.engine import rejecting_failures
from tfspeed.internals.data import datasets
from tfspeed.internals.keras import jax_trainer, step_traces
from tfspeed.place import file_and_line
from tfspeed.plan.settings import StepSettings
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision
from tfspeed.runtime.device_memory import HOST
from tfspeed.settings import Settings
from tfspeed.training import callbacks
from tfspeed.training.recipes.progressive import TRACED_STAGES
from tfspeed.training.search import identity, moves, on_accelerator, payback
from tfspeed.training.search.live_search import LiveSearch, SearchOutcome
from tfspeed.training.search.moves import FitFacts
from tfspeed.training.search.on_accelerator import ChosenFeed, FedStart
from tfspeed.training.search.payback import ModelForm, TuningState
from tfspeed.training.step import dry_run, precision, variants
from tfspeed.training.step.driver import StepDriver
from tfspeed.training.step.feed.arrays import ArrayBatches
from tfspeed.training.step.feed.groups import LARGEST_GROUP, Feed, accelerator_of
from tfspeed.training.step.runner import StepRunner
from tfspeed.training.step.single_step import KerasStep, Progress, RetracedStep, synchronized
from tfspeed.training.step.variants import StepVariants

_STEPS_TO_WATCH = 16
# So many steps repay a feed's thread and a loop's tracing.
_STEPS_TO_FEED = 32
_STEPS_TO_LOOP = 256


@dataclass(eq=False)
class _FirstSteps:
    """Takes steps as written, and notes the shapes of the first batches."""

    step: KerasStep
    known: TuningState
    shapes: list[str] = field(default_factory=list)
    usual_batch: Any = field(default=None, repr=False)  # of the shape that came most often
    has_ended: bool = False

    @functools.cached_property
    def _is_steady(self) -> bool:
        return inputs.has_steady_shapes(self.step.spec)

    def begin_epoch(self) -> None:
        pass

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        # Where only the number of rows varies, fewer batches tell. The next steps time Keras's own way.
        if len(self.shapes) >= (_STEPS_TO_WATCH // 2 if self._is_steady else _STEPS_TO_WATCH):
            return self.step.advance(iterator, index, room)
        batch, clock = next(iterator), policy.current().clock
        if self.known.first_rows is None:
            start, logs = clock(), synchronized(self.step.run(batch))
            self.known.first_step_seconds = clock() - start + self.known.seconds_traced_ahead
            self.known.first_rows = inputs.examples_in(batch)
        else:
            logs = self.step.run(batch)
        self.shapes.append(shape := inputs.shapes_of(batch))
        if collections.Counter(self.shapes).most_common(1)[0][0] == shape:
            self.usual_batch = batch
        return 1, logs


class InFitTuner(StepDriver):
    """Has a `LiveSearch` take the steps of a `fit`, and a new one wherever Keras makes a new step."""

    def __init__(
        self, call: ModelCall, settings: Settings, forms: Mapping[str, ModelForm], is_direct: bool = True
    ) -> None:
        """`forms` gives what the process has learned of each form of model, also of a new one."""
        self._noted: list[Decision] = []
        super().__init__(call, self._noted.append, is_direct)
        self.outcomes: list[SearchOutcome] = []
        self._search: LiveSearch | None = None
        self._settings, self._forms, self._data = settings, forms, FitInput(call.arguments)
        self._known, self._form = TuningState(), ModelForm()
        self._epoch_steps, self._epochs_left = self._data.steps, 0
        self._steps = self._earlier_steps = 0  # of this `fit`, and of the same model's others
        self._fed: FedStart | None = None

    def fit(self, proceed: Proceed) -> Any:
        is_whole = False
        try:
            result = super().fit(proceed)
            is_whole = not getattr(self.call.model, "stop_training", False)
            return result
        finally:
            self._form.stopped_after = None if is_whole else self._steps
            self._end_search()
            self.chosen_feed = None

    def _end_search(self) -> None:
        if self._search is not None:
            self.outcomes.append(self._search.end())
            self._search = None
        if (fed := self._fed) is not None:
            self._fed = None
            reasons = on_accelerator.reasons(fed)
            fed.close()
            for name, reason in reasons.items():
                self._noted.append(
                    Decision(name, "kept", "faster", reason)
                    if isinstance(reason, str)
                    else declined(name, reason)
                )

    @functools.cached_property
    def chosen_feed(self) -> ChosenFeed | None:
        """The feed with which a `fit` on an accelerator starts."""
        device, skip = accelerator_of(self.call.model), self._settings.skip
        if device is None or self.keras_step.reads_in_graph or not self.has_steps(_STEPS_TO_FEED):
            return None
        with (
            self.declining("arrays" if self._data.kind == "arrays" else "augment-on-device"),
            rejecting_failures(),
        ):
            chosen = on_accelerator.choose_feed(
                self.call, self.keras_epochs.dataset, device, skip, self.steps_left, self.steps_to_come
            )
            self.feed = None if chosen is None else chosen.feed
            return chosen
        return None

    def has_steps(self, count: int) -> bool:
        """Return whether so many steps may be to come, before the first."""
        is_known = (self._epoch_steps or self.keras_epochs.steps) and policy.current().weighs_cost
        return not is_known or self.steps_to_come(0) >= count

    def decisions(self) -> list[Decision]:
        file, line = file_and_line(self.call.place)
        made = [each for outcome in self.outcomes for each in outcome.decisions]
        # A permission gets an answer, also from a job that was over before its steps had been timed.
        if "precision" in self._settings.allow and not made and not self._earlier_steps:
            too_short = Refusal("short-job", "the job is too short to try it")
            made = [
                declined("precision-bfloat16", precision.why_not(self.call.model, "bfloat16") or too_short)
            ]
        return [replace(each, file=file, line=line) for each in (*made, *self._noted)]

    def begin_epoch(self, epoch: int, is_new_step: bool) -> None:
        self._epochs_left = self.call.arguments.get("epochs", 1) - epoch
        if self._search is not None and not is_new_step:
            self._search.begin_epoch()
            return
        self._end_search()
        side_table = jax_trainer.side_table if self.is_jax else step_traces.side_table
        self._known = known = side_table(self.keras_step.train_function, TuningState, TuningState())
        known.fits, self._earlier_steps = known.fits + 1, known.steps
        backend: Any
        start = None
        if self.is_jax:
            from tfspeed.training.search.jax_steps import JaxSteps

            backend, among = JaxSteps(self.call, self.keras_step, known, self.steps_to_come), payback.ON_JAX
        else:
            backend, among = _TensorFlowSteps(self, known, self._settings.skip), payback.ON_TENSORFLOW
            self._fed, start = backend.fed, backend.start
        self._form = self._forms[backend.form]
        self._search = LiveSearch(backend, self._form, self._settings, among, start)

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        assert self._search is not None
        progress = self._search.advance(iterator, index, room)
        self._steps += progress[0]
        self._known.steps += progress[0]
        return progress

    def steps_to_come(self, index: int) -> int:
        """Return how many steps this function is likely to take, from step `index` of the epoch on."""
        per_epoch = self._epoch_steps or self.keras_epochs.steps
        # What has no end in sight is expected to go on for as long again.
        steps = (per_epoch or 2 * index) * self._epochs_left - index
        if self.keras_step.transforms:
            steps = steps // (TRACED_STAGES + 1) + 1  # Each progressive stage has a step of its own.
        stoppers = [
            c for c in callbacks.listed(self.call.arguments) if isinstance(c, keras.callbacks.EarlyStopping)
        ]
        if (stopped := self._form.stopped_after) is not None:
            steps = min(steps, stopped - self._steps if self._steps < stopped else self._steps)
        elif stoppers:
            patience = min(stopper.patience + stopper.start_from_epoch for stopper in stoppers)
            steps = min(steps, max((patience + 1) * (per_epoch or index), self._steps))
        # A model that is fitted again and again is expected to be so for as long again.
        return max(steps + self._earlier_steps * (self._known.fits > 2), 1)


class _TensorFlowSteps:
    """The `StepBackend` of one step function of Keras's, in one `fit`."""

    def __init__(self, tuner: InFitTuner, known: TuningState, skip: frozenset[str]) -> None:
        self._tuner, self._known, self._step = tuner, known, tuner.keras_step
        self._model, self._arguments = tuner.call.model, tuner.call.arguments
        self._data, self.start = FitInput(self._arguments), StepSettings()
        self.fed = (
            None if tuner.chosen_feed is None else FedStart(tuner.chosen_feed, known, self._first_runner)
        )
        self._first = self.fed or _FirstSteps(self._step, known)
        self._loops_at_once = "steps-per-execution" not in skip and tuner.has_steps(_STEPS_TO_LOOP)
        if self.fed is not None:
            # Under XLA a later loop would be compiled anew, so it is made now or never.
            self.start = StepSettings(
                steps_per_execution=LARGEST_GROUP if self._model.jit_compile else 1, arrays=True
            )
        self.steps_to_come, self.finished = tuner.steps_to_come, synchronized
        stages = [type(each).__name__ for each in self._step.transforms]
        self.form = repr(
            (identity.describe_model(self._model), self._model.jit_compile, self._step.spec, stages)
        )

    def as_written(self) -> _FirstSteps | FedStart:
        return self._first

    def _first_runner(self) -> tuple[StepVariants, StepRunner]:
        built, feed = self._variants, self._tuner.feed
        loops = self._loops_at_once and built.compiles_loops(feed) and not (self.fed and self.fed.is_late)
        settings = self.start if loops else StepSettings()
        return built, built.runner(settings, self._step, feed, self._tuner.declining)

    def key(self) -> str:
        return repr((identity.describe_machine(), self.form))

    def compilations(self) -> int:
        return int(self._step.function.experimental_get_tracing_count())

    def seconds_saved_directly(self) -> float:
        return self._step.seconds_saved_in_a_step

    def steps_to_warm_up(self) -> int:
        return 2 if inputs.has_steady_shapes(self._step.spec) else _STEPS_TO_WATCH

    def facts(self, step_seconds: float) -> FitFacts:
        return replace(self._facts, step_seconds=step_seconds, python_seconds=self._step.python_seconds)

    @functools.cached_property
    def _facts(self) -> FitFacts:
        refusals = variants.refusals(self._model, self._arguments)
        return FitFacts(0.0, bool(self._model.jit_compile), self._data.kind == "arrays", refusals=refusals)

    @functools.cached_property
    def _variants(self) -> StepVariants:
        known, shapes = self._known, set(self._first.shapes)
        # For a new shape Keras may trace again, and so see what the script has changed since, such as a
        # layer's `trainable`. The step with another precision was traced for any size.
        is_stale = not shapes <= known.shapes and not known.built.isdisjoint(moves.PRECISION_MOVES)
        if known.variants is None or known.variants.spec != self._step.spec or is_stale:
            known.variants, known.built = StepVariants(self._model, self._step, known.first_rows), set()
        known.variants.keras_step, known.shapes = self._step, known.shapes | shapes
        return known.variants

    @functools.cached_property
    def _feed(self) -> Feed:
        # A new step of the same `fit` goes on with the feed of the last.
        return self._tuner.feed or ArrayBatches(
            self._tuner.keras_epochs.dataset, self._arguments, accelerator_of(self._model) or HOST
        )

    def setup_seconds(self, move: str, steps: int, measured: float | None) -> float:
        spec, known = self._variants.spec, self._known
        if move in known.built:
            return 0.0
        once = payback.SETUP_IN_TRACES[move] * known.first_step_seconds if measured is None else measured
        if move == "steps-per-execution" and self._model.jit_compile:
            return once + known.first_step_seconds  # XLA compiles the step anew for a call from a graph.
        if move != "xla" or self._model.jit_compile:
            return once
        more_shapes = inputs.shapes_to_expect(spec, self._first.shapes, steps) - 2
        return once + more_shapes * known.first_step_seconds

    def build(self, settings: StepSettings) -> StepRunner:
        batch, is_built = self._first.usual_batch, False
        step = self._step if settings.precision == "float32" else self._in_half_precision(settings, batch)

        if (
            self.fed is not None
            and self.fed.runner is not None
            and self._model.jit_compile
            and self.fed.runner.compiled_loop is None
        ):
            settings = replace(settings, steps_per_execution=1)  # No loop has been found to pay or to work.

        def declining(name: str) -> contextlib.AbstractContextManager[None]:
            # A later trace of Keras's may rule a setting out, and its batches are then left to Keras.
            return self._tuner.declining(name) if is_built else contextlib.nullcontext()

        runner = self._variants.runner(settings, step, self._feed if settings.arrays else None, declining)
        runner.loop_on(batch, _STEPS_TO_WATCH)
        self._tuner.feed = runner.feed or self._tuner.feed
        is_built = True
        self._known.built |= moves.made_in(settings)
        return runner

    def _in_half_precision(self, settings: StepSettings, batch: Any) -> RetracedStep:
        usual = self._step.trace_for(batch)
        step_effects.require_repeatable(self._variants.contents(usual).nodes)
        with contextlib.ExitStack() as stack:
            # These traces run the script's Python.
            stack.enter_context(state.attributes_kept(self._model))
            # An input reads ahead meanwhile. If it draws in Python, it must not repeat its draws.
            kind = self._data.kind
            if kind == "arrays" or (kind == "dataset" and datasets.ends_unnoticed(self._data.x)):
                stack.enter_context(state.random_state_kept())
            step = self._variants.retraced(settings)
            dry_run.require_same_variables(step.trace, usual, self._model)
            if f"precision-{settings.precision}" not in self._known.built:
                dry_run.require_alike_in_precision(self._variants, settings, batch)
        return step
