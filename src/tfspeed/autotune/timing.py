"""Measure how long a probe takes for each of its elements."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import tensorflow as tf

from tfspeed.experiment.budget import Budget
from tfspeed.experiment.timing import Stopwatch
from tfspeed.refusal import Refusal

_SHARE_OF_FIRST_WAIT, _LONGEST_BURST = 0.75, 0.6


@dataclass(frozen=True)
class Reading:
    """Holds what one stretch of an epoch has shown."""

    each: float  # seconds for an element, once the epoch is under way
    start: float  # seconds that the epoch takes besides
    least_length: int = 0  # if the epoch has ended
    busy_cores: float = 0

    def with_start(self, length: float | None) -> float:
        """Return the seconds for each element of an epoch of this length, if that is known."""
        length = max(self.least_length, length or 0)
        return self.each + (self.start / length if length else 0)


def readings(
    start_epoch: Callable[[], Iterator[object]],
    window: float,
    budget: Budget,
    slow_seconds: float = math.inf,
    least: int = 1,
    quota: float = math.inf,
    cpu_clock: Callable[[], float] = time.process_time,
) -> Generator[Reading, None, None]:
    """Time one stretch of `window` seconds after another, each with at least `least - 1` elements or one.

    tf.data prepares its functions when the first element is asked for, which can take longer than the
    window. So that wait belongs to the start of the epoch, unless it takes `slow_seconds` and stands for all.
    A `quota` of cores lets a process sprint for a moment, so the time that it uses counts too.
    """
    making, used = Stopwatch(clock=budget.clock), cpu_clock()
    iterator = start_epoch()
    making.lap()
    stopwatch, start = Stopwatch(window, max(least - 1, 1), warm_up=1, clock=budget.clock), None
    laps = stopwatch.laps
    try:
        while True:
            budget.check()
            next(iterator)
            stopwatch.lap()
            if start is None and len(laps) >= least and laps[0] >= slow_seconds:
                yield Reading(stopwatch.seconds_per_step() if stopwatch.steps else laps[0], making.seconds)
                return
            if start is None and len(laps) == 1:
                # Elements that were begun beside the first one come in a burst, and the next wait is as long.
                beside, used = cpu_clock() - used - making.seconds - laps[0], cpu_clock()
                stopwatch.window = window and max(
                    window, min(beside, laps[0], _LONGEST_BURST) * _SHARE_OF_FIRST_WAIT
                )
            elif stopwatch.enough:
                used, each = cpu_clock() - used, stopwatch.seconds_per_step()
                start = making.seconds + max(sum(laps) - len(laps) * each, 0) if start is None else start
                busy_cores = used / stopwatch.seconds if stopwatch.seconds else 0
                yield Reading(max(each, used / quota / stopwatch.steps), start, 0, busy_cores)
                stopwatch, used = (
                    Stopwatch(stopwatch.window, stopwatch.least, clock=budget.clock),
                    cpu_clock(),
                )
    except (StopIteration, tf.errors.OpError) as end:
        if not laps:
            raise Refusal("no-data", "the pipeline gave no elements") from end
        if start is None:  # The last elements may all have lain in a buffer.
            yield Reading(sum(laps) / len(laps), making.seconds, len(laps) * isinstance(end, StopIteration))


def seconds_per_element(
    start_epoch: Callable[[], Iterator[object]], window: float, length: float | None, budget: Budget
) -> float:
    """Read one stretch. The start of the epoch counts once for each `length` elements."""
    return next(readings(start_epoch, window, budget)).with_start(length)
