"""The trial loop: make a candidate, check it, time it against the best so far, and keep or reject it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar, cast

from tfspeed.experiment.budget import Budget, OutOfTime
from tfspeed.experiment.policy import Sampler
from tfspeed.experiment.statistics import MOST_PAIRS, Comparison
from tfspeed.failures import described, raises_failures
from tfspeed.refusal import Refusal

Version = TypeVar("Version")
Result = TypeVar("Result")

# A stepping stone that is this much slower is not worth building on.
_HOPELESS_GAIN = 0.4
# One that is this close to the best version is not so slow as to hide what the next move gains.
_CLOSE_GAIN = 0.8
_GAIN_WORTH_OVERTIME = 1.5
_SHARE_FOR_A_SMALL_GAIN = 0.2


@contextlib.contextmanager
def rejecting_failures(*but: type[Exception]) -> Iterator[None]:
    """Turn an error into the refusal of the candidate, unless it is of one of the types `but`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (Refusal, OutOfTime, *but)) or raises_failures():
            raise
        raise Refusal("failed", described(error)) from error


class Subject(Protocol[Version]):
    """The thing that is being made faster, such as a pipeline or a train step."""

    def apply(self, move: str, version: Version) -> Version | None:
        """Return the version with the move made, or None if the move has nothing to change."""

    def check(self, candidate: Version) -> None:
        """Raise a Refusal unless the candidate gives the same results."""

    def samplers(self, baseline: Version, candidate: Version) -> tuple[Sampler, Sampler]:
        """Return a sampler of each version. Whatever is paid only once has been paid by then."""


@dataclass(frozen=True)
class Move:
    """A change that can be tried on a version, such as a pass or a setting."""

    name: str
    stepping_stone: bool = False  # later moves are tried on top of it, even if it gains nothing alone
    # It mostly opens the way for later moves, so it is measured with the next one that applies.
    preparatory: bool = False
    once: bool = False  # it does the same for any version, so one trial tells


@dataclass(frozen=True)
class Trial(Generic[Version]):
    """A move that was tried, and what came of it."""

    move: str
    candidate: Version | None
    code: str  # a Verdict, the code of a Refusal, "failed" or "out-of-time"
    reason: str = ""
    comparison: Comparison = Comparison()  # noqa: RUF009  It is frozen.

    @property
    def kept(self) -> bool:
        return self.code == "faster"


def rounds(work: Sequence[Callable[[], Result]]) -> Iterator[list[Result]]:
    """Call each piece of work in turn, without end.

    Every other round runs backwards, so that a machine whose speed drifts favours none.
    """
    while True:
        yield [each() for each in work]
        yield [each() for each in reversed(work)][::-1]


def compare(baseline: Sampler, candidate: Sampler, budget: Budget) -> Comparison:
    """Take turns until the statistics can tell, cannot hope to, or another pair would not fit."""
    if budget.policy.compare is not None:
        return budget.policy.compare(baseline, candidate)
    result, longest, first = Comparison(), 0.0, budget.spent
    turns = rounds([baseline, candidate])
    while len(result.baseline) < MOST_PAIRS and budget.left > longest:
        start = budget.spent
        old, new = next(turns)
        result = Comparison((*result.baseline, old), (*result.candidate, new))
        longest = max(longest, budget.spent - start)
        if result.verdict != "inconclusive" or not result.could_win:
            break
        if not budget.has_room and (result.gain or 0) < _GAIN_WORTH_OVERTIME:
            break
        if _has_had_its_share(result, budget.spent - first, budget):
            break
    return result


def _has_had_its_share(so_far: Comparison, seconds: float, budget: Budget) -> bool:
    """Return whether a small gain on slow samples is using up the time of later moves."""
    small = len(so_far.baseline) > 1 and (so_far.gain or 0) < _GAIN_WORTH_OVERTIME
    return small and seconds > _SHARE_FOR_A_SMALL_GAIN * budget.seconds


def improve(
    subject: Subject[Version], start: Version, moves: Sequence[Move], budget: Budget
) -> Iterator[Trial[Version]]:
    """Try each move once on the best version so far. The last trial that is kept has the best candidate."""
    best, hopeful, hopeful_gain = start, None, 0.0
    unmeasured: Trial[Version] | None = None
    for move in moves:
        bases = [best] if hopeful is None else [hopeful, best]
        # A move that helps any version alike should not carry in one that has measured no faster.
        for base in bases if move.stepping_stone or move.preparatory or unmeasured else bases[::-1]:
            trial = _guarded(move.name, budget, functools.partial(_made, subject, move.name, base))
            if trial is not None and trial.code == _MADE and move.preparatory:
                hopeful, hopeful_gain, unmeasured = trial.candidate, 0.0, trial
                break
            if trial is not None and trial.code == _MADE:
                unmeasured = None if base is hopeful else unmeasured
                trial = _guarded(
                    move.name,
                    budget,
                    functools.partial(_measured, subject, trial, best, budget),
                    trial.candidate,
                )
            if trial is None:
                continue
            yield trial
            if trial.code == "out-of-time":
                return
            if trial.kept:
                best, hopeful, unmeasured = cast(Version, trial.candidate), None, None
                break
            gain = trial.comparison.gain or 0
            adds_nothing = base is hopeful and 0 < gain <= hopeful_gain and hopeful_gain >= _CLOSE_GAIN
            if gain > _HOPELESS_GAIN and move.stepping_stone and (hopeful is None or base is hopeful):
                hopeful, hopeful_gain = trial.candidate, gain
            if adds_nothing or (gain and move.once and base is best):
                break
    if unmeasured is not None:
        measure = functools.partial(_measured, subject, unmeasured, best, budget)
        yield from filter(None, [_guarded(unmeasured.move, budget, measure, unmeasured.candidate)])


def together(
    subject: Subject[Version], start: Version, moves: Sequence[Move], budget: Budget
) -> Iterator[Trial[Version]]:
    """Make each move on top of the last and measure only the result, where time is too short for more."""
    made: Trial[Version] | None = None
    for move in moves:
        base = start if made is None else cast(Version, made.candidate)
        trial = _guarded(move.name, budget, functools.partial(_made, subject, move.name, base))
        if trial is not None and trial.code == _MADE:
            made = trial
        elif trial is not None:
            yield trial
            if trial.code == "out-of-time":
                return
    if made is not None:
        measure = functools.partial(_checked_if_faster, subject, made, start, budget)
        yield from filter(None, [_guarded(made.move, budget, measure, made.candidate)])


_MADE = "made"


def _made(subject: Subject[Version], move: str, base: Version) -> Trial[Version] | None:
    candidate = subject.apply(move, base)
    return None if candidate is None else Trial(move, candidate, _MADE)


def _measured(
    subject: Subject[Version], made: Trial[Version], best: Version, budget: Budget
) -> Trial[Version]:
    assert made.candidate is not None
    subject.check(made.candidate)
    return _timed(subject, made, best, budget)


def _checked_if_faster(
    subject: Subject[Version], made: Trial[Version], best: Version, budget: Budget
) -> Trial[Version]:
    """Time the candidate, and check it only if it wins. The check can take as long as the timing."""
    assert made.candidate is not None
    try:
        trial = _timed(subject, made, best, budget)
    except Refusal:
        subject.check(made.candidate)  # It knows better why a candidate does not run.
        raise
    if trial.kept:
        subject.check(made.candidate)
    return trial


def _timed(subject: Subject[Version], made: Trial[Version], best: Version, budget: Budget) -> Trial[Version]:
    assert made.candidate is not None
    comparison = compare(*subject.samplers(best, made.candidate), budget)
    cut_short = comparison.verdict == "inconclusive" and (len(comparison.baseline) < 2 or not budget.has_room)
    return replace(made, code="out-of-time" if cut_short else comparison.verdict, comparison=comparison)


def _guarded(
    move: str, budget: Budget, step: Callable[[], Trial[Version] | None], candidate: Version | None = None
) -> Trial[Version] | None:
    try:
        if not budget.has_room:
            raise OutOfTime
        with rejecting_failures():
            return step()
    except OutOfTime:
        return Trial(move, candidate, "out-of-time")
    except Refusal as rejection:
        return Trial(move, candidate, rejection.code, str(rejection))
