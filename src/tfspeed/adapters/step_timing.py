"""Time a model's train step under `fit` itself. Call this inside `state.preserved`."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfspeed.experiment.timing import Stopwatch

# The first steps trace, compile and use up what was read ahead meanwhile.
SHARE_TO_SETTLE = 0.25
Marker = Callable[[int], contextlib.AbstractContextManager[Any]]


class _Timing(keras.callbacks.Callback):
    def __init__(self, stopwatch: Stopwatch, marker: Marker | None) -> None:
        super().__init__()
        self._stopwatch, self._marker, self._open = stopwatch, marker, contextlib.ExitStack()
        self._steps = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._marker is not None:
            self._open.enter_context(self._marker(batch))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._open.close()
        self.model.stop_training = self._stopwatch.lap(batch + 1 - self._steps)
        self._steps = batch + 1


def seconds_per_step(
    model: keras.Model, batches: tf.data.Dataset, window: float, least: int = 2, marker: Marker | None = None
) -> float:
    """Train for `window` seconds and `least` steps after the first, and return the time of a step."""
    stopwatch = Stopwatch(window, least, warm_up=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Your input ran out of data")
        # Not `model.fit`, which a subclass may have given other arguments.
        keras.Model.fit(model, batches, callbacks=[_Timing(stopwatch, marker)], shuffle=False, verbose=0)
    return stopwatch.seconds_per_step(SHARE_TO_SETTLE)
