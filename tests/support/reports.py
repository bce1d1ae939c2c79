"""Reports for the renderers' tests."""

from dataclasses import dataclass

from tfspeed.report.blocks import Paragraph, Plot, Series, Table, Waterfall
from tfspeed.report.entries import Decision, Finding, ListedLine, ListedStage, Part, PipelineRecord
from tfspeed.report.parts.timeline import GpuUse, Timeline
from tfspeed.report.record import Report


@dataclass(frozen=True)
class Said(Part):
    KEY = "said"

    sentence: str | None = None
    content: tuple = ()

    def verdict(self):
        return self.sentence

    def blocks(self):
        return self.content


def everything(text):
    """One of each thing that a report can hold, with `text` wherever a user's words can land."""
    decisions = (
        Decision("cache", "kept", "faster", text, text, 12, gain=4.0),
        Decision("batch_map", "kept", "faster", text),
        Decision("fuse", "kept", "faster", text, gain=2.0),
        Decision("prefetch", "rejected", "not-faster", text, gain=0.9),
    )
    line = ListedLine(text, 12, text, ("DecodeJpeg",), "cached")
    stages = (ListedStage("slices", 1, (), 0.1), ListedStage(f"map {text}", 0, (line,), 0.9))
    pipeline = PipelineRecord(
        text, "a", "b", decisions, 1, False, 0.08, 0.01, 100, False, stages, (ListedStage("cached", 0, ()),)
    )
    blocks = (
        Paragraph(text, text),
        Table(text, (text, "b", "c", "d", "e"), ((text, "1,000", "2", "3", "4"),), ("b",), (0,), text),
        Plot(text, text, text, (Series(text, ((1, 2), (30, 4)), False, (text, "b"), (1, 1)),) * 2, True),
        Waterfall(text, ((text, 2.0), ("slower", 3.0), ("gone", 0.0)), text),
    )
    names = "seconds cpu_cores memory_bytes core0_percent gpu0_percent gpu0_memory_bytes gpu0_watts"
    columns = dict.fromkeys(names.split(), (0, 0, 0)) | {"seconds": (1, 2, 3), "gpu0_percent": (90, None, 80)}
    columns |= dict.fromkeys(("read_bytes_per_second", "written_bytes_per_second"), (None,) * 3)
    timeline = Timeline(3, 3, 2, 1.5, 1e9, None, None, (GpuUse(0, text, "fed", 85, 0),), columns)
    return Report(
        (pipeline,),
        "input",
        (
            Finding("eager", "slow", None, None, text, text, text),
            Finding("leak", "wrong", text, 3, *[text] * 3),
        ),
        (Decision(text, "declined", "unsafe", text),),
        (timeline, Said(f"Verdict {text}.", blocks)),
    )
