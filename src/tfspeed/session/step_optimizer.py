"""Speed up the train step under `tfspeed run`. Imports no TensorFlow."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tfspeed.adapters.calls import ModelCall, Proceed, epochs_of
from tfspeed.experiment import policy
from tfspeed.experiment.decisions import declined
from tfspeed.messages import say
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision
from tfspeed.report.parts.training import Training, WaterfallStage, checked_price
from tfspeed.report.record import Report
from tfspeed.report.units import duration
from tfspeed.session.participant import Participant
from tfspeed.settings import Settings
from tfspeed.training.plan import plan_file
from tfspeed.training.plan.settings import Plan
from tfspeed.training.search import moves

_TURN_STEPS = 16  # The tuner times this many before it changes anything.
_NEEDS_TUNING = (
    "a recipe is judged by whole trainings: run `tfspeed tune --allow recipe SCRIPT`, then use --plan"
)


@dataclass(eq=False)
class StepOptimizer(Participant):
    """Hands each `fit` to an `InFitTuner`, or the first to a `PlannedFit` if there is a plan.

    Create it before TensorFlow is imported, since it applies the plan's settings for the process.
    """

    ACTIVITY = "tuning the train step"
    CONSEQUENCE = "From here on, the script's steps run as written."

    settings: Settings
    plan_path: Path | None = None
    price: float | None = None
    plan: Plan | None = field(default=None, init=False)
    _decisions: dict[object, Decision] = field(default_factory=dict)
    _machine: str | None = None
    _seconds: float = 0.0
    _search_seconds: float = 0.0
    _saved: dict[str, float] = field(default_factory=dict)  # seconds, by the stage of the waterfall
    _as_planned: bool = True

    def __post_init__(self) -> None:
        """Raise ValueError for a faulty plan or price."""
        checked_price(self.price)
        if self.plan_path is not None:
            self.plan = moves.without(plan_file.read(self.plan_path), self.settings.skip)
            self.plan.process.apply()

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        if call.method != "fit":
            return proceed(call)
        from tfspeed.training import callbacks
        from tfspeed.training.search import identity

        clock, planned = policy.current().clock, self.plan is not None and call.number == 0
        start = clock()
        try:
            callbacks.require_usual_fit(call.model, call.arguments)
            # Timing one step of the script's own groups takes a new trace, in which seeded draws restart.
            if call.model.steps_per_execution != 1 and not (planned or "precision" in self.settings.allow):
                raise callbacks.own_grouping(call.model)
        except Refusal as refusal:
            self._note([declined("step", refusal, call.place)], call)
            train = None
        else:
            train = self._fit_by_plan if planned else None if _is_one_turn(call) else self._fit_and_tune
        if "recipe" in self.settings.allow and self.plan is None and call.number == 0:
            say(_NEEDS_TUNING)
            self._note([declined("recipe", Refusal("needs-tuning", _NEEDS_TUNING), call.place)], call)
        try:
            return proceed(call) if train is None else train(call, proceed)
        finally:
            self._seconds += clock() - start
            self._machine = self._machine or identity.describe_machine()

    def _note(self, decisions: list[Decision], call: ModelCall) -> None:
        """Keep the decisions for the report. In a planned `fit`, each names a setting that is left out."""
        for decision in decisions:
            if self.plan is not None and call.number == 0:
                self._as_planned = False
                say(f"the plan's {decision.rewrite} is left out: {decision.reason}")
            self._decisions[decision.rewrite, decision.file, decision.line] = decision

    def _fit_by_plan(self, call: ModelCall, proceed: Proceed) -> Any:
        from tfspeed.training.planned_fit import PlannedFit
        from tfspeed.training.search import identity

        assert self.plan is not None
        now = {
            "machine": identity.describe_machine(),
            "model": identity.describe_training(call.model, call.arguments),
        }
        for name, found in now.items():
            if (expected := getattr(self.plan.tuned_for, name)) not in ("", found):
                self._as_planned = False
                say(f"warning: the plan was tuned for another {name} ({expected}), not for this ({found})")
        return PlannedFit(call, self.plan, lambda decision: self._note([decision], call)).fit(proceed)

    def _fit_and_tune(self, call: ModelCall, proceed: Proceed) -> Any:
        from tfspeed.training.search.in_fit import InFitTuner

        tuner = InFitTuner(call, self.settings)
        try:
            return tuner.fit(proceed)
        finally:
            self._note(tuner.decisions(), call)
            self._search_seconds += tuner.search_seconds
            for stage, seconds in tuner.seconds_saved():
                self._saved[stage] = self._saved.get(stage, 0.0) + seconds

    def contribute(self, report: Report) -> Report:
        if self._machine is None:
            if self.plan is not None:
                say("warning: the script called no `fit`, so only the plan's [process] was applied")
            return report
        part = Training(self._machine, seconds=self._seconds)
        if self.plan is not None:
            part = replace(part, plan=str(self.plan_path), changes=self.plan.changes())
            if self._as_planned:
                part = replace(
                    part,
                    waterfall=tuple(WaterfallStage(*stage) for stage in self.plan.measured.waterfall()),
                    basis=f"As measured by the tuning. This run trained for {duration(self._seconds)}.",
                    tuning_seconds=self.plan.measured.tuning or None,
                )
        elif self._saved:
            basis = "The last is measured, with the search. The others are estimated from the trials."
            waterfall = self._estimated_waterfall(report)
            part = replace(part, waterfall=waterfall, basis=basis, tuning_seconds=self._search_seconds)
        parts = [part.accounted(self.price)] if self.plan or self._saved or self.price is not None else []
        return report.adding(*parts, decisions=self._decisions.values())

    def _estimated_waterfall(self, report: Report) -> tuple[WaterfallStage, ...]:
        left = self._seconds - self._search_seconds + sum(self._saved.values())
        # As written, the training cannot have been faster than its input alone.
        reading = sum((r.elements or 0) * (r.seconds_before or 0) for r in report.pipelines if r.use == "fit")
        stages = [WaterfallStage("as written", max(reading, left))]
        if reading > left:
            stages.append(WaterfallStage("input", left))
        left += self._search_seconds
        for name in ("step settings", "precision"):
            if name in self._saved:
                stages.append(WaterfallStage(name, left := left - self._saved[name]))
        return tuple(stages)


def _is_one_turn(call: ModelCall) -> bool:
    """Return whether this is a later `fit` on small arrays, which would end before its steps were timed."""
    from tfspeed.adapters.small_arrays import count_batches

    # The tuner must see a model's first step, to learn what Keras traces it for.
    batches = None if call.model.train_function is None else count_batches(call)
    return batches is not None and batches * epochs_of(call.arguments) <= _TURN_STEPS
