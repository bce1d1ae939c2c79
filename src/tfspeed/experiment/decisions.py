"""Word a trial as a decision of the report."""

from dataclasses import replace
from typing import Any

from tfspeed.experiment.engine import Trial
from tfspeed.experiment.statistics import Comparison
from tfspeed.report.record import Decision

REASONS = {
    "not-faster": "it measured no faster",
    "inconclusive": "its gain did not clear the noise",
    "out-of-time": "the budget ran out",
}


def of_trial(trial: Trial[Any], summary: str) -> Decision:
    """`summary` says what the move does, and is the reason if it is kept."""
    reason = summary if trial.kept else trial.reason or REASONS.get(trial.code, "")
    decision = Decision(trial.move, "kept" if trial.kept else "rejected", trial.code, reason)
    return with_times(decision, trial.comparison)


def with_times(made: Decision, times: Comparison) -> Decision:
    return replace(made, gain=times.gain, baseline_seconds=times.baseline, candidate_seconds=times.candidate)
