"""Tell whether the steps still to come repay a setting of the train step. Imports no TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfspeed.experiment.search import Search
from tfspeed.experiment.statistics import WORTHWHILE_GAIN
from tfspeed.plan.settings import StepSettings
from tfspeed.refusal import Refusal
from tfspeed.report.units import duration
from tfspeed.training.search.turns import Turns

# These only remove work: the least seconds that each spares a step that is already called directly.
EXACT_SAVINGS = {"steps-per-execution": 0.0002, "arrays": 0.0002}
# What it costs to set each up, in first steps as written, which hold a trace and its compiling.
SETUP_IN_TRACES = {
    "steps-per-execution": 0.6,
    "arrays": 0.2,
    "precision-bfloat16": 3.0,
    "precision-float16": 3.0,
    "xla": 5.0,
}
# The share of the training that may go on a trial which turns out to gain nothing.
_SHARE_FOR_A_TRIAL = {
    "steps-per-execution": 0.05,
    "precision-bfloat16": 0.15,
    "precision-float16": 0.15,
    "xla": 0.025,
}
_TURNS_SECONDS = 0.5
_HOPED_FOR_GAIN = 1.5
# A script may stop long before its last epoch, so a plan counts for at most this many times what has run.
_MOST_TIMES_AS_LONG = 10
_MARGIN = 1.25


class MoveSet(NamedTuple):
    """The moves that a framework has inside a `fit`."""

    names: Sequence[str]
    exact: Mapping[str, float]  # those that need no turns, as in EXACT_SAVINGS


ON_TENSORFLOW = MoveSet(tuple(SETUP_IN_TRACES), EXACT_SAVINGS)
# A group copies its batches, and XLA may run a loop's ops more slowly, so there groups take turns too.
ON_JAX = MoveSet(("precision-bfloat16", "precision-float16", "steps-per-execution"), {})


@dataclass
class ModelForm:
    """What a process has learned from all its models of one form, such as the trials of a sweep."""

    seconds: float = 0.0  # that their steps have taken
    stopped_after: int | None = None  # the steps of the last `fit`, if it ended before its last epoch
    setup_seconds: dict[str, float] = field(default_factory=dict)  # by move, as last measured
    turns: dict[str, Turns] = field(default_factory=dict)  # by move, those that have not ended
    search: Search[StepSettings] | None = None  # holds the decisions of trials, also of an earlier run's


@dataclass
class TuningState:
    """What has been traced for one compiled model. Later calls of its `fit` go on from here."""

    first_step_seconds: float = 0.0  # with Keras's trace
    seconds_traced_ahead: float = 0.0  # where that trace was made before the step, to look for frozen layers
    first_rows: int | None = None  # Keras's first trace is for batches of this size
    steps: int = 0
    fits: int = 0
    variants: Any = None  # a `StepVariants`, or its like on JAX
    built: set[str] = field(default_factory=set)  # the moves for which `variants` holds all that is needed
    shapes: set[str] = field(default_factory=set)  # of the batches that were watched


def require_repaid(setup: float, saved: float) -> None:
    """Raise Refusal unless one model's own steps save clearly more than its set-up takes."""
    if setup * _MARGIN > saved:
        gain = duration(saved) if saved > 0 else "nothing"
        raise Refusal("short-job", f"it takes about {duration(setup)} to set up, and would save {gain}")


def require_noticeable(saved: float, step_seconds: float) -> None:
    """Raise Refusal unless a step saves enough to outweigh what a loop adds to each of its ops."""
    if saved < (WORTHWHILE_GAIN - 1) * step_seconds:
        raise Refusal("long-step", f"a step takes {duration(step_seconds)}, too long for Python to matter")


def saved_by(gain: float, seconds: float) -> float:
    return seconds * (1 - 1 / gain)


def could_repay(setup: float, seconds_left: float) -> bool:
    return setup * _MARGIN <= saved_by(_HOPED_FOR_GAIN, seconds_left)


def require_trial_repaid(move: str, setup: float, seconds_left: float, seconds_spent: float) -> None:
    """Raise Refusal unless a trial is worth its risk.

    The time that all models of the form have spent pays for finding out. But each model is set up anew, so
    this one must be long enough to gain by itself.
    """
    cost, share = setup + _TURNS_SECONDS, _SHARE_FOR_A_TRIAL[move]
    expected = min(seconds_left + seconds_spent, _MOST_TIMES_AS_LONG * seconds_spent)
    if not could_repay(setup, seconds_left) or cost > share * expected:
        raise Refusal("short-job", f"a trial would take about {duration(cost)}, too long for this job")
