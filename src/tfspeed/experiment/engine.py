"""The trial loop: make a candidate, check it, time it against the best so far, and keep or reject it."""

import contextlib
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
_MADE = "made"  # the code of a trial whose candidate has not been measured yet
REMOVES_WORK = "removes-work"  # the code of one that is kept without being timed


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
        return self.code in ("faster", REMOVES_WORK)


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
    subject: Subject[Version],
    start: Version,
    moves: Sequence[Move],
    budget: Budget,
    times_first: bool = False,
    rides: Callable[[str, Version, Version], bool] = lambda *_: False,
) -> Iterator[Trial[Version]]:
    """Try each move once on the best version so far. The last trial that is kept has the best candidate.

    With `times_first`, only a candidate that measures faster is checked. `rides` is given a move, its base
    and its candidate, and tells whether the move is preparatory this time.
    """
    best, hopeful, hopeful_gain = start, None, 0.0  # `hopeful` has not won, but later moves may build on it
    unmeasured: Trial[Version] | None = None  # of a preparatory move
    for move in moves:
        bases = [best] if hopeful is None else [hopeful, best]
        # A move that helps any version alike should not carry in one that has measured no faster.
        for base in bases if move.stepping_stone or move.preparatory or unmeasured else bases[::-1]:
            if (trial := _made(subject, move.name, base, budget)) is None:
                continue
            if trial.code == _MADE and (
                move.preparatory or rides(move.name, base, cast(Version, trial.candidate))
            ):
                hopeful, hopeful_gain, unmeasured = trial.candidate, 0.0, trial
                break
            if trial.code == _MADE:
                unmeasured = None if base is hopeful else unmeasured
                trial = _measured(subject, trial, best, budget, times_first)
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
        yield _measured(subject, unmeasured, best, budget, times_first)


def together(
    subject: Subject[Version], start: Version, moves: Sequence[Move], budget: Budget, is_timed: bool = True
) -> Iterator[Trial[Version]]:
    """Make each move on top of the last, and check only the result. Moves that remove work need no timing."""
    made: Trial[Version] | None = None
    for move in moves:
        base = start if made is None else cast(Version, made.candidate)
        trial = _made(subject, move.name, base, budget)
        if trial is not None and trial.code == _MADE:
            made = trial
        elif trial is not None:
            yield trial
            if trial.code == "out-of-time":
                return
    if made is not None:
        yield _measured(subject, made, start, budget, True) if is_timed else _checked(subject, made, budget)


def _checked(subject: Subject[Version], made: Trial[Version], budget: Budget) -> Trial[Version]:
    def check() -> Trial[Version]:
        subject.check(cast(Version, made.candidate))
        return replace(made, code=REMOVES_WORK)

    return _guarded(made.move, made.candidate, budget, check)


def _made(subject: Subject[Version], move: str, base: Version, budget: Budget) -> Trial[Version] | None:
    made = _guarded(move, None, budget, lambda: Trial(move, subject.apply(move, base), _MADE))
    return None if made.code == _MADE and made.candidate is None else made


def _measured(
    subject: Subject[Version], made: Trial[Version], best: Version, budget: Budget, times_first: bool = False
) -> Trial[Version]:
    """Check and time a candidate. A check can take as long, so with `times_first` only a winner gets one."""
    candidate = cast(Version, made.candidate)

    def measure() -> Trial[Version]:
        if not times_first:
            subject.check(candidate)
        try:
            times = compare(*subject.samplers(best, candidate), budget)
        except Refusal:
            if times_first:
                subject.check(candidate)  # It knows better why a candidate does not run.
            raise
        cut_short = times.verdict == "inconclusive" and (len(times.baseline) < 2 or not budget.has_room)
        trial = replace(made, code="out-of-time" if cut_short else times.verdict, comparison=times)
        if times_first and trial.kept:
            subject.check(candidate)
        return trial

    return _guarded(made.move, candidate, budget, measure)


def _guarded(
    move: str, candidate: Version | None, budget: Budget, step: Callable[[], Trial[Version]]
) -> Trial[Version]:
    """Return the step's trial, or one that says why it failed or had no time."""
    try:
        if not budget.has_room:
            raise OutOfTime
        with rejecting_failures():
            return step()
    except OutOfTime:
        return Trial(move, candidate, "out-of-time")
    except Refusal as rejection:
        return Trial(move, candidate, rejection.code, str(rejection))
