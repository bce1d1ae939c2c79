"""The one timing loop: repeat some work until it has been timed for long enough."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from tfspeed.experiment import policy
from tfspeed.experiment.policy import Clock
from tfspeed.refusal import Refusal

Item = TypeVar("Item")


@dataclass
class Stopwatch:
    """Times laps from its creation on, and says when there have been enough.

    The first `warm_up` laps do not count. Enough is then `least` steps and `window` seconds, or `most` laps.
    """

    window: float = 0.0
    least: int = 1
    most: float = math.inf
    warm_up: int = 0
    clock: Clock = field(default_factory=lambda: policy.current().clock)
    laps: list[float] = field(default_factory=list, init=False)  # in seconds, with those of the warm-up
    seconds: float = field(default=0.0, init=False)  # of the laps that count
    steps: int = field(default=0, init=False)  # in the laps that count
    _steps_by_lap: list[int] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._lap_start = self.clock()

    @property
    def enough(self) -> bool:
        timed = self.steps >= self.least and self.seconds >= self.window
        return timed or len(self.laps) - self.warm_up >= self.most

    def lap(self, steps: int = 1) -> bool:
        """End a lap in which this many steps were taken. Return whether that is enough."""
        start, self._lap_start = self._lap_start, self.clock()
        self.laps.append(self._lap_start - start)
        self._steps_by_lap.append(steps)
        if len(self.laps) > self.warm_up:
            self.seconds, self.steps = self.seconds + self.laps[-1], self.steps + steps
        return self.enough

    def over(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield items until there have been enough. A lap ends when an item arrives."""
        for item in items:
            enough = self.lap()
            yield item
            if enough:
                return

    def repeat(self, work: Callable[[], object]) -> list[float]:
        """Call `work` until that is enough, and return the laps that count."""
        while not self.enough:
            work()
            self.lap()
        return self.laps[self.warm_up :]

    def seconds_per_step(self, settling: float = 0.0) -> float:
        """Return the mean over the laps that count, without the share `settling` at their start."""
        first = self.warm_up + int((len(self.laps) - self.warm_up) * settling)
        if not self.steps:
            raise Refusal("no-data", "the input gave too few batches to be timed")
        return sum(self.laps[first:]) / sum(self._steps_by_lap[first:])


def seconds_of(work: Callable[[], object]) -> float:
    return Stopwatch().repeat(work)[0]
