"""Measure how long a probe takes for each of its elements."""

import math
from collections.abc import Callable, Iterator

import tensorflow as tf

from tfspeed.experiment.budget import Budget
from tfspeed.experiment.timing import Stopwatch
from tfspeed.refusal import Refusal


def seconds_per_element(
    start_epoch: Callable[[], Iterator[object]],
    window: float,
    length: float | None,
    budget: Budget,
    slow_seconds: float = math.inf,
    least: int = 1,
) -> float:
    """Read for `window` seconds after the first element, and `least` elements at least.

    tf.data prepares its functions when the first element is asked for, which can take longer than the
    window. So that wait belongs to the start of an epoch, which counts once for each `length` elements.
    A first element that takes `slow_seconds` seconds or more stands for all.
    """
    making = Stopwatch(clock=budget.clock)
    iterator = start_epoch()
    making.lap()
    stopwatch = Stopwatch(window, max(least - 1, 1), warm_up=1, clock=budget.clock)
    laps = stopwatch.laps
    try:
        while not stopwatch.enough and not (len(laps) >= least and laps[0] >= slow_seconds):
            budget.check()
            next(iterator)
            stopwatch.lap()
    except (StopIteration, tf.errors.OpError) as end:
        if not laps:
            raise Refusal("no-data", "the pipeline gave no elements") from end
        # The last elements may all have lain in a buffer.
        each = sum(laps) / len(laps)
        length = max(len(laps), length or 0) if isinstance(end, StopIteration) else length
    else:
        each = stopwatch.seconds_per_step() if stopwatch.steps else laps[0]
    return each + ((making.seconds + max(sum(laps) - len(laps) * each, 0)) / length if length else 0)
