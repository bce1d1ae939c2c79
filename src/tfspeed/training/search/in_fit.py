"""Search the step's settings inside a script's own `fit`.

The first steps run as written, and show what a step and a trace cost. So a job with nothing to gain pays for
no trial at all. Trials then start from a snapshot, and the training goes on from it with the best settings.
"""

import collections
import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tfspeed.adapters import inputs, state
from tfspeed.adapters.calls import ModelCall
from tfspeed.adapters.inputs import FitInput
from tfspeed.adapters.train_function import UNLIMITED
from tfspeed.experiment import engine, policy
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.decisions import declined
from tfspeed.experiment.job_clock import SEARCH, charging, seconds_waited
from tfspeed.experiment.policy import Sampler
from tfspeed.experiment.search import Search
from tfspeed.failures import Guard
from tfspeed.internals.data import datasets
from tfspeed.internals.keras import step_traces
from tfspeed.place import file_and_line
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision
from tfspeed.settings import Settings
from tfspeed.training.plan.settings import Plan, StepSettings
from tfspeed.training.recipes.progressive import TRACED_STAGES
from tfspeed.training.search import identity, moves
from tfspeed.training.search.moves import FitFacts
from tfspeed.training.search.step_trials import StepTrials
from tfspeed.training.step import precision, variants
from tfspeed.training.step.driver import StepDriver
from tfspeed.training.step.runner import EpochStream, StepRunner
from tfspeed.training.step.single_step import Progress, synchronized
from tfspeed.training.step.variants import StepVariants

_TIMED_STEPS, _TIMED_SECONDS = 16, 1.0
_SAMPLE_SECONDS = 0.03
# What a move costs to try, in traces of the step as written, and the share of the training that may go on it.
_TRIAL_COSTS = {
    "precision-bfloat16": (3, 0.15),
    "precision-float16": (3, 0.15),
    "steps-per-execution": (2, 0.3),
    "arrays": (2, 0.3),
    "xla": (5, 0.025),
}
_LEAST_TRIAL_SECONDS = 0.5
_PYTHON_SECONDS = 0.0015  # of a step, which is all that grouping can save


@dataclass
class TuningState:
    """What has been learned about one compiled model. Later calls of its `fit` go on from here."""

    first_step_seconds: float = 0.0  # with Keras's trace
    first_rows: int | None = None  # Keras's first trace is for batches of this size
    steps: int = 0
    searched: bool = False
    best: StepSettings = StepSettings()  # noqa: RUF009  It is frozen.
    gains: dict[str, float] = field(default_factory=dict)  # by move
    variants: StepVariants | None = None
    shapes: set[str] = field(default_factory=set)  # of the batches that were timed


class InFitTuner(StepDriver):
    """Times the first steps of a `fit`, searches their settings, and takes the other steps with the best."""

    def __init__(self, call: ModelCall, settings: Settings) -> None:
        self._decisions: list[Decision] = []
        super().__init__(call, self._decisions.append)
        self.search_seconds = 0.0
        self._settings, self._policy, self._data = settings, policy.current(), FitInput(call.arguments)
        self._state = TuningState()
        self._epoch_steps, self._epochs_left = self._data.steps, 0
        self._runner: StepRunner | None = None  # once better settings are in use
        self._runner_seconds = self._runner_wait = 0.0  # in all, and of that for input
        self._batches: collections.deque[Any] = collections.deque(maxlen=_TIMED_STEPS)
        self._times: list[float] = []
        self._time_from_step = 0  # Steps are timed from this one on, until there are enough to tune by.

    def decisions(self) -> list[Decision]:
        # A permission gets an answer, also from a job that was over before its steps had been timed.
        if "precision" in self._settings.allow and not self._decisions and not self._state.searched:
            too_short = Refusal("short-job", "the job is too short to try it")
            refusal = precision.why_not(self.call.model, "bfloat16") or too_short
            return [declined("precision-bfloat16", refusal, self.call.place)]
        return self._decisions

    def seconds_saved(self) -> Iterator[tuple[str, float]]:
        """Yield stages of the report's waterfall with the time that they saved, by the measured gains."""
        # Slower steps would first have used up the time in which these waited for their input.
        stepping, whole = self._runner_seconds - self._runner_wait, self._runner_seconds
        for move, gain in self._state.gains.items() if whole else ():
            stepping *= gain
            if stepping > whole:
                yield "precision" if move in moves.PRECISION_MOVES else "step settings", stepping - whole
                whole = stepping

    def begin_epoch(self, epoch: int, is_new_step: bool) -> None:
        if is_new_step:
            self._state = step_traces.side_table(self.keras_step.train_function, TuningState, TuningState())
            self._runner, self._times, self._time_from_step = None, [], 0
            self._batches.clear()
        self._epochs_left = self.call.arguments.get("epochs", 1) - epoch
        if self._runner is not None:
            self._runner.begin_epoch()

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        if self._runner is not None:
            start, waited = self._policy.clock(), seconds_waited()
            progress = self._runner.advance(iterator, index, room)
            self._runner_wait += seconds_waited() - waited
            self._runner_seconds += self._policy.clock() - start
        elif self._state.steps < self._time_from_step:
            progress = self.keras_step.advance(iterator, index, room)
        else:
            progress = 1, self._timed_step(next(iterator))
            timed = len(self._times)
            if timed >= _TIMED_STEPS or (timed > 2 and sum(self._times) > _TIMED_SECONDS):
                self._tune(index)
        self._state.steps += progress[0]
        return progress

    def _timed_step(self, batch: Any) -> Any:
        start = self._policy.clock()
        logs = synchronized(self.keras_step.run(batch))
        seconds = self._policy.clock() - start
        self._batches.append(batch)
        if self._state.first_rows is None:
            self._state.first_step_seconds, self._state.first_rows = seconds, inputs.examples_in(batch)
        else:
            self._times.append(seconds)
        return logs

    def _tune(self, index: int) -> None:
        """Choose the runner for the remaining steps. If that fails, they run as written."""
        start, self._time_from_step = self._policy.clock(), UNLIMITED
        # What has no end in sight is expected to go on for as long again.
        steps = max((self._epoch_steps or index) * self._epochs_left - index, self._state.steps)
        if self.keras_step.transforms:
            steps = steps // (TRACED_STAGES + 1) + 1  # Each progressive stage has a step of its own.
        guard = Guard("searching the train step's settings", "This `fit` goes on as written.")
        with guard, self.declining("step"), charging(SEARCH):
            if (runner := self._choose_runner(steps)) is not None:
                runner.begin_epoch()  # It must forget the trials' epochs.
            self._runner = runner
        if guard.failed:
            self._decisions[:] = [declined("step", Refusal("failed", "the search failed"), self.call.place)]
        self._times.clear()
        self._batches.clear()
        self.search_seconds += self._policy.clock() - start

    def _choose_runner(self, steps: int) -> StepRunner | None:
        """Return the runner with the best settings for this many steps, or None if they stay as written."""
        model, arguments, known = self.call.model, self.call.arguments, self._state
        seconds, refusals = statistics.median(self._times), variants.refusals(model, arguments)
        facts = FitFacts(seconds, bool(model.jit_compile), self._data.kind == "arrays", refusals=refusals)
        if known.variants is None or known.variants.spec != self.keras_step.spec:
            known.variants, known.searched = StepVariants(model, self.keras_step, known.first_rows), False
        dataset, batches, first = self.keras_epochs.dataset, list(self._batches), known.first_step_seconds
        trials = StepTrials(
            known.variants, arguments, dataset, state.Snapshot(), batches, steps, seconds, first, in_fit=True
        )
        shapes = set(map(inputs.shapes_of, self._batches))
        has_new_shapes, known.shapes = not shapes <= known.shapes, known.shapes | shapes
        if known.searched:
            return self._resume(trials, facts, has_new_shapes)
        if not (names := self._worth_trying(facts, steps)):
            self._time_from_step = UNLIMITED if self._epoch_steps else 2 * known.steps
            return None
        known.searched, known.best, known.gains = True, StepSettings(), {}
        with self._undoing(trials):
            known.best = self._search(trials, facts, names)
            return None if known.best == StepSettings() else trials.runner(known.best, self.declining)

    @contextlib.contextmanager
    def _undoing(self, trials: StepTrials) -> Iterator[None]:
        """Take back all that trials do in the block."""
        with state.signals_deferred(), contextlib.ExitStack() as stack:
            stack.callback(trials.snapshot.rewind)
            # Only a precision runs the script's Python.
            if "precision" in self._settings.allow:
                stack.enter_context(state.attributes_kept(self.call.model))
                # An input reads ahead meanwhile. If it draws in Python, it must not repeat its draws.
                kind = self._data.kind
                if kind == "arrays" or (kind == "dataset" and datasets.ends_unnoticed(self._data.x)):
                    stack.enter_context(state.random_state_kept())
            yield

    def _resume(self, trials: StepTrials, facts: FitFacts, has_new_shapes: bool) -> StepRunner | None:
        """Return a runner with the settings that an earlier `fit` of this model has found."""
        known, best, arrays = self._state, self._state.best, None
        if "steps-per-execution" in facts.refusals:
            best = replace(best, steps_per_execution=1, arrays=False)
        if best == StepSettings():
            return None
        # For a new shape Keras may trace again, and so see what the script has changed since, such as a
        # layer's `trainable`. The step with another precision was traced for any size.
        if has_new_shapes and best.precision != "float32":
            try:
                with self._undoing(trials):
                    trials.check(replace(best, arrays=False))
            except Refusal:
                known.best, known.gains = StepSettings(), {}
                raise
        if best.arrays and facts.is_arrays and "arrays" not in facts.refusals:
            with self.declining("arrays"):
                arrays = trials.arrays
        return trials.variants.runner(best, trials.variants.single_step(best), arrays, self.declining)

    def _worth_trying(self, facts: FitFacts, steps: int) -> list[str]:
        """Return the moves whose trials the remaining steps are likely to repay, and decline the others."""
        self._decisions.clear()
        names: list[str] = []
        for name in moves.permitted(_TRIAL_COSTS, self._settings):
            if name == "arrays" and "steps-per-execution" not in names:
                continue
            traces, share = _TRIAL_COSTS[name]
            cost = _LEAST_TRIAL_SECONDS + traces * self._state.first_step_seconds
            groups = name in ("steps-per-execution", "arrays")
            at_stake = steps * (min(facts.step_seconds, _PYTHON_SECONDS) if groups else facts.step_seconds)
            with self.declining(name):
                if moves.apply(name, Plan(step=StepSettings(steps_per_execution=2)), facts) is None:
                    continue
                if cost > share * at_stake and self._policy.weighs_cost:
                    raise Refusal("short-job", f"the {cost:.0f} s of a trial are unlikely to be repaid")
                if cost > self._settings.budget:
                    raise Refusal("out-of-time", f"a trial would take about {cost:.0f} s; raise --budget")
                names.append(name)
        return names

    def _search(self, trials: StepTrials, facts: FitFacts, names: list[str]) -> StepSettings:
        """Return the best settings: those of an earlier run of this training, or else the trials' winners."""
        call, budget = self.call, Budget(self._settings.budget)
        training = identity.describe_training(call.model, call.arguments)
        transforms = [type(each).__name__ for each in self.keras_step.transforms]
        key = repr((identity.describe_machine(), training, self.keras_step.spec, names, *transforms))
        subject, search = _InFitSubject(trials, facts, "arrays" in names), Search(StepSettings(), budget)
        if (found := search.recall(key, [budget.seconds], trials.check)) is not None:
            search.resume(found)
        else:
            tried = engine.improve(subject, Plan(), moves.for_engine(names), budget)
            search.follow(tried, lambda plan: plan.step, lambda so_far: moves.decisions(so_far, Plan(), None))
            search.reach_the_end()
        result, (file, line) = search.finish(), file_and_line(call.place)
        self._decisions += [replace(decision, file=file, line=line) for decision in result.decisions]
        self._state.gains = {d.rewrite: d.gain for d in result.decisions if d.outcome == "kept" and d.gain}
        return result.choice


class _InFitSubject:
    """Gives `engine.improve` its candidates, and times them on data that is in memory."""

    def __init__(self, trials: StepTrials, facts: FitFacts, on_arrays: bool) -> None:
        self._trials, self._facts = trials, facts
        # Keras has taken batches of all these shapes, so no trial makes it trace.
        self._dataset = inputs.resident(trials.batches, trials.variants.spec)
        self._length: int | None = None
        with contextlib.suppress(Refusal):
            if on_arrays:
                self._dataset, self._length = trials.arrays.dataset, max(trials.arrays.full_batches, 1)

    def apply(self, move: str, version: Plan) -> Plan | None:
        return moves.apply(move, version, self._facts)

    def check(self, candidate: Plan) -> None:
        self._trials.check(candidate.step)

    def samplers(self, baseline: Plan, candidate: Plan) -> tuple[Sampler, Sampler]:
        return self._sampler(baseline.step), self._sampler(candidate.step)

    def _sampler(self, settings: StepSettings) -> Sampler:
        trials, runner = self._trials, self._trials.runner(settings)
        # Smaller groups make shorter samples, and err on the side of the step as written.
        runner.group = min(runner.group, max(int(_SAMPLE_SECONDS / trials.step_seconds), 4))
        stream = EpochStream(runner, self._dataset, self._length)
        compiling = trials.compile_seconds_per_step(settings)
        warm_up = 2 if inputs.has_steady_shapes(trials.variants.spec) else len(trials.batches)
        stream.seconds_per_step(0, warm_up)
        return lambda: stream.seconds_per_step(_SAMPLE_SECONDS) + compiling
