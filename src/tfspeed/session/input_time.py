"""Sum up how long a script's training input would take if it ran alone."""

from dataclasses import dataclass


@dataclass
class InputTime:
    """A dataset is timed once, and may be read by many calls."""

    seconds_as_written: float = 0.0
    seconds_now: float = 0.0
