"""Search a training's settings within a budget: the step's and the process's, then recipes.

Imports no TensorFlow, so that the process that leads the trials holds none of an accelerator's memory.
"""

import contextlib
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from tfspeed.experiment import engine
from tfspeed.experiment.budget import Budget, OutOfTime
from tfspeed.experiment.engine import Rejected, Sampler, Trial
from tfspeed.experiment.statistics import Comparison
from tfspeed.pipeline.settings import Settings
from tfspeed.report.record import Bottleneck, Decision, Part, Report
from tfspeed.report.training import Stage, Training
from tfspeed.training import moves
from tfspeed.training.job import Ask, Job, Source
from tfspeed.training.plan import Measured, Plan, Process, Recipe, Step
from tfspeed.training.recipes import Recipes
from tfspeed.training.target import Wish

# Of the budget that is left once the script has started: with recipes to come, and without.
_SHARE_FOR_SETTINGS = {True: 0.15, False: 0.55}
_LEAST_ROUNDS, _MOST_ROUNDS, _SHARE_FOR_ROUNDS = 2, 9, 0.02
_STEPS_IF_UNKNOWN = 1000
_PROMISING_GAIN = 1.08


@dataclass
class Search:
    """`plan` and `report` give the best so far, also after an interruption."""

    ask: Ask
    job: Job
    settings: Settings
    budget: Budget
    wish: Wish = Wish()  # noqa: RUF009  It is frozen.
    tell: Callable[[Decision], None] = lambda _: None
    _best: Plan = field(init=False)
    _decisions: list[Decision] = field(default_factory=list)
    _step_seconds: dict[str, float] = field(default_factory=dict)  # by the field of Measured, and "ceiling"
    _recipes: Recipes | None = None
    _confirmed: bool = False

    def __post_init__(self) -> None:
        self._best = Plan(tuned_for=self.job.origin)
        step = self._step_seconds["as_written"] = self.job.facts.step_seconds
        # Until the stages are measured, the slower of the step and its input is taken to set the pace.
        for record in self.job.pipelines if self.job.rewritten else ():
            if record.use == "fit" and record.seconds_before and record.seconds_after:
                self._step_seconds = {
                    "as_written": max(step, record.seconds_before),
                    "input": max(step, record.seconds_after),
                }

    def run(self) -> None:
        with_recipes = "recipe" in self.settings.allow
        names = [name for name in moves.NAMES if name not in self.settings.skip]
        if "precision" not in self.settings.allow:
            names = [name for name in names if name not in moves.OF_PRECISION]
        # On many cores, fewer threads still may be better.
        names += ["intra-op-threads"] * ("intra-op-threads" in names and self.job.facts.cores >= 8)
        for_settings = Budget(self.budget.left)
        for_settings.aim_for(_SHARE_FOR_SETTINGS[with_recipes] * self.budget.left)
        self._follow(engine.improve(self, self._best, moves.moves(names), for_settings))
        if for_settings.has_room:
            self._follow(engine.improve(self, self._best, moves.moves(self._promising()), for_settings))
        with self._declining("together"):
            self._measure_together()
        if with_recipes:
            with self._declining("recipe"):
                seconds = self._measured().waterfall()[-1][1]
                self._recipes = Recipes(self.ask, self.job, self._best, self.wish, self.budget, seconds)
                self._follow(self._recipes.trials())

    def _promising(self) -> list[str]:
        """Moves whose gain a spell of noise may have hidden."""
        names = [
            d.rewrite for d in self._decisions if d.code == "inconclusive" and (d.gain or 0) > _PROMISING_GAIN
        ]
        return ["steps-per-execution"] * ("arrays" in names) + names

    @contextlib.contextmanager
    def _declining(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Rejected, OutOfTime) as refusal:
            why = (refusal.code, str(refusal)) if isinstance(refusal, Rejected) else moves.OUT_OF_TIME
            self._note([moves.decision(name, "declined", why, self.job.place)])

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
                self.tell(decision)

    def _estimate(self, trial: Trial[Plan]) -> None:
        """Stands until the winners are measured together."""
        if not self._confirmed and self._best.recipe == Recipe():
            self._step_seconds.setdefault("step_settings", list(self._step_seconds.values())[-1])
            self._step_seconds["step_settings"] /= trial.comparison.gain or 1

    def apply(self, move: str, version: Plan) -> Plan | None:
        return moves.apply(move, version, self.job.facts)

    def check(self, candidate: Plan) -> None:
        self.ask(candidate.process, "check", candidate.step)

    def samplers(self, baseline: Plan, candidate: Plan) -> tuple[Sampler, Sampler]:
        return self._sampler(baseline.process, baseline.step), self._sampler(
            candidate.process, candidate.step
        )

    def _sampler(self, process: Process, step: Step, source: Source = "real") -> Sampler:
        return lambda: self.ask(process, "sample", step, source)

    def _measure_together(self) -> None:
        """Time each stage of the waterfall in turns. The winners stay only if they still win."""
        process, step = self._best.process, self._best.step
        exact = replace(step, precision="float32")
        stages = {"as_written": self._sampler(Process(), Step(), "written")}
        if self.job.rewritten:
            stages["input"] = self._sampler(Process(), Step())
        plain = list(stages)[-1]
        if (process, exact) != (Process(), Step()):
            stages["step_settings"] = self._sampler(process, exact)
        if step != exact:
            stages["precision"] = self._sampler(process, step)
        tuned = list(stages)[-1]
        if not step.arrays:  # which are in memory already
            stages["ceiling"] = self._sampler(process, step, "resident")
        times = self._in_turns(stages)
        self._step_seconds = {name: statistics.median(samples) for name, samples in times.items()}
        if "ceiling" in times:
            # Neighbouring samples share the machine's drift.
            shares = (ceiling / real for ceiling, real in zip(times["ceiling"], times[tuned], strict=True))
            self._step_seconds["ceiling"] = statistics.median(shares) * self._step_seconds[tuned]
        self._confirmed = True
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
        decision = moves.decision("together", "rejected" if refuted else "kept", why, self.job.place)
        self._note([moves.with_times(decision, comparison)])
        if refuted:
            self._best = Plan(tuned_for=self.job.origin)
            self._step_seconds = {name: self._step_seconds[name] for name in ("as_written", plain)}

    def _in_turns(self, samplers: dict[str, Sampler]) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {name: [] for name in samplers}
        enough = self.budget.spent + _SHARE_FOR_ROUNDS * self.budget.seconds
        for number in range(_MOST_ROUNDS):
            start = self.budget.spent
            try:
                taken = {name: samplers[name]() for name in (reversed(samplers) if number % 2 else samplers)}
            except OutOfTime:
                if not number:
                    raise
                break
            for name, seconds in taken.items():
                times[name].append(seconds)
            hurried = (
                "recipe" in self.settings.allow and self.budget.spent > enough and number >= _LEAST_ROUNDS
            )
            if hurried or self.budget.left < self.budget.spent - start:
                break
        return times

    def _measured(self) -> Measured:
        job, steps = self.job, self.job.steps or _STEPS_IF_UNKNOWN
        each = {name: seconds for name, seconds in self._step_seconds.items() if name != "ceiling"}
        times = {name: job.first_step_seconds + steps * seconds for name, seconds in each.items()}
        if job.caches:
            # The first epoch fills the cache, at the pace of the pipeline as written.
            times = {
                n: t + job.origin.batches * max(each["as_written"] - each[n], 0) for n, t in times.items()
            }
        if self._recipes is not None:
            # A whole training also validates, and is the better measure.
            whole, steps_alone = self._recipes.seconds(Recipe()), list(times.values())[-1]
            times = {n: whole + (t - steps_alone) * min(whole / steps_alone, 1) for n, t in times.items()}
            if self._best.recipe != Recipe():
                times["recipe"] = self._recipes.seconds(self._best.recipe)
        return Measured(
            **{name: float(f"{t:.4g}") for name, t in times.items()}, tuning=round(self.budget.spent, 1)
        )

    def plan(self) -> Plan:
        measured = self._measured()
        # Times for a made-up number of steps would be taken for the training's.
        return replace(self._best, measured=measured if self.job.steps else Measured(tuning=measured.tuning))

    def report(self, plan: Plan, path: str | None, price: float | None) -> Report:
        waterfall = tuple(Stage(*stage) for stage in self._measured().waterfall())
        part = Training(
            self.job.origin.machine,
            waterfall,
            self._basis(),
            plan.changes(),
            path,
            waterfall[-1].seconds if self.job.steps else None,
            plan.measured.tuning,
        )
        *_, (_, tuned) = ((n, t) for n, t in self._step_seconds.items() if n != "ceiling")
        if ceiling := self._step_seconds.get("ceiling"):
            part = replace(
                part, examples_per_second=self.job.batch_size / tuned, share_of_ceiling=ceiling / tuned
            )
        sweeps: list[Part] = []
        if (recipes := self._recipes) is not None and (target := recipes.target) is not None:
            runs = recipes.runs[plan.recipe] if plan.recipe != Recipe() else []
            reached = tuple(run.final[target.metric] for run in runs)
            part = replace(part, metric=target.metric, target=target.value, reached=reached)
            used = recipes.rate_sweeps.get((plan.recipe.batch_size, plan.recipe.optimizer))
            sweeps += filter(None, [recipes.batch_sweep, used])
        part = part.accounted(price)
        if not self.job.steps:
            part = replace(part, repaid_after_runs=None, cost_as_written=None)
        return Report(self.job.pipelines, self._bottleneck(), (), tuple(self._decisions), (part, *sweeps))

    def _basis(self) -> str:
        if not self.job.steps:
            return f"For {_STEPS_IF_UNKNOWN:,} steps, since the input's length is not known."
        if not self._confirmed:
            return "Estimated from the step and the input, each timed alone, since the search was cut short."
        if self._recipes is not None and self._recipes.runs.get(Recipe()):
            return (
                "Whole trainings with their validation. The earlier stages add their slower steps to those."
            )
        return f"From the time of a step, for {self.job.steps:,} steps, with tracing and without validation."

    def _bottleneck(self) -> Bottleneck | None:
        if not self._confirmed:
            return None
        share = self.job.facts.step_seconds / self._step_seconds["as_written"]
        return "model" if share > 0.75 else "balanced" if share > 0.5 else "input"
