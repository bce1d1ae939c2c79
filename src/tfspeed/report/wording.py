"""The words for verdicts, pipelines, findings and decisions, shared by the terminal and the page."""

import collections
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tfspeed.report import units
from tfspeed.report.blocks import Waterfall
from tfspeed.report.record import Decision, Finding, ListedStage, PipelineRecord, Report

DECISION_COLUMNS = ("outcome", "gain", "line", "why")

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_NOTHING_READ = "the script read no tf.data pipeline from end to end; nothing was changed."
_BOUND = {
    "input": "As written, the job waits for its input",
    "model": "The model, not the input, sets the job's pace",
    "balanced": "As written, the input and the model take about the same time",
}


@dataclass(frozen=True)
class SourceRow:
    how: str
    place: str
    source: str


@dataclass(frozen=True)
class StageRow:
    label: str
    depth: int = 0
    lines: tuple[SourceRow, ...] = ()
    share: float | None = None
    hot: bool = False


@dataclass(frozen=True)
class WaterfallBar:
    """One bar of a waterfall. Its ends are shares of the longest time."""

    label: str
    time: str
    gain: str
    before: float
    after: float


def verdicts(report: Report) -> list[str]:
    """The first opens the report."""
    if said := [verdict for part in report.parts if (verdict := part.verdict())]:
        return said
    if report.bottleneck is None:
        return []
    if not report.pipelines:
        return [] if report.decisions else [_NOTHING_READ]
    return [f"{_BOUND[report.bottleneck]}; {_what_became_of(report.pipelines)}."]


def overview(report: Report) -> str:
    """In place of a verdict, where nothing measured one."""
    if report.pipelines:
        return _what_became_of(report.pipelines)
    if report.decisions:
        kept = sum(decision.outcome == "kept" for decision in report.decisions)
        return f"{units.counted(len(report.decisions), 'change')} tried, {kept} kept"
    return units.counted(len(report.findings), "finding") if report.findings else "nothing to report"


def tally(findings: Sequence[Finding]) -> dict[str, str]:
    """By kind, for the top of a page."""
    wrong = sum(finding.kind == "wrong" for finding in findings)
    counts = {"wrong": (wrong, "correctness"), "slow": (len(findings) - wrong, "speed")}
    return {kind: f"{units.counted(n, 'finding')} on {about}" for kind, (n, about) in counts.items() if n}


def _what_became_of(pipelines: Sequence[PipelineRecord]) -> str:
    rewritten = [record for record in pipelines if _was_changed(record)]
    if not rewritten:
        return f"the {'pipeline was' if len(pipelines) == 1 else 'pipelines were'} left as written"
    main = max(rewritten, key=lambda record: (record.elements or 1) * (record.seconds_before or 0))
    which = "the pipeline" if len(pipelines) == 1 else f"the {main.use} pipeline"
    if main.seconds_before and main.seconds_after and not main.stand_in:
        return f"{which} now runs {main.seconds_before / main.seconds_after:.1f}x as fast"
    return f"{which} was rewritten"


def headline(record: PipelineRecord) -> str:
    search = f"{'remembered' if record.remembered else 'search'} {record.search_seconds:.1f} s"
    if not _was_changed(record):
        return f"left as written ({search})" if record.decisions or record.search_seconds else "as written"
    words = "rewritten"
    if record.seconds_before and record.seconds_after:
        words = f"input {record.seconds_before / record.seconds_after:.1f}x as fast"
    if record.stand_in:
        words += ", not counting its Python or unknown stages"
    if (saved := record.seconds_saved) is not None:
        search += f"; about {abs(saved):.0f} s of input time {'saved' if saved >= 0 else 'lost'} after that"
    return f"{words} ({search})"


def _was_changed(record: PipelineRecord) -> bool:
    return record.after != record.before or any(d.outcome == "kept" for d in record.decisions)


def listings(record: PipelineRecord) -> dict[str, list[StageRow]]:
    """By title. Empty where the record lists no stages."""
    found = {"As written": _stages(record.stages_before)} if record.stages_before else {}
    if found and record.stages_after and record.stages_after != record.stages_before:
        found["Rewritten"] = _stages(record.stages_after)
    return found


def _stages(stages: Sequence[ListedStage]) -> list[StageRow]:
    # Where a cut falls inside a line, its ops tell which part runs where.
    parts = collections.Counter((line.file, line.line) for stage in stages for line in stage.lines)
    hottest = max(stages, key=lambda stage: stage.share or 0)

    def lines(stage: ListedStage) -> Iterator[SourceRow]:
        for line in stage.lines:
            only = f"  # only {', '.join(line.ops)}" if parts[line.file, line.line] > 1 else ""
            yield SourceRow(line.how, place(line.file, line.line), line.source + only)

    return [
        StageRow(
            stage.label, stage.depth, tuple(lines(stage)), stage.share, stage is hottest and bool(stage.share)
        )
        for stage in stages
    ]


def share_of_work(stage: StageRow) -> str:
    if stage.share is None:
        return ""
    return f"{stage.share:.0%} of the work{': the hot stage' if stage.hot else ''}"


def gains(record: PipelineRecord) -> Waterfall | None:
    """Each gain was measured against the version before it, so they multiply."""
    kept = [(d.rewrite, d.gain) for d in record.decisions if d.outcome == "kept"]
    measured = [gain for _, gain in kept if gain]
    if not (record.seconds_before and measured):
        return None
    steps, together = [("as written", record.seconds_before)], []
    for name, gain in kept:
        together.append(name)
        if gain:  # one with no gain of its own was measured with the next
            steps.append((" + ".join(together), steps[-1][1] / gain))
            together = []
    note = "Time for each element, with the input running alone."
    if record.seconds_after and not math.isclose(record.seconds_after, steps[-1][1], rel_tol=0.05):
        note += f" The pipeline as a whole ends at {units.duration(record.seconds_after)}."
    return Waterfall(f"What each change gained: {record.use}", tuple(steps), note)


def steps(waterfall: Waterfall) -> list[WaterfallBar]:
    times = [seconds for _, seconds in waterfall.steps]
    longest = max(times, default=0) or 1
    return [
        WaterfallBar(
            label,
            units.duration(after),
            f"{before / after:.2f}x" if number and after else "",
            before / longest,
            after / longest,
        )
        for number, ((label, after), before) in enumerate(
            zip(waterfall.steps, times[:1] + times, strict=False)
        )
    ]


def printable(words: str) -> str:
    """With control characters spelled out, so that a file's name cannot drive a terminal or break SVG."""
    return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], words)


def place(file: str | None, line: int | None) -> str:
    if not file:
        return ""
    return os.path.basename(file) + ("" if line is None else f":{line}")


def decision_cells(decision: Decision) -> tuple[str, ...]:
    """Its name, then one for each of DECISION_COLUMNS."""
    return (
        decision.rewrite,
        decision.outcome,
        "" if decision.gain is None else f"{decision.gain:.2f}x",
        place(decision.file, decision.line),
        decision.reason if decision.outcome == "kept" else f"{decision.code}: {decision.reason}",
    )


def worst_first(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.kind != "wrong")


def trouble(finding: Finding) -> str:
    """The cause and the cost. Two clauses make one sentence; whole sentences follow each other."""
    cause, cost = finding.cause, finding.cost
    if cost and not cause.endswith(".") and not cost.startswith("so ") and cost[0].islower():
        return _ended(f"{cause}, so {cost}")
    if cost.startswith("so "):
        return _ended(f"{cause.removesuffix('.')}, {cost}")
    return f"{_ended(cause)} {sentence(cost)}".rstrip()


def sentence(words: str) -> str:
    # A first word such as cache() or tf.data keeps its case.
    first = words.partition(" ")[0]
    plain = first.isalpha() and first.islower() and first != "tfspeed"
    return _ended(words[:1].upper() + words[1:] if plain else words)


def _ended(words: str) -> str:
    return words if not words or words.endswith((".", "?")) else f"{words}."
