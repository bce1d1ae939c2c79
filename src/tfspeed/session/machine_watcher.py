"""Sample the machine while a script runs."""

from dataclasses import replace

from tfspeed.machine.sampler import CsvLog, Sampler
from tfspeed.report.parts.timeline import Timeline
from tfspeed.report.record import Report
from tfspeed.session.participant import Participant


class MachineWatcher(Participant):
    """Samples from the script's start, and adds a timeline to the report."""

    ACTIVITY = "sampling the machine"
    CONSEQUENCE = "The report has no timeline."

    def __init__(self, log: CsvLog | None = None) -> None:
        self._log = log
        self._sampler: Sampler | None = None

    def on_start(self) -> None:
        self.begin()

    def begin(self) -> None:
        self._sampler = Sampler(with_self=True, listeners=() if self._log is None else (self._log,))
        self._sampler.start()

    def on_stop(self) -> None:
        if self._sampler is not None:
            self._sampler.stop(Timeline)

    def contribute(self, report: Report) -> Report:
        if self._sampler is None:
            return report
        timeline = self._sampler.so_far(Timeline)
        return replace(report.adding(timeline), findings=(*report.findings, *timeline.findings()))
