"""Word a search's trials and refusals as the decisions of a report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tfspeed.autotune.segment import AppliedPass, Version
from tfspeed.experiment.decisions import of_trial
from tfspeed.experiment.engine import Trial
from tfspeed.place import Place
from tfspeed.refusal import Refusal
from tfspeed.report.record import Decision


def at(place: Place | None) -> dict[str, Any]:
    return {"file": place.file, "line": place.line} if place else {}


def out_of_time(seconds: float) -> Decision:
    return Decision(
        "all", "declined", "out-of-time", f"the search stopped after {seconds:.1f} s, with more to try"
    )


def short_job(seconds: float) -> Decision:
    reason = f"the input takes about {seconds:.1f} s in all, too little to repay more searching"
    return Decision("all", "declined", "short-job", reason)


def of(trials: Sequence[Trial[Version]], refusals: Mapping[str, Sequence[Refusal]]) -> tuple[Decision, ...]:
    """One decision for each rewrite that was tried, then the refusals."""
    tried: dict[str, Decision] = {}
    for trial in trials:
        tried.update((decision.rewrite, decision) for decision in _of_steps(trial, tried))
    declined = (
        Decision(name, "declined", refusal.code, refusal.reason, **at(refusal.place))
        for name, group in refusals.items()
        for refusal in group
    )
    # Two passes often decline a map for one reason.
    return (*tried.values(), *{(d.code, d.reason, d.file, d.line): d for d in declined}.values())


def _of_steps(trial: Trial[Version], earlier: Mapping[str, Decision]) -> Iterator[Decision]:
    steps = trial.candidate.steps if trial.candidate else (AppliedPass(trial.move, None),)
    own = steps[-1]
    decision = replace(of_trial(trial, _summary(own)), **_place(own))
    beneath = [step for step in steps[:-1] if step.end == own.end]
    if trial.kept:
        for step in beneath:
            if step.name not in earlier or earlier[step.name].outcome != "kept":
                reason = f"{_summary(step)}; it pays together with {own.name}"
                yield Decision(step.name, "kept", "faster", reason, **_place(step))
    elif unreported := [step.name for step in beneath if step.name not in earlier]:
        decision = replace(decision, reason=f"{decision.reason}; it was tried with {', '.join(unreported)}")
    yield decision


def _summary(step: AppliedPass) -> str:
    return "; ".join(dict.fromkeys(rewrite.summary for rewrite in step.rewrites))


def _place(step: AppliedPass) -> dict[str, Any]:
    return at(next((rewrite.place for rewrite in step.rewrites if rewrite.place), None))
