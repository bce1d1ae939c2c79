"""Estimate what set a script's pace, from the time that its input takes alone."""

import collections
from dataclasses import dataclass, field

from tfspeed.report.entries import Bottleneck, PipelineRecord


@dataclass
class InputTime:
    """Sums the input's seconds by use. A dataset is timed once, and may be read by many calls."""

    _before: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    _after: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))

    def add(self, use: str, record: PipelineRecord, share: float = 1) -> None:
        """Count a call that reads this share of the elements that the record expects."""
        elements = share * (record.elements or 0)
        self._before[use] += elements * (record.seconds_before or 0)
        self._after[use] += elements * (record.seconds_after or 0)

    def bottleneck(self, took: float, in_fit: bool) -> Bottleneck:
        """Judge the script as written. `took` is its seconds in `fit`, or else since its first read."""
        uses = ("fit", "validation") if in_fit else tuple(self._before)
        before, after = (sum(seconds[use] for use in uses) for seconds in (self._before, self._after))
        if before > 1.25 * took or after > 0.7 * took:
            return "input"
        return "balanced" if before > 0.5 * took else "model"
