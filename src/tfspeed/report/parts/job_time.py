"""Report where a job's wall time went."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Literal

from tfspeed.report.blocks import Block, Table
from tfspeed.report.entries import Bottleneck, Part
from tfspeed.report.units import duration

_WORDS = {
    "startup": "start-up",
    "compile": "tracing and compiling",
    "input": "waiting for input",
    "step": "the model's steps",
    "callbacks": "callbacks",
    "validation": "validation",
    "other": "work outside training",
}
# The wait for input as a share of the steps' time, above which the input limits a job, or else matters to it.
_INPUT_BOUND, _BALANCED = 0.5, 0.2
_LEAST_SHARE_SHOWN = 0.005
Wait = Literal["measured", "estimated", "unknown"]
_NOTES = {
    "estimated": "The steps read their own batches, so the wait is estimated from the input's time alone.",
    "unknown": "The steps read their own batches. `tfspeed profile` tells the input from the model.",
}


@dataclass(frozen=True)
class JobTime(Part):
    """Holds the seconds of each part of a job. They add up to its wall time."""

    KEY = "time"

    startup: float = 0.0
    compile: float = 0.0
    input: float = 0.0
    step: float = 0.0
    callbacks: float = 0.0
    validation: float = 0.0
    other: float = 0.0

    @property
    def total(self) -> float:
        return float(sum(asdict(self).values()))

    def bottleneck(self) -> Bottleneck | None:
        if not self.step:
            return "input" if self.input > _INPUT_BOUND * self.other else None
        share = self.input / self.step
        return "input" if share > _INPUT_BOUND else "balanced" if share > _BALANCED else "model"


@dataclass(frozen=True)
class TimeSummary(Part):
    """Holds the details of a job's time, and opens the report."""

    KEY = "time_details"

    spent: JobTime
    callbacks: Mapping[str, float]  # by class
    search: float  # tfspeed's own time, which is a part of `other`
    as_written: float  # an estimate of the wall time without tfspeed
    wait: Wait = "measured"  # how the wait for input was found

    def verdict(self) -> str:
        total, (label, seconds) = self.spent.total, max(self._rows(), key=lambda row: row[1])
        limit = f"The largest part is {label}: {duration(seconds)} ({seconds / total:.0%})."
        return (
            f"The job took {duration(total)}; as written, an estimated {duration(self.as_written)}. {limit}"
        )

    def blocks(self) -> Iterator[Block]:
        total = self.spent.total
        shown = [(label, seconds) for label, seconds in self._rows() if seconds >= _LEAST_SHARE_SHOWN * total]
        yield Table(
            "Where the time went",
            ("part", "time", "share"),
            tuple((label, duration(seconds), f"{seconds / total:.0%}") for label, seconds in shown),
            numeric=("time", "share"),
            marked=(shown.index(max(shown, key=lambda row: row[1])),),
            note=_NOTES.get(self.wait, ""),
        )

    def _rows(self) -> Iterator[tuple[str, float]]:
        for part, seconds in asdict(self.spent).items():
            if part == "callbacks":
                yield from ((f"the callback {name}", own) for name, own in self.callbacks.items())
            elif part == "step" and self.wait == "unknown":
                yield "the steps, with their wait for input", seconds
            else:
                yield _WORDS[part], seconds - self.search * (part == "other")
        yield "tfspeed's own search", self.search
