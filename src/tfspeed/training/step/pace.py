"""Take an epoch's steps, one at a time or in groups; and time that."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import tensorflow as tf

from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal
from tfspeed.training.step.augment import Moved
from tfspeed.training.step.loop import CompiledSteps
from tfspeed.training.step.rows import ArrayFeed
from tfspeed.training.step.stepper import AsWritten, Progress, Stepper, finished

UNLIMITED = 1 << 30


class StepRunner(Protocol):
    def begin_epoch(self) -> None: ...

    def one(self, batch: Any) -> Any:
        """Take a step on this batch, and give its logs."""

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        """Take at most `room` steps, from this step of the epoch on. May raise StopIteration."""


@dataclass(eq=False)
class Grouped:
    """Takes steps in the loop of the trace that most batches need. The stepper takes the other batches."""

    stepper: AsWritten | Stepper
    group: int = 1
    # Gives the loop for a batch that the stepper has just taken, or None where there can be none.
    loop_for: Callable[[Any], CompiledSteps | None] | None = None
    rows: ArrayFeed | None = None  # dropped once Keras's batches turn out to be others
    moved: Moved | None = None
    _loop: CompiledSteps | None = None
    _trace: Any = None  # the loop's, as the stepper has it
    _steps: collections.Counter[Any] = field(default_factory=collections.Counter)  # by trace
    _has_ended: bool = False

    def begin_epoch(self) -> None:
        self._has_ended = False
        if self.loop_for is None:
            self.rows = None
        if self.rows is not None:
            self.rows.begin_epoch()

    def one(self, batch: Any) -> Any:
        return self._alone(self.moved.completed(batch) if self.moved else batch)

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        if self._has_ended:
            raise StopIteration  # Some inputs would go on if they were asked again.
        if isinstance(self.stepper, AsWritten) and not (self.loop_for or self.moved):
            return self.stepper.advance(iterator, index, room)
        count = min(self.group, room)
        if self.rows is not None and not self.rows.trusted:
            given = next(iterator)
            if self.loop_for is None or not self.rows.agrees(index, given):
                self.rows = None
                return 1, self.one(given)
            count = count if self.rows.trusted else 1
        if self._loop is None:
            return 1, self.one(next(iterator) if self.rows is None else self.rows.batch(index))
        if self.rows is None:
            done, logs, other = self._loop.from_iterator(iterator, count)
        else:
            done, logs, other = self._loop.from_rows(self.rows, index, count)
        self._steps[self._trace] += done
        self._has_ended = other is None and done < count
        if other is not None:
            done, logs = done + 1, self._alone(other)
        # Keras converts them for every step of the group.
        return done, finished(logs)

    def _alone(self, batch: Any) -> Any:
        logs = self.stepper.one(batch)
        if self.loop_for is not None:
            self._steps[trace := self.stepper.trace_for(batch)] += 1
            if self._loop is None or self._steps[trace] > self._steps[self._trace]:
                self.loop_with(batch)
        return logs

    def loop_with(self, batch: Any, head_start: int = 0) -> None:
        """Take batches like this one in a loop from now on. The stepper has taken it before."""
        if self.loop_for is not None:
            self._trace, self._loop = self.stepper.trace_for(batch), self.loop_for(batch)
            self._steps[self._trace] += head_start
            if self._loop is None:
                self.loop_for = None


def iterator_of(dataset: tf.data.Dataset) -> Iterator[Any]:
    return iter(dataset) if isinstance(dataset, datasets.Optimized) else datasets.iterator(dataset)


class EpochStream:
    """Epoch after epoch, as `fit` would read them. `length` is None where an epoch ends with its input."""

    def __init__(self, pace: StepRunner, dataset: tf.data.Dataset, length: int | None) -> None:
        self._pace, self._dataset, self._length = pace, dataset, length or UNLIMITED
        self._iterator: Iterator[Any] = iter(())
        self._index = self._length

    def _advance(self) -> Progress:
        if self._index >= self._length:
            self._iterator, self._index = iterator_of(self._dataset), 0
            self._pace.begin_epoch()
        try:
            done, logs = self._pace.advance(self._iterator, self._index, self._length - self._index)
        except StopIteration:
            done, logs = 0, None
        if not done and not self._index:
            raise Refusal("no-data", "the input gave no batch")
        self._index = self._index + done if done else self._length
        return (done, logs) if done else self._advance()

    def seconds_per_step(self, window: float, least: int = 1) -> float:
        """Over at least `window` seconds and `least` steps."""
        return self._timed(window, lambda steps: steps < least)

    def over_whole_epochs(self, window: float) -> float:
        """The same, where the pause at an epoch's start counts, and nothing is read ahead for free."""
        while self._index < self._length:
            self._advance()
        return self._timed(window, lambda steps: not steps or self._index < self._length)

    def _timed(self, window: float, unfinished: Callable[[int], bool]) -> float:
        stopwatch = Stopwatch(window)
        while unfinished(stopwatch.steps) or not stopwatch.enough:
            done, logs = self._advance()
            stopwatch.lap(done)
        finished(logs)
        stopwatch.lap(0)
        return stopwatch.seconds_per_step()
