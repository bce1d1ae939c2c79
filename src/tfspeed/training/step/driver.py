"""Stand in for a model's train function during one `fit`.

Keras's own `steps_per_execution` rounds an epoch up to whole groups, and skips the callbacks in between.
Here Keras still calls once for each step. The first call of a group takes all its steps, never beyond the
epoch's end, and the others return its logs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import keras
import tensorflow as tf

from tfspeed.adapters.calls import ModelCall
from tfspeed.internals.keras import training as internals
from tfspeed.training import callbacks
from tfspeed.training.step.pace import UNLIMITED
from tfspeed.training.step.stepper import AsWritten, Progress


class EpochRunner(Protocol):
    def begin_epoch(self, epoch: int, written: AsWritten) -> int | None:
        """How many of the epoch's steps to take, if not all. `written` is new after a callback recompiles."""

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        """As a Pace does."""


class _Driver(keras.callbacks.Callback):
    def __init__(self, course: EpochRunner) -> None:
        super().__init__()
        self._course, self._function = course, self._steps
        self._written: AsWritten | None = None
        self._announced, self._taken, self._ahead = False, 0, 0
        self._is_driving = False  # It is not where a callback has wrapped the train function.
        self._quota = UNLIMITED
        self._logs: Any = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._epochs = internals.KerasEpochs()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_driving = False
        if tf.config.functions_run_eagerly():  # as a callback may have set it
            self.leave()
            return
        current = self.model.train_function
        if current is not self._function:
            if not internals.is_made_by_keras(current):
                return
            dataset = self._epochs.dataset
            self._written = AsWritten(current, self.model.steps_per_execution, dataset, dataset.element_spec)
            self.model.train_function = self._function
        assert self._written is not None
        self._is_driving, self._taken, self._ahead = True, 0, 0
        self._quota = self._course.begin_epoch(epoch, self._written) or UNLIMITED

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._announced = self._is_driving

    def _steps(self, iterator: Iterator[Any]) -> Any:
        assert self._written is not None
        if not self._announced:
            return self._written.train_function(iterator)  # a callback's `train_on_batch`
        self._announced, wanted = False, self._written.steps_per_call
        while self._ahead < wanted and self._taken < self._quota:
            if not self._advance(iterator, self._room() if wanted == 1 else wanted - self._ahead):
                if not self._ahead:
                    raise StopIteration
                break
        self._ahead = max(self._ahead - wanted, 0)
        return self._logs

    def _room(self) -> int:
        if self.model.stop_training:
            return 1  # Keras looks only after a step
        return max(min(self._epochs.steps_left(self._taken) or UNLIMITED, self._quota - self._taken), 1)

    def _advance(self, iterator: Iterator[Any], room: int) -> bool:
        try:
            done, logs = self._course.advance(iterator, self._taken, room)
        except StopIteration:
            return False
        if done:
            self._taken, self._ahead, self._logs = self._taken + done, self._ahead + done, logs
        return done > 0

    def leave(self) -> None:
        if self._written is not None and self.model.train_function is self._function:
            self.model.train_function = self._written.train_function


@contextlib.contextmanager
def driven(call: ModelCall, course: EpochRunner) -> Iterator[ModelCall]:
    driver = _Driver(course)
    try:
        yield call.with_arguments(callbacks=[*callbacks.listed(call.arguments), driver])
    finally:
        driver.leave()
