"""Count what is read of each pipeline, and make the report's rows of that."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tfspeed.experiment import decisions
from tfspeed.refusal import Refusal
from tfspeed.report.entries import PipelineRecord, plan_entries
from tfspeed.session.input_time import InputTime

if TYPE_CHECKING:
    from tfspeed.autotune.search import Outcome

# Reading this few elements is a peek, however it is written.
PEEK_ELEMENTS = 8


@dataclass(eq=False)
class Tally:
    """Holds what the report says of one dataset. It outlives the dataset."""

    record: PipelineRecord | None = None
    elements: float = 0
    fast_elements: float = 0  # of those
    is_estimate: bool = False  # whether the elements were expected, and not counted
    search_seconds: float = 0
    reasons: list[str] = field(default_factory=list)  # why an iterator read it as written
    outcome: "Outcome | None" = None  # only where the stages are to be listed

    def note_as_written(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)


class Tallies:
    """Holds the tallies of the datasets that have been both looked at and read since the report began."""

    def __init__(self, lists_stages: bool) -> None:
        self._lists_stages = lists_stages  # with their shares of the work, which takes seconds
        self._tallies: dict[Tally, None] = {}

    def show(self, tally: Tally) -> None:
        self._tallies[tally] = None

    def note_outcome(self, tally: Tally, outcome: "Outcome") -> None:
        tally.record = outcome.record
        if self._lists_stages:
            # One outcome for each row is enough, and each keeps its dataset alive.
            for other in list(self._tallies):
                if other.record is not None and _row(other.record) == _row(outcome.record):
                    other.outcome = None
            tally.outcome = outcome
        self.show(tally)

    def clear(self) -> None:
        for tally in self._tallies:
            tally.elements = tally.fast_elements = tally.search_seconds = 0
            tally.reasons.clear()
        self._tallies.clear()

    def _read(self) -> Iterable[tuple[Tally, PipelineRecord]]:
        read = (tally for tally in list(self._tallies) if tally.is_estimate or tally.elements > PEEK_ELEMENTS)
        return [(tally, tally.record) for tally in read if tally.record is not None]

    def records(self) -> tuple[PipelineRecord, ...]:
        """Return one row for the pipelines of each form and use, such as those of several folds."""
        rows: dict[object, list[Tally]] = {}
        for tally, record in self._read():
            rows.setdefault(_row(record), []).append(tally)
        return tuple(map(_merged, rows.values()))

    def input_time(self) -> InputTime:
        total = InputTime()
        for tally, record in self._read():
            if record.use not in (
                "validation",
                "evaluate",
            ):  # The job's clock does not tell their input apart.
                before, after = record.seconds_before or 0, record.seconds_after or 0
                total.seconds_as_written += tally.elements * before
                total.seconds_now += tally.elements * before - tally.fast_elements * (before - after)
        return total


def _row(record: PipelineRecord) -> object:
    return record.use, record.before


def _merged(tallies: list[Tally]) -> PipelineRecord:
    shown = next((tally for tally in reversed(tallies) if tally.fast_elements), tallies[-1])
    record = shown.record
    assert record is not None
    listed = next((tally.outcome for tally in reversed(tallies) if tally.outcome is not None), None)
    if listed is not None and [decision.code for decision in record.decisions] != ["short-job"]:
        from tfspeed.diagnosis import rewrites

        stages = rewrites.with_measured_stages(listed)
        record = replace(record, stages_before=stages.stages_before, stages_after=stages.stages_after)
    reasons = dict.fromkeys(reason for tally in tallies for reason in tally.reasons)
    if record.after != record.before and not (shown.fast_elements or shown.is_estimate or reasons):
        reasons = {"the reading was over before the faster form could take over": None}
    notes = (decisions.declined("all", Refusal("read-as-written", reason)) for reason in reasons)
    return replace(
        record,
        decisions=(*record.decisions, *notes),
        remembered=all(tally.record.remembered for tally in tallies if tally.record is not None),
        plan_entries=plan_entries(tally.record for tally in tallies if tally.record is not None),
        search_seconds=sum(tally.search_seconds for tally in tallies),
        elements=None if record.seconds_before is None else sum(tally.elements for tally in tallies) or None,
    )
