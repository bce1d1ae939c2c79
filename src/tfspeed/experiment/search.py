"""The one driver of searches: recall an earlier result, or else follow the trials and remember theirs."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from tfspeed.experiment import decisions, remembered
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.engine import Trial, Version
from tfspeed.experiment.statistics import Comparison
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision

Choice = TypeVar("Choice")

_CODES_OF_STOPPING_EARLY = ("out-of-time", "short-job")
# A search that was cut short is done again once this many times the effort could go into it.
_MUCH_MORE = 2


@dataclass(frozen=True)
class SearchResult(Generic[Choice]):
    """What a search has decided so far. Decisions are remembered between runs in this form."""

    choice: Choice  # plain data, from which the best version can be made again
    decisions: tuple[Decision, ...] = ()
    seconds_before: float | None = None  # for each element or step
    seconds_after: float | None = None
    complete: bool = False  # whether more time would have tried nothing more
    effort: tuple[float, ...] = ()  # what limited the search, such as its budget and the job's length

    def could_go_further(self, effort: Sequence[float]) -> bool:
        pairs = zip(effort, self.effort, strict=True)
        return not self.complete and any(now > then * _MUCH_MORE for now, then in pairs)


class Search(Generic[Choice]):
    """Keeps one search's result: `recall` and `resume`, or `follow` and `reach_the_end`; and then `finish`.

    The `result` is fit to be used at any moment, since the thread that searches may be abandoned.
    """

    def __init__(self, as_written: Choice, budget: Budget) -> None:
        self.result, self.budget = SearchResult(as_written), budget
        self.is_remembered = False
        self.has_tried = False
        self._key: str | None = None

    def recall(
        self, key: str, effort: Sequence[float] = (), check: Callable[[Choice], object] = id
    ) -> SearchResult[Choice] | None:
        """Return an earlier run's result for this key, unless `check` refuses its choice."""
        self._key, self.result = key, replace(self.result, effort=tuple(map(float, effort)))
        kind: Any = SearchResult
        found: SearchResult[Choice] | None = remembered.recall(key, kind[type(self.result.choice)])
        if found is None or len(found.effort) != len(effort):
            return None
        if found.could_go_further(effort):
            return None
        try:
            check(found.choice)
        except Refusal:
            return None
        return found

    def resume(self, found: SearchResult[Choice]) -> None:
        """Take what `recall` found in place of searching."""
        self.result, self.is_remembered = found, True

    def update(self, **changes: Any) -> None:
        self.result = replace(self.result, **changes)

    def add(self, *made: Decision) -> None:
        self.update(decisions=(*self.result.decisions, *made))

    def follow(
        self,
        trials: Iterable[Trial[Version]],
        keep: Callable[[Version], Choice],
        describe: Callable[[Sequence[Trial[Version]]], Iterable[Decision]],
        times_the_whole: bool = True,
    ) -> None:
        """Run the trials. `keep` adopts each winner, and `describe` words all the trials so far."""
        earlier, done = self.result.decisions, []
        has_kept = self.result.seconds_after != self.result.seconds_before
        self.has_tried = True
        for trial in trials:
            done.append(trial)
            if trial.kept and trial.candidate is not None:
                self.update(choice=keep(trial.candidate))
                if times_the_whole:
                    self.note_times(trial.comparison, is_first=not has_kept)
                has_kept = True
            self.update(decisions=(*earlier, *describe(done)))
        self.update(decisions=(*earlier, *describe(done)))

    def note_times(self, times: Comparison, is_first: bool) -> None:
        """Note the gain of a version that is kept. Its speed is unknown if it was not timed."""
        if times.gain is None:
            self.update(seconds_after=None)
            return
        if is_first:
            # These samples are better than the first rough timing.
            seconds = statistics.median(times.baseline)
            self.update(seconds_before=seconds, seconds_after=seconds)
        self.update(seconds_after=(self.result.seconds_after or 0) / times.gain)

    def reach_the_end(self) -> None:
        """Note that the search was not abandoned."""
        self.update(complete=not _stopped_early(self.result))

    def finish(self) -> SearchResult[Choice]:
        """Return the result as it stands, and remember it if trials went into it."""
        result = self.result
        if not (result.complete or self.is_remembered or _stopped_early(result)):
            result = replace(result, decisions=(*result.decisions, decisions.out_of_time(self.budget.spent)))
        if self._key is not None and self.has_tried:
            remembered.remember(self._key, result)
        return result


def _stopped_early(result: SearchResult[Any]) -> bool:
    return any(decision.code in _CODES_OF_STOPPING_EARLY for decision in result.decisions)
