"""Sum up how long a script's training input would take if it ran alone."""

from dataclasses import dataclass

from tfspeed.report.entries import PipelineRecord


@dataclass
class InputTime:
    """A dataset is timed once, and may be read by many calls."""

    seconds_as_written: float = 0.0
    seconds_now: float = 0.0

    def add(self, use: str, record: PipelineRecord, share: float = 1) -> None:
        """Count a call that reads this share of the elements that the record expects."""
        if use not in ("validation", "evaluate"):  # The job's clock does not tell their input apart.
            elements = share * (record.elements or 0)
            self.seconds_as_written += elements * (record.seconds_before or 0)
            self.seconds_now += elements * (record.seconds_after or 0)
