"""How long a probe takes for each of its elements."""

import math
from collections.abc import Callable, Iterator

import tensorflow as tf

from tfspeed.experiment.budget import Budget
from tfspeed.refusal import Refusal


def paced(
    start_pass: Callable[[], Iterator[object]],
    window: float,
    length: float | None,
    budget: Budget,
    patience: float = math.inf,
    least: int = 1,
) -> float:
    """Read for `window` seconds after the first element, and `least` elements at least.

    tf.data prepares its functions when the first element is asked for, which can take longer than the
    window. So that wait belongs to the start of a pass, which counts once for each `length` elements.
    A first element that takes `patience` seconds or more stands for all.
    """
    start = budget.clock()
    iterator = start_pass()
    started = first = now = budget.clock()
    count = 0
    try:
        while count < least or (first - started < patience and now - first <= window):
            budget.check()
            next(iterator)
            now, count = budget.clock(), count + 1
            first = now if count == 1 else first
    except (StopIteration, tf.errors.OpError) as end:
        if not count:
            raise Refusal("no-data", "the pipeline gave no elements") from end
        # The last elements may all have lain in a buffer.
        each = (now - started) / count
        length = max(count, length or 0) if isinstance(end, StopIteration) else length
    else:
        each = (now - first) / (count - 1) if count > 1 else now - started
    return each + (max(now - start - count * each, started - start) / length if length else 0)
