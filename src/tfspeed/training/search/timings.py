"""Add a search's timings up to the waterfall and the report. Imports no TensorFlow."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tfspeed.experiment.budget import Budget
from tfspeed.report.entries import Bottleneck, Decision, Part
from tfspeed.report.parts.training import Training, WaterfallStage
from tfspeed.report.record import Report
from tfspeed.training.plan.settings import MeasuredTimes, Plan, Recipe
from tfspeed.training.search.job import TuningJob
from tfspeed.training.search.recipe_search import RecipeSearch

_STEPS_IF_UNKNOWN = 1000


@dataclass
class SearchTimings:
    job: TuningJob
    budget: Budget
    step_seconds: dict[str, float] = field(default_factory=dict)  # by a field of MeasuredTimes, and "ceiling"
    recipes: RecipeSearch | None = None
    confirmed: bool = False  # the stages have been timed in turns

    def __post_init__(self) -> None:
        step = self.step_seconds["as_written"] = self.job.facts.step_seconds
        # Until the stages are measured, the slower of the step and its input is taken to set the pace.
        for record in self.job.pipelines if self.job.rewritten else ():
            if record.use == "fit" and record.seconds_before and record.seconds_after:
                self.step_seconds = {
                    "as_written": max(step, record.seconds_before),
                    "input": max(step, record.seconds_after),
                }

    def measured(self, recipe: Recipe) -> MeasuredTimes:
        job, steps = self.job, self.job.steps or _STEPS_IF_UNKNOWN
        each = {name: seconds for name, seconds in self.step_seconds.items() if name != "ceiling"}
        times = {name: job.first_step_seconds + steps * seconds for name, seconds in each.items()}
        if job.caches:
            # The first epoch fills the cache, at the pace of the pipeline as written.
            times = {
                n: t + job.origin.batches * max(each["as_written"] - each[n], 0) for n, t in times.items()
            }
        if self.recipes is not None:
            # A whole training also validates, and is the better measure.
            whole, steps_alone = self.recipes.seconds(Recipe()), list(times.values())[-1]
            times = {n: whole + (t - steps_alone) * min(whole / steps_alone, 1) for n, t in times.items()}
            if recipe != Recipe():
                times["recipe"] = self.recipes.seconds(recipe)
        return MeasuredTimes(
            **{name: float(f"{t:.4g}") for name, t in times.items()}, tuning=round(self.budget.spent, 1)
        )

    def plan(self, best: Plan) -> Plan:
        measured = self.measured(best.recipe)
        # Times for a made-up number of steps would be taken for the training's.
        return replace(best, measured=measured if self.job.steps else MeasuredTimes(tuning=measured.tuning))

    def report(
        self, plan: Plan, decisions: Iterable[Decision], path: str | None, price: float | None
    ) -> Report:
        waterfall = tuple(WaterfallStage(*stage) for stage in self.measured(plan.recipe).waterfall())
        part = Training(
            self.job.origin.machine,
            waterfall,
            self._basis(),
            plan.changes(),
            path,
            waterfall[-1].seconds if self.job.steps else None,
            plan.measured.tuning,
        )
        *_, (_, tuned) = ((n, t) for n, t in self.step_seconds.items() if n != "ceiling")
        if ceiling := self.step_seconds.get("ceiling"):
            part = replace(
                part, examples_per_second=self.job.origin.batch_size / tuned, share_of_ceiling=ceiling / tuned
            )
        sweeps: list[Part] = []
        if (recipes := self.recipes) is not None and (target := recipes.target) is not None:
            runs = recipes.runs[plan.recipe] if plan.recipe != Recipe() else []
            reached = tuple(run.final[target.metric] for run in runs)
            part = replace(part, metric=target.metric, target=target.value, reached=reached)
            used = recipes.rate_sweeps.get((plan.recipe.batch_size, plan.recipe.optimizer))
            sweeps += filter(None, [recipes.batch_sweep, used])
        part = part.accounted(price)
        if not self.job.steps:
            part = replace(part, repaid_after_runs=None, cost_as_written=None)
        return Report(self.job.pipelines, self._bottleneck(), (), tuple(decisions), (part, *sweeps))

    def _basis(self) -> str:
        if not self.job.steps:
            return f"For {_STEPS_IF_UNKNOWN:,} steps, since the input's length is not known."
        if not self.confirmed:
            return "Estimated from the step and the input, each timed alone, since the search was cut short."
        if self.recipes is not None and self.recipes.runs.get(Recipe()):
            return (
                "Whole trainings with their validation. The earlier stages add their slower steps to those."
            )
        return f"From the time of a step, for {self.job.steps:,} steps, with tracing and without validation."

    def _bottleneck(self) -> Bottleneck | None:
        if not self.confirmed:
            return None
        share = self.job.facts.step_seconds / self.step_seconds["as_written"]
        return "model" if share > 0.75 else "balanced" if share > 0.5 else "input"
