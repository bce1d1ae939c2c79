"""The record of a run. Its JSON is a stored format: add fields, and never change what one means."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from tfspeed.atomic import replacing
from tfspeed.report.blocks import Block

FORMAT_VERSION = 1

Outcome = Literal["kept", "rejected", "declined"]
Bottleneck = Literal["input", "model", "balanced"]


@dataclass(frozen=True)
class Decision:
    """A rewrite was kept, rejected by a check or a measurement, or declined by analysis."""

    rewrite: str
    outcome: Outcome
    code: str
    reason: str
    file: str | None = None
    line: int | None = None
    gain: float | None = None  # its speed as a multiple of the version that it was measured against
    baseline_seconds: tuple[float, ...] = ()  # for each element, one sample a turn
    candidate_seconds: tuple[float, ...] = ()


@dataclass(frozen=True)
class ListedLine:
    file: str
    line: int
    source: str
    ops: tuple[str, ...]  # those of the line's ops that run here
    how: str  # "cached", "xla" or ""


@dataclass(frozen=True)
class ListedStage:
    label: str
    depth: int
    lines: tuple[ListedLine, ...]
    share: float | None = None  # of the pipeline's work, where that was measured


@dataclass(frozen=True)
class PipelineRecord:
    use: str  # what reads it: "fit", "validation", "loop", ...
    before: str
    after: str
    decisions: tuple[Decision, ...] = ()
    search_seconds: float = 0.0
    remembered: bool = False
    seconds_before: float | None = None  # for each element, with the input running alone
    seconds_after: float | None = None
    elements: float | None = None  # that the job was expected to read
    stand_in: bool = False  # whether made-up data stood in for a source that cannot be sampled
    stages_before: tuple[ListedStage, ...] = ()
    stages_after: tuple[ListedStage, ...] = ()

    @property
    def seconds_saved(self) -> float | None:
        """Of the input's time, less the search."""
        if self.elements is None or self.seconds_before is None or self.seconds_after is None:
            return None
        return self.elements * (self.seconds_before - self.seconds_after) - self.search_seconds


@dataclass(frozen=True)
class Finding:
    code: str
    kind: Literal["wrong", "slow"]
    file: str | None
    line: int | None
    cause: str
    cost: str
    cure: str


@dataclass(frozen=True)
class Part:
    """What one capability measured. Its fields are stored in the JSON under KEY, and its wording is here."""

    KEY: ClassVar[str]

    def verdict(self) -> str | None:
        """One sentence. The first part that has one opens the report."""
        return None

    def blocks(self) -> Iterable[Block]:
        return ()


@dataclass(frozen=True, repr=False)
class Report:
    pipelines: tuple[PipelineRecord, ...] = ()
    bottleneck: Bottleneck | None = None
    findings: tuple[Finding, ...] = ()
    decisions: tuple[Decision, ...] = ()  # on anything other than a pipeline
    parts: tuple[Part, ...] = ()

    def adding(self, *parts: Part, decisions: Iterable[Decision] = ()) -> "Report":
        return replace(self, parts=(*self.parts, *parts), decisions=(*self.decisions, *decisions))

    def __repr__(self) -> str:
        from tfspeed.report import terminal

        return terminal.as_text(self)

    def _repr_html_(self) -> str:
        from tfspeed.report import page

        return page.fragment(self)

    def to_dict(self) -> dict[str, Any]:
        pipelines = [{**asdict(record), "seconds_saved": record.seconds_saved} for record in self.pipelines]
        decisions = [
            {**decision, "pipeline": number}
            for number, pipeline in enumerate(pipelines)
            for decision in pipeline.pop("decisions")
        ]
        return {
            "version": FORMAT_VERSION,
            "bottleneck": self.bottleneck,
            "findings": [asdict(finding) for finding in self.findings],
            "decisions": decisions + [{**asdict(decision), "pipeline": None} for decision in self.decisions],
            "pipelines": pipelines,
            "search_seconds": sum(record.search_seconds for record in self.pipelines),
            **{part.KEY: asdict(part) for part in self.parts},
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as a page if the name ends in .html, and otherwise as JSON."""
        (self.save_html if Path(path).suffix.lower() in (".html", ".htm") else self.save_json)(path)

    def save_json(self, path: str | os.PathLike[str]) -> None:
        with replacing(path) as partial:
            partial.write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        from tfspeed.report import page

        with replacing(path) as partial:
            partial.write_text(page.document(self), encoding="utf-8", errors="replace")
