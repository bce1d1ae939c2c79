"""Sample the machine while a script runs."""

from dataclasses import replace
from pathlib import Path

from tfspeed.machine.sampler import CsvLog, Sampler
from tfspeed.report.parts.timeline import Timeline
from tfspeed.report.record import Report
from tfspeed.session.participant import Participant


class MachineWatcher(Participant):
    """Samples from the script's start, and adds a timeline to the report."""

    ACTIVITY = "sampling the machine"
    CONSEQUENCE = "The report has no timeline."

    def __init__(self, csv: Path | None = None) -> None:
        self._csv = csv

    def on_start(self) -> None:
        self._sampler = Sampler(with_self=True, listeners=() if self._csv is None else (CsvLog(self._csv),))
        self._sampler.start()

    def contribute(self, report: Report) -> Report:
        timeline = self._sampler.stop(Timeline)
        return replace(report.adding(timeline), findings=(*report.findings, *timeline.findings()))
