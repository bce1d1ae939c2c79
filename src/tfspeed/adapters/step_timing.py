"""How long a model's train step takes, under `fit` itself. Call this inside `state.preserved`."""

import contextlib
import time
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfspeed.refusal import Refusal

# The first steps trace, compile and use up what was read ahead meanwhile.
_SHARE_TO_SETTLE = 0.25
Marker = Callable[[int], contextlib.AbstractContextManager[Any]]


class Stopwatch:
    """Is told of each step's end, and says when there have been enough."""

    def __init__(self, window: float, least: int = 2, clock: Callable[[], float] = time.perf_counter) -> None:
        self._window, self._least, self._clock = window, least, clock
        self._ends: list[tuple[int, float]] = []

    def tick(self, steps: int) -> bool:
        """`steps` have ended so far. True when that is enough."""
        self._ends.append((steps, self._clock()))
        return len(self._ends) > self._least and self._ends[-1][1] - self._ends[0][1] >= self._window

    def seconds_per_step(self) -> float:
        if len(self._ends) < 2:
            raise Refusal("no-data", "the input gave fewer than two batches")
        (first, start), (last, end) = (
            self._ends[int((len(self._ends) - 1) * _SHARE_TO_SETTLE)],
            self._ends[-1],
        )
        return (end - start) / (last - first)


class _Timing(keras.callbacks.Callback):
    def __init__(self, stopwatch: Stopwatch, marker: Marker | None) -> None:
        super().__init__()
        self._stopwatch, self._marker, self._open = stopwatch, marker, contextlib.ExitStack()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._marker is not None:
            self._open.enter_context(self._marker(batch))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._open.close()
        self.model.stop_training = self._stopwatch.tick(batch + 1)


def seconds_per_step(
    model: keras.Model, batches: tf.data.Dataset, window: float, least: int = 2, marker: Marker | None = None
) -> float:
    """Train for `window` seconds and `least` steps after the first. On `feeds.resident`, the ceiling."""
    stopwatch = Stopwatch(window, least)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Your input ran out of data")
        # Not `model.fit`, which a subclass may have given other arguments.
        keras.Model.fit(model, batches, callbacks=[_Timing(stopwatch, marker)], shuffle=False, verbose=0)
    return stopwatch.seconds_per_step()
