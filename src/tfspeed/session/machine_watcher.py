"""Sample the machine while a script runs."""

from dataclasses import replace
from pathlib import Path

from tfspeed.adapters.calls import Participant
from tfspeed.machine.sampler import CsvLog, Sampler
from tfspeed.report.parts.timeline import Timeline
from tfspeed.report.record import Report


class MachineWatcher(Participant):
    """Samples from its creation. Make it before the script runs, whose folder may shadow our imports."""

    def __init__(self, csv: Path | None = None) -> None:
        self._sampler = Sampler(with_self=True, listeners=() if csv is None else (CsvLog(csv),))
        self._sampler.start()

    def contribute(self, report: Report) -> Report:
        timeline = self._sampler.stop(Timeline)
        return replace(report.adding(timeline), findings=(*report.findings, *timeline.findings()))
