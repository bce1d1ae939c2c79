"""Measure how long a probe takes for each of its elements."""

import math
import time
from collections.abc import Callable, Iterator

import tensorflow as tf

from tfspeed.experiment.budget import Budget
from tfspeed.experiment.timing import Stopwatch
from tfspeed.refusal import Refusal

_SHARE_OF_FIRST_WAIT = 0.75


def seconds_per_element(
    start_epoch: Callable[[], Iterator[object]],
    window: float,
    length: float | None,
    budget: Budget,
    slow_seconds: float = math.inf,
    least: int = 1,
    quota: float = math.inf,
    note_busy_cores: Callable[[float], object] = float,
    cpu_clock: Callable[[], float] = time.process_time,
    note_start: Callable[[float], object] = float,
) -> float:
    """Read for `window` seconds after the first element, and `least` elements at least.

    tf.data prepares its functions when the first element is asked for, which can take longer than the
    window. So that wait belongs to the start of an epoch, which counts once for each `length` elements.
    A first element that takes `slow_seconds` seconds or more stands for all.
    A `quota` of cores lets a process sprint for a moment, so the time that it uses counts too.
    """
    making, used = Stopwatch(clock=budget.clock), cpu_clock()
    iterator = start_epoch()
    making.lap()
    stopwatch = Stopwatch(window, max(least - 1, 1), warm_up=1, clock=budget.clock)
    laps = stopwatch.laps
    try:
        while not stopwatch.enough and not (len(laps) >= least and laps[0] >= slow_seconds):
            budget.check()
            next(iterator)
            stopwatch.lap()
            if len(laps) == 1:
                # Elements that were begun beside the first one come in a burst, and the next wait is as long.
                beside, used = cpu_clock() - used - making.seconds - laps[0], cpu_clock()
                stopwatch.window = window and max(window, min(beside, laps[0]) * _SHARE_OF_FIRST_WAIT)
    except (StopIteration, tf.errors.OpError) as end:
        if not laps:
            raise Refusal("no-data", "the pipeline gave no elements") from end
        # The last elements may all have lain in a buffer.
        each = sum(laps) / len(laps)
        length = max(len(laps), length or 0) if isinstance(end, StopIteration) else length
    else:
        each, used = stopwatch.seconds_per_step() if stopwatch.steps else laps[0], cpu_clock() - used
        if stopwatch.seconds:
            note_busy_cores(used / stopwatch.seconds)
            each = max(each, used / quota / stopwatch.steps)
    note_start(start := making.seconds + max(sum(laps) - len(laps) * each, 0))
    return each + (start / length if length else 0)
