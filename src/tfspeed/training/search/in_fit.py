"""Search the step's settings inside a script's own `fit`.

Its first steps run as written and show what a step and a trace cost. So a job with nothing to gain pays for
no trial at all. Trials then start from a snapshot, and the training goes on from it.
"""

import collections
import contextlib
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from tfspeed.adapters import feeds, state
from tfspeed.adapters.calls import ModelCall
from tfspeed.experiment import engine
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.policy import Sampler
from tfspeed.experiment.search import Search
from tfspeed.failures import raises_failures
from tfspeed.internals.data import datasets
from tfspeed.internals.keras import keras_models
from tfspeed.place import file_and_line
from tfspeed.refusal import Refusal
from tfspeed.report.record import Decision
from tfspeed.settings import Settings
from tfspeed.training import data
from tfspeed.training.plan.settings import Plan, StepSettings
from tfspeed.training.search import identity, moves
from tfspeed.training.search.moves import FitFacts
from tfspeed.training.step import precision, signals, versions
from tfspeed.training.step.pace import UNLIMITED, EpochStream, Grouped, StepRunner
from tfspeed.training.step.rows import ArrayFeed
from tfspeed.training.step.stepper import AsWritten, Progress, finished
from tfspeed.training.step.versions import StepTrials, Versions

_WATCHED_STEPS, _WATCHED_SECONDS, _BATCHES_KEPT = 16, 1.0, 16
_SAMPLE_SECONDS = 0.03
# What a move costs to try, in traces of the step as written, and the share of the training that may go on it.
_PRICES = {
    "precision-bfloat16": (3, 0.15),
    "precision-float16": (3, 0.15),
    "steps-per-execution": (2, 0.3),
    "arrays": (2, 0.3),
    "xla": (5, 0.025),
}
_LEAST_TRIAL_SECONDS = 0.5
_PYTHON_SECONDS = 0.0015  # of a step, which is all that grouping can save
_OF_GROUPING = ("steps-per-execution", "arrays")


@dataclass
class Experience:
    """Of one compiled model. It lives on Keras's train function, which the next `compile` replaces."""

    first_step_seconds: float | None = None
    first_rows: int | None = None  # Keras's first trace is for batches of this size
    steps: int = 0
    searched: bool = False
    step: StepSettings = StepSettings()  # noqa: RUF009  It is frozen.
    gains: dict[str, float] = field(default_factory=dict)
    versions: Versions | None = None
    shapes: set[str] = field(default_factory=set)  # of the batches that were watched


@dataclass
class _Subject:
    trials: StepTrials
    facts: FitFacts
    dataset: Any
    length: int | None

    def apply(self, move: str, version: Plan) -> Plan | None:
        return moves.apply(move, version, self.facts)

    def check(self, candidate: Plan) -> None:
        self.trials.check(candidate.step)

    def samplers(self, baseline: Plan, candidate: Plan) -> tuple[Sampler, Sampler]:
        return self._sampler(baseline.step), self._sampler(candidate.step)

    def _sampler(self, step: StepSettings) -> Sampler:
        pace = self.trials.pace(step)
        if isinstance(pace, Grouped):
            # Smaller groups make shorter samples, and err on the side of the step as written.
            pace = replace(
                pace, group=min(pace.group, max(int(_SAMPLE_SECONDS / self.facts.step_seconds), 4))
            )
        stream, compiling = EpochStream(pace, self.dataset, self.length), self.trials.compiling(step)
        steady = data.has_steady_shapes(self.trials.versions.spec)
        stream.seconds_per_step(0, 2 if steady else len(self.trials.batches))
        return lambda: stream.seconds_per_step(_SAMPLE_SECONDS) + compiling


class InFitTuner:
    """A Course."""

    def __init__(self, call: ModelCall, settings: Settings) -> None:
        self.decisions: list[Decision] = []
        self.search_seconds = 0.0
        self.experience = Experience()
        self._call, self._settings = call, settings
        self._length, self._epochs_left = data.batches_of(call.arguments), 0
        self._written: AsWritten | None = None
        self._pace: StepRunner | None = None
        self._batches: collections.deque[Any] = collections.deque(maxlen=_BATCHES_KEPT)
        self._times: list[float] = []
        self._next_look = 0
        self._paced_seconds = 0.0

    def finish(self) -> None:
        """A permission gets an answer, also from a job that was over before its steps had been timed."""
        if "precision" in self._settings.allow and not self.decisions and not self.experience.searched:
            why = precision.against(self._call.model, "bfloat16") or (
                "short-job",
                "the job is too short to try it",
            )
            self.decisions = [self._declined("precision-bfloat16", *why)]

    def seconds_saved(self) -> dict[str, float]:
        """By the stage of the waterfall, from the gains that were measured."""
        saved: dict[str, float] = {}
        seconds = self._paced_seconds
        for move, gain in self.experience.gains.items() if seconds else ():
            stage = "precision" if move in moves.OF_PRECISION else "step settings"
            saved[stage] = saved.get(stage, 0.0) + seconds * (gain - 1)
            seconds *= gain
        return saved

    def begin_epoch(self, epoch: int, written: AsWritten) -> None:
        if written is not self._written:
            self.experience = vars(written.train_function).setdefault("tfspeed", Experience())
            self._written, self._pace, self._times, self._next_look = written, None, [], 0
            self._batches.clear()
        self._epochs_left = self._call.arguments.get("epochs", 1) - epoch
        if self._pace is not None:
            self._pace.begin_epoch()

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        assert self._written is not None
        if self._pace is not None:
            start = time.perf_counter()
            progress = self._pace.advance(iterator, index, room)
            self._paced_seconds += time.perf_counter() - start
        elif self.experience.steps >= self._next_look:
            progress = self._watch(self._written, iterator, index)
        else:
            progress = self._written.advance(iterator, index, room)
        self.experience.steps += progress[0]
        return progress

    def _watch(self, written: AsWritten, iterator: Iterator[Any], index: int) -> Progress:
        batch = next(iterator)
        start = time.perf_counter()
        logs = finished(written.one(batch))
        seconds = time.perf_counter() - start
        self._batches.append(batch)
        if self.experience.first_step_seconds is None:
            self.experience.first_step_seconds = seconds
            self.experience.first_rows = feeds.examples_in(batch)
        else:
            self._times.append(seconds)
        if len(self._times) >= _WATCHED_STEPS or (
            len(self._times) > 2 and sum(self._times) > _WATCHED_SECONDS
        ):
            self._look(iterator.element_spec, index)  # type: ignore[attr-defined]
        return 1, logs

    def _look(self, spec: Any, index: int) -> None:
        start, self._next_look = time.perf_counter(), UNLIMITED
        # What has no end in sight is expected to go on for as long again.
        steps = max((self._length or index) * self._epochs_left - index, self.experience.steps)
        try:
            self._decide(spec, steps)
        except Exception as error:
            if raises_failures():
                raise
            self.decisions = [self._declined("step", *moves.failure(error))]
        self._times.clear()
        self._batches.clear()
        self.search_seconds += time.perf_counter() - start

    def _declined(self, name: str, code: str, reason: str) -> Decision:
        return moves.decision(name, "declined", (code, reason), self._call.place)

    def _decide(self, spec: Any, steps: int) -> None:
        model, arguments, known = self._call.model, self._call.arguments, self.experience
        facts = FitFacts(
            statistics.median(self._times),
            bool(model.jit_compile),
            keras_models.is_arrays(arguments.get("x")),
            obstacles=versions.obstacles(model, arguments),
        )
        if known.versions is None or known.versions.spec != spec:
            known.versions, known.searched = Versions(model, spec, known.first_rows), False
        shapes = {
            str([part.shape for part in tf.nest.flatten(b) if tf.is_tensor(part)]) for b in self._batches
        }
        has_new_shapes, known.shapes = not shapes <= known.shapes, known.shapes | shapes
        if known.searched:
            self._resume(facts, steps, has_new_shapes)
            return
        names, self.decisions = self._worth_trying(facts, steps)
        if not names:
            self._next_look = UNLIMITED if self._length else 2 * known.steps
            return
        known.searched, known.step, known.gains = True, StepSettings(), {}
        with self._trials(facts, steps) as trials:
            known.step = self._search(trials, facts, names)
            pace = None if known.step == StepSettings() else trials.pace(known.step, self._declining)
        if pace is not None:
            pace.begin_epoch()
        self._pace = pace

    @contextlib.contextmanager
    def _declining(self, name: str) -> Iterator[None]:
        """For a trace that comes after the search, and rules out what it found."""
        try:
            yield
        except Refusal as refusal:
            self.decisions.append(self._declined(name, refusal.code, str(refusal)))

    @contextlib.contextmanager
    def _trials(self, facts: FitFacts, steps: int) -> Iterator[StepTrials]:
        call, known, snapshot = self._call, self.experience, state.Snapshot()
        assert self._written is not None
        assert known.versions is not None
        assert known.first_step_seconds is not None
        with contextlib.ExitStack() as stack:
            stack.enter_context(signals.held_back())
            stack.callback(snapshot.rewind)
            # Only a precision runs the script's Python.
            if "precision" in self._settings.allow:
                stack.enter_context(state.attributes_kept(call.model))
                # An input reads ahead meanwhile. If its streams were put back, it would repeat its batches.
                if _has_no_python(call.arguments.get("x")):
                    stack.enter_context(state.random_state_kept())
            yield StepTrials(
                known.versions,
                call.arguments,
                self._written,
                snapshot,
                list(self._batches),
                steps,
                facts.step_seconds,
                known.first_step_seconds,
                live=True,
            )

    def _resume(self, facts: FitFacts, steps: int, has_new_shapes: bool) -> None:
        """Go on with what an earlier `fit` of this model has found."""
        known, step, rows = self.experience, self.experience.step, None
        assert self._written is not None
        if "steps-per-execution" in facts.obstacles:
            step = replace(step, steps_per_execution=1, arrays=False)
        if step == StepSettings() or known.versions is None:
            return
        # For a new shape Keras may trace again, and so see what the script has changed since, such as a
        # layer's `trainable`. The step with another precision was traced for any size.
        if has_new_shapes and step.precision != "float32":
            try:
                with self._trials(facts, steps) as trials:
                    trials.check(replace(step, arrays=False))
            except Refusal as refusal:
                known.step, known.gains = StepSettings(), {}
                self.decisions = [self._declined("step", refusal.code, str(refusal))]
                return
        if step.arrays and facts.is_arrays and "arrays" not in facts.obstacles:
            with self._declining("arrays"):
                rows = ArrayFeed.of(self._written.dataset, self._call.arguments)
        stepper = known.versions.stepper(step, self._written)
        self._pace = known.versions.pace(step, stepper, rows, self._declining)

    def _worth_trying(self, facts: FitFacts, steps: int) -> tuple[list[str], list[Decision]]:
        names, declined = [], []
        for name, (traces, share) in _PRICES.items():
            if name in self._settings.skip or (
                name in moves.OF_PRECISION and "precision" not in self._settings.allow
            ):
                continue
            if name == "arrays" and "steps-per-execution" not in names:
                continue
            cost = _LEAST_TRIAL_SECONDS + traces * (self.experience.first_step_seconds or 0)
            at_stake = (
                min(facts.step_seconds, _PYTHON_SECONDS) if name in _OF_GROUPING else facts.step_seconds
            )
            try:
                if moves.apply(name, Plan(step=StepSettings(steps_per_execution=2)), facts) is None:
                    continue
                if cost > share * at_stake * steps:
                    raise Refusal("short-job", f"the {cost:.0f} s of a trial are unlikely to be repaid")
                if cost > self._settings.budget:
                    raise Refusal("out-of-time", f"a trial would take about {cost:.0f} s; raise --budget")
                names.append(name)
            except Refusal as refusal:
                declined.append(self._declined(name, refusal.code, str(refusal)))
        return names, declined

    def _search(self, trials: StepTrials, facts: FitFacts, names: list[str]) -> StepSettings:
        call, budget = self._call, Budget(self._settings.budget)
        key = repr(
            (identity.machine(), identity.training(call.model, call.arguments), trials.versions.spec, names)
        )
        subject = _Subject(trials, facts, *self._trial_input(trials, "arrays" in names))
        driver = Search(StepSettings(), budget)
        found = driver.recall(
            key, [budget.seconds], lambda step: None if step == StepSettings() else trials.check(step)
        )
        if found is not None:
            driver.resume(found)
        else:
            tried = engine.improve(subject, Plan(), moves.moves(names), budget)
            driver.follow(tried, lambda plan: plan.step, lambda so_far: moves.decisions(so_far, Plan(), None))
            driver.reach_the_end()
        result, (file, line) = driver.finish(), file_and_line(call.place)
        self.decisions += [replace(decision, file=file, line=line) for decision in result.decisions]
        self.experience.gains = {
            d.rewrite: d.gain for d in result.decisions if d.outcome == "kept" and d.gain
        }
        return result.choice

    def _trial_input(self, trials: StepTrials, of_arrays: bool) -> tuple[Any, int | None]:
        """A dataset and its length. Keras has taken batches of all its shapes, so no trial makes it trace."""
        with contextlib.suppress(Refusal):
            if of_arrays:
                return trials.rows.dataset, max(trials.rows.full_batches, 1)
        return feeds.resident(trials.batches, trials.versions.spec), None


def _has_no_python(x: Any) -> bool:
    return keras_models.is_arrays(x) or (isinstance(x, tf.data.Dataset) and datasets.ends_unnoticed(x))
