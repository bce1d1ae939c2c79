"""Word the trials and refusals of passes as the decisions of a report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tfspeed.compiler.compile import AppliedPass, CompiledPipeline
from tfspeed.experiment.decisions import declined, kept_with, of_trial
from tfspeed.experiment.engine import Trial
from tfspeed.place import Place
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision


def decisions_of(
    trials: Sequence[Trial[CompiledPipeline]],
    refusals: Mapping[str, Sequence[Refusal]],
    earlier_steps: int = 0,
) -> tuple[Decision, ...]:
    """Return one decision for each rewrite that was tried on top of the earlier steps, then the refusals."""
    tried: dict[str, Decision] = {}
    for trial in trials:
        for decision in list(_for_each_pass(trial, tried, earlier_steps)):
            # A pass that was kept may be tried again on what a later one has made.
            if (
                decision.outcome == "kept"
                or decision.rewrite not in tried
                or tried[decision.rewrite].outcome != "kept"
            ):
                tried[decision.rewrite] = decision
    refused = (declined(name, refusal) for name, group in refusals.items() for refusal in group)
    # Two passes often decline a map for one reason.
    return (*tried.values(), *{(d.code, d.reason, d.file, d.line): d for d in refused}.values())


def _for_each_pass(
    trial: Trial[CompiledPipeline], earlier: Mapping[str, Decision], start: int
) -> Iterator[Decision]:
    steps = trial.candidate.steps[start:] if trial.candidate else (AppliedPass(trial.move),)
    own = steps[-1]
    decision = of_trial(trial, _summary(own), _place(own))
    beneath = [step for step in steps[:-1] if step.end == own.end]
    if trial.kept:
        for step in beneath:
            if step.name not in earlier or earlier[step.name].outcome != "kept":
                together = f"; it pays together with {own.name}" if trial.comparison.gain else ""
                yield kept_with(step.name, _summary(step) + together, _place(step), trial.code)
    elif unreported := [step.name for step in beneath if step.name not in earlier]:
        decision = replace(decision, reason=f"{decision.reason}; it was tried with {', '.join(unreported)}")
    yield decision


def _summary(step: AppliedPass) -> str:
    return "; ".join(dict.fromkeys(rewrite.summary for rewrite in step.rewrites))


def _place(step: AppliedPass) -> Place | None:
    return next((rewrite.place for rewrite in step.rewrites if rewrite.place), None)
