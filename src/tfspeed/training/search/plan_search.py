"""Search a training's settings within a budget: the step's and the process's, then recipes.

Imports no TensorFlow, so that the process that leads the trials holds none of an accelerator's memory.
"""

import contextlib
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from tfspeed.experiment import engine
from tfspeed.experiment.budget import Budget, OutOfTime
from tfspeed.experiment.decisions import REASONS, declined, with_times
from tfspeed.experiment.engine import Trial
from tfspeed.experiment.policy import Sampler
from tfspeed.experiment.statistics import Comparison
from tfspeed.place import file_and_line
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision
from tfspeed.report.record import Report
from tfspeed.settings import Settings
from tfspeed.training.plan.settings import Plan, Process, Recipe, StepSettings
from tfspeed.training.recipes.target import TargetRequest
from tfspeed.training.search import moves
from tfspeed.training.search.job import InputVersion, RunTrial, TuningJob
from tfspeed.training.search.recipe_search import RecipeSearch
from tfspeed.training.search.timings import SearchTimings

# Of the budget that is left once the script has started: with recipes to come, and without.
_SHARE_FOR_SETTINGS = {True: 0.15, False: 0.55}
_LEAST_ROUNDS, _MOST_ROUNDS, _SHARE_FOR_ROUNDS = 2, 9, 0.02
_PROMISING_GAIN = 1.08


@dataclass
class PlanSearch:
    """Searches for a plan. `plan` and `report` give the best so far, also after an interruption."""

    run_trial: RunTrial
    job: TuningJob
    settings: Settings
    budget: Budget
    request: TargetRequest = TargetRequest()  # noqa: RUF009  It is frozen.
    on_decision: Callable[[Decision], None] = lambda _: None
    _best: Plan = field(init=False)
    _decisions: list[Decision] = field(default_factory=list)
    _timings: SearchTimings = field(init=False)

    def __post_init__(self) -> None:
        self._best, self._timings = Plan(tuned_for=self.job.origin), SearchTimings(self.job, self.budget)

    def run(self) -> None:
        with_recipes = "recipe" in self.settings.allow
        names = moves.permitted(moves.NAMES, self.settings)
        # On many cores, fewer threads still may be better.
        names += ["intra-op-threads"] * ("intra-op-threads" in names and self.job.facts.cores >= 8)
        for_settings = Budget(self.budget.left)
        for_settings.aim_for(_SHARE_FOR_SETTINGS[with_recipes] * self.budget.left)
        self._follow(engine.improve(self, self._best, moves.for_engine(names), for_settings))
        if for_settings.has_room:
            self._follow(engine.improve(self, self._best, moves.for_engine(self._promising()), for_settings))
        with self._declining("together"):
            self._measure_together()
        if with_recipes:
            with self._declining("recipe"):
                seconds = self._timings.measured(self._best.recipe).waterfall()[-1][1]
                self._timings.recipes = RecipeSearch(
                    self.run_trial, self.job, self._best, self.request, self.budget, seconds
                )
                self._follow(self._timings.recipes.trials())

    def _promising(self) -> list[str]:
        """Return the moves whose gain a spell of noise may have hidden."""
        names = [
            d.rewrite for d in self._decisions if d.code == "inconclusive" and (d.gain or 0) > _PROMISING_GAIN
        ]
        return ["steps-per-execution"] * ("arrays" in names) + names

    @contextlib.contextmanager
    def _declining(self, name: str) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self._note([declined(name, refusal, self.job.place)])
        except OutOfTime:
            self._note([declined(name, Refusal("out-of-time", REASONS["out-of-time"]), self.job.place)])

    def _follow(self, trials: Iterable[Trial[Plan]]) -> None:
        for trial in trials:
            decisions = list(moves.decisions([trial], self._best, self.job.place))
            if trial.kept and trial.candidate is not None:
                self._best = trial.candidate
                self._estimate(trial)
            self._note(decisions)

    def _note(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions:
            if decision not in self._decisions:
                self._decisions.append(decision)
                self.on_decision(decision)

    def _estimate(self, trial: Trial[Plan]) -> None:
        """Estimate the step's time after a kept trial, until the winners are measured together."""
        if not self._timings.confirmed and self._best.recipe == Recipe():
            seconds = self._timings.step_seconds
            seconds["step_settings"] = list(seconds.values())[-1] / (trial.comparison.gain or 1)

    def apply(self, move: str, version: Plan) -> Plan | None:
        return moves.apply(move, version, self.job.facts)

    def check(self, candidate: Plan) -> None:
        self.run_trial(candidate.process, "check", candidate.step)

    def samplers(self, baseline: Plan, candidate: Plan) -> tuple[Sampler, Sampler]:
        old, new = (self._sampler(plan.process, plan.step) for plan in (baseline, candidate))
        return old, new

    def _sampler(self, process: Process, step: StepSettings, source: InputVersion = "real") -> Sampler:
        return lambda: self.run_trial(process, "sample", step, source)

    def _measure_together(self) -> None:
        """Time each stage of the waterfall in turns. The winners stay only if they still win."""
        process, step = self._best.process, self._best.step
        exact = replace(step, precision="float32")
        stages = {"as_written": self._sampler(Process(), StepSettings(), "written")}
        if self.job.rewritten:
            stages["input"] = self._sampler(Process(), StepSettings())
        plain = list(stages)[-1]
        if (process, exact) != (Process(), StepSettings()):
            stages["step_settings"] = self._sampler(process, exact)
        if step != exact:
            stages["precision"] = self._sampler(process, step)
        tuned = list(stages)[-1]
        if not step.arrays:  # which are in memory already
            stages["ceiling"] = self._sampler(process, step, "resident")
        times = self._in_turns(stages)
        seconds = {name: statistics.median(samples) for name, samples in times.items()}
        if "ceiling" in times:
            # Neighbouring samples share the machine's drift.
            shares = (ceiling / real for ceiling, real in zip(times["ceiling"], times[tuned], strict=True))
            seconds["ceiling"] = statistics.median(shares) * seconds[tuned]
        self._timings.step_seconds, self._timings.confirmed = seconds, True
        if tuned == plain:
            return
        comparison = Comparison(tuple(times[plain]), tuple(times[tuned]))
        refuted = comparison.verdict == "not-faster" or (comparison.gain or 1) <= 1
        if refuted:
            why = "not-faster", "they measured no faster"
        elif comparison.verdict == "faster":
            why = "faster", "the winners, measured again"
        else:
            why = "inconclusive", "each had measured faster, and these few turns did not refute it"
        decision = Decision(
            "together", "rejected" if refuted else "kept", *why, *file_and_line(self.job.place)
        )
        self._note([with_times(decision, comparison)])
        if refuted:
            self._best = Plan(tuned_for=self.job.origin)
            self._timings.step_seconds = {name: seconds[name] for name in ("as_written", plain)}

    def _in_turns(self, samplers: dict[str, Sampler]) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {name: [] for name in samplers}
        enough = self.budget.spent + _SHARE_FOR_ROUNDS * self.budget.seconds
        turns = engine.rounds(list(samplers.values()))
        for number in range(_MOST_ROUNDS):
            start = self.budget.spent
            try:
                taken = next(turns)
            except OutOfTime:
                if not number:
                    raise
                break
            for name, seconds in zip(samplers, taken, strict=True):
                times[name].append(seconds)
            hurried = (
                "recipe" in self.settings.allow and self.budget.spent > enough and number >= _LEAST_ROUNDS
            )
            if hurried or self.budget.left < self.budget.spent - start:
                break
        return times

    def plan(self) -> Plan:
        return self._timings.plan(self._best)

    def report(self, plan: Plan, path: str | None, price: float | None) -> Report:
        return self._timings.report(plan, self._decisions, path, price)
