"""Take an epoch's steps, singly or in groups, and time them."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tfspeed.adapters.train_function import UNLIMITED
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal
from tfspeed.training.step.array_batches import ArrayBatches
from tfspeed.training.step.device_maps import SplitPipeline
from tfspeed.training.step.loop import StepLoop
from tfspeed.training.step.single_step import KerasStep, Progress, RetracedStep, synchronized


@dataclass(eq=False)
class StepRunner:
    """Takes groups of steps in a loop over the trace that most batches need, and other steps singly."""

    step: KerasStep | RetracedStep
    group: int = 1
    # Gives the loop for a batch that `step` has just taken, or None where there can be none.
    loop_for: Callable[[Any], StepLoop | None] | None = None
    arrays: ArrayBatches | None = None  # dropped once Keras's batches turn out to be others
    split: SplitPipeline | None = None
    _loop: StepLoop | None = None
    _trace: Any = None  # the loop's, as `step` has it
    _steps: collections.Counter[Any] = field(default_factory=collections.Counter)  # by trace
    _has_ended: bool = False

    def begin_epoch(self) -> None:
        self._has_ended = False
        if self.loop_for is None:
            self.arrays = None
        if self.arrays is not None:
            self.arrays.begin_epoch()

    def run(self, batch: Any) -> Any:
        return self._run_alone(self.split.complete(batch) if self.split else batch)

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        if self._has_ended:
            raise StopIteration  # Some inputs would go on if they were asked again.
        if isinstance(self.step, KerasStep) and not (self.loop_for or self.split):
            return self.step.advance(iterator, index, room)
        count = min(self.group, room)
        if self.arrays is not None and not self.arrays.is_verified:
            given = next(iterator)
            if self.loop_for is None or not self.arrays.matches(index, given):
                self.arrays = None
                return 1, self.run(given)
            count = count if self.arrays.is_verified else 1
        if self._loop is None:
            return 1, self.run(next(iterator) if self.arrays is None else self.arrays.batch(index))
        if self.arrays is None:
            done, logs, other = self._loop.from_iterator(iterator, count)
        else:
            done, logs, other = self._loop.from_arrays(self.arrays, index, count)
        self._steps[self._trace] += done
        self._has_ended = other is None and done < count
        if other is not None:
            done, logs = done + 1, self._run_alone(other)
        # Keras converts them for every step of the group.
        return done, synchronized(logs)

    def _run_alone(self, batch: Any) -> Any:
        logs = self.step.run(batch)
        if self.loop_for is not None:
            self._steps[trace := self.step.trace_for(batch)] += 1
            if self._loop is None or self._steps[trace] > self._steps[self._trace]:
                self.loop_on(batch)
        return logs

    def loop_on(self, batch: Any, head_start: int = 0) -> None:
        """Take such batches in a loop from now on. `step` must have run on this one."""
        if self.loop_for is not None:
            self._trace, self._loop = self.step.trace_for(batch), self.loop_for(batch)
            self._steps[self._trace] += head_start
            if self._loop is None:
                self.loop_for = None


def iterator_of(dataset: tf.data.Dataset) -> Iterator[Any]:
    return iter(dataset) if isinstance(dataset, datasets.Optimized) else datasets.iterator(dataset)


class EpochStream:
    """Runs epoch after epoch as `fit` would, for timing. Without a `length`, one ends with its input."""

    def __init__(self, runner: StepRunner, dataset: tf.data.Dataset, length: int | None) -> None:
        self._runner, self._dataset, self._length = runner, dataset, length or UNLIMITED
        self._iterator: Iterator[Any] = iter(())
        self._index = self._length

    def _advance(self) -> Progress:
        if self._index >= self._length:
            self._iterator, self._index = iterator_of(self._dataset), 0
            self._runner.begin_epoch()
        try:
            done, logs = self._runner.advance(self._iterator, self._index, self._length - self._index)
        except StopIteration:
            done, logs = 0, None
        if not done and not self._index:
            raise Refusal("no-data", "the input gave no batch")
        self._index = self._index + done if done else self._length
        return (done, logs) if done else self._advance()

    def seconds_per_step(self, window: float, least: int = 1) -> float:
        """Time steps for at least `window` seconds and `least` steps."""
        return self._timed(window, lambda steps: steps < least)

    def over_whole_epochs(self, window: float) -> float:
        """Time whole epochs, so that the pause at a start counts, and nothing is read ahead for free."""
        while self._index < self._length:
            self._advance()
        return self._timed(window, lambda steps: not steps or self._index < self._length)

    def _timed(self, window: float, unfinished: Callable[[int], bool]) -> float:
        stopwatch = Stopwatch(window)
        while unfinished(stopwatch.steps) or not stopwatch.enough:
            done, logs = self._advance()
            stopwatch.lap(done)
        synchronized(logs)
        stopwatch.lap(0)
        return stopwatch.seconds_per_step()
