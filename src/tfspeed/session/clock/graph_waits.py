"""Time the wait for input inside the graph of a Keras 2 step, where Python cannot see it."""

import sys
import weakref
from typing import Any, ClassVar

from tfspeed.experiment.job_clock import INPUT, STEP, JobClock
from tfspeed.internals.frameworks import keras_2
from tfspeed.internals.patches import Original
from tfspeed.session.dispatch import is_ours

_COLLECTING_SECONDS = 0.02  # of steps, between two reads of the total


class GraphWaitTimer:
    """Puts a timestamp on either side of the graph's read, and adds the difference to a variable."""

    # A trace outlasts the session in which it was made, so these belong to the process.
    total: ClassVar[Any] = None
    _collected: ClassVar[float] = 0.0
    _functions: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()

    def __init__(self, clock: JobClock) -> None:
        self._clock, self._step_seconds, self._has_traced = clock, 0.0, False

    def get_next(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if is_ours() or not keras_2.is_tracing_a_step():
            return original(*args, **kwargs)
        tf, self._has_traced = sys.modules["tensorflow"], True
        if self.total is None:
            GraphWaitTimer.total = keras_2.unscoped_variable(0.0)
        with tf.control_dependencies([start := tf.timestamp()]):
            parts = original(*args, **kwargs)
        with tf.control_dependencies(parts):
            end = tf.timestamp()
        self.total.assign_add(end - start, read_value=False)
        with tf.control_dependencies([end]):  # or the step's first ops could run before it
            return [tf.identity(part) for part in parts]

    def times(self, function: Any) -> bool:
        """Return whether the tf.function that has just been called times its own waits."""
        if self._has_traced:
            self._has_traced = False
            self._functions.add(function)
        return function in self._functions

    def collect(self, step_seconds: float) -> float:
        """Note a step, and now and then charge the input with the waits. Return the seconds charged."""
        self._step_seconds += step_seconds
        if self._step_seconds < _COLLECTING_SECONDS or not sys.modules["tensorflow"].executing_eagerly():
            return 0.0
        total = float(self.total.numpy())
        # A callback's `predict` adds to the total too, and has been charged to the callback.
        waited = min(max(total - self._collected, 0), self._step_seconds)
        GraphWaitTimer._collected, self._step_seconds = total, 0.0
        self._clock.move(waited, STEP, INPUT)
        return waited
