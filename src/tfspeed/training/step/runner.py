"""Take an epoch's steps, singly or in groups that do not return to Python, and time them."""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tfspeed.adapters.train_function import UNLIMITED
from tfspeed.experiment import job_clock
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets
from tfspeed.internals.data.switchable import graph_reading
from tfspeed.internals.keras import step_traces
from tfspeed.refusal import Refusal
from tfspeed.training.step.array_batches import ArrayBatches, gather_batch
from tfspeed.training.step.device_maps import SplitPipeline
from tfspeed.training.step.single_step import (
    KerasStep,
    Progress,
    RetracedStep,
    graph_function,
    synchronized,
    without_optionals,
)
from tfspeed.training.step.xla import XlaSwitchedStep

LoopResult = tuple[int, Any, Any]  # the steps taken, the last one's logs, and any batch that is handed back
_StepOutcome = tuple[tf.Tensor, Any]  # whether a step was taken, and the latest logs


class StepLoop:
    """Runs a trace in a `tf.while_loop`.

    Keras traces its step anew for batches of new shapes, and each trace holds the Python values of its time.
    So a loop takes only the batches that its trace would have been given, which excludes those of the
    `narrower` specs, and hands the first other one back.
    """

    def __init__(
        self,
        trace: Any,
        narrower: Sequence[Any],
        switched: XlaSwitchedStep | None = None,
        split: SplitPipeline | None = None,
    ) -> None:
        self.trace, self._narrower, self._switched, self._split = trace, narrower, switched, split
        self._spec = step_traces.spec_of(trace)
        self._iterator_loop = graph_function(self._over_iterator)
        self._array_loop = graph_function(self._over_arrays)

    def prepare(self, spec: Any, arrays: ArrayBatches | None) -> None:
        """Trace for the arrays, or else for an iterator, so that a failure comes before any batch is read."""
        if arrays is None:
            self._iterator_loop.get_concrete_function(tf.data.IteratorSpec(spec), tf.TensorSpec([], tf.int32))
        else:
            bounds = tf.TensorSpec([2], tf.int64)
            self._array_loop.get_concrete_function(arrays.tensors, arrays.order, arrays.batch_size, bounds)

    def from_iterator(self, iterator: Iterator[Any], count: int) -> LoopResult:
        """Take `count` steps. Fewer, with no batch handed back, mean that the input has ended."""
        with graph_reading(iterator) as read:
            taken, logs, last, waited = self._iterator_loop(iterator, tf.constant(count))
            hands_back = (done := int(taken)) < count and bool(last.has_value())
            read.count, read.waited = done + hands_back, float(waited)
        job_clock.note_wait_for_input(read.waited)
        return done, logs, last.get_value() if hands_back else None

    def from_arrays(self, arrays: ArrayBatches, first: int, count: int) -> LoopResult:
        stop, done, logs = min(first + count, arrays.full_batches), 0, None
        if first < stop:
            bounds = tf.constant([first, stop], tf.int64)
            taken, logs = self._array_loop(arrays.tensors, arrays.order, arrays.batch_size, bounds)
            done = int(taken)
        return done, logs, arrays.batch(first + done) if done < count else None

    def _over_iterator(self, iterator: Any, count: tf.Tensor) -> Any:
        empty = tf.experimental.Optional.empty
        spec = self._split.spec if self._split else iterator.element_spec

        def completed(item: Any) -> Any:
            if (split := self._split) is None:
                return item
            return tf.cond(
                item.has_value(),
                lambda: tf.experimental.Optional.from_value(split.complete(item.get_value())),
                lambda: empty(spec),
            )

        def body(done: tf.Tensor, _: tf.Tensor, logs: Any, __: Any, waited: tf.Tensor) -> Any:
            with tf.control_dependencies([done]):
                asked = tf.timestamp()
            with tf.control_dependencies([asked]):
                item = iterator.get_next_as_optional()
            with tf.control_dependencies([item.has_value()]):
                waited += tf.timestamp() - asked
            item = completed(item)
            taken, logs = _if(item.has_value(), lambda: self._take(item.get_value, logs), logs)
            return done + tf.cast(taken, done.dtype), taken, logs, item, waited

        done, _, logs, last, waited = self._repeat(body, count, empty(spec), tf.zeros([], tf.float64))
        return done, logs, last, waited

    def _over_arrays(self, tensors: Any, order: tf.Tensor, batch_size: int, bounds: tf.Tensor) -> Any:
        def body(done: tf.Tensor, _: tf.Tensor, logs: Any) -> Any:
            batch = gather_batch(tensors, order, batch_size, bounds[0] + done)
            batch = tf.nest.map_structure(
                lambda part: tf.ensure_shape(part, [batch_size, *part.shape[1:]]), batch
            )
            taken, logs = self._take(lambda: batch, logs)
            return done + tf.cast(taken, done.dtype), taken, logs

        done, _, logs = self._repeat(body, bounds[1] - bounds[0])
        return done, logs

    def _repeat(self, body: Callable[..., Any], count: tf.Tensor, *more: Any) -> Any:
        def zeros(value: Any) -> Any:
            return tf.zeros([size or 0 for size in value.shape] if value.shape.rank else [], value.dtype)

        logs, scalar = self.trace.structured_outputs, tf.TensorShape([])
        shapes = tf.nest.map_structure(lambda value: value.shape, logs)
        return tf.while_loop(
            lambda done, going, *_: going & (done < count),
            body,
            (tf.zeros_like(count), tf.constant(True), tf.nest.map_structure(zeros, logs), *more),
            shape_invariants=(scalar, scalar, shapes, *map(tf.type_spec_from_value, more)),
            parallel_iterations=1,
        )

    def _take(self, get: Callable[[], Any], logs: Any) -> _StepOutcome:
        # The step gets tensors of its own. Grappler would carry its shapes back, and fold the test to true.
        batch = without_optionals(get())
        fits = _fits(batch, self._spec)
        for spec in self._narrower:
            other = _fits(batch, spec)
            fits = _and(fits, not other if isinstance(other, bool) else ~other)
        return _if(fits, lambda: self._step(_shaped(without_optionals(get()), self._spec), logs), logs)

    def _step(self, batch: Any, logs: Any) -> _StepOutcome:
        if (switched := self._switched) is None:
            return tf.constant(True), self.trace(batch)
        allowed, values = switched.prelude(batch)
        return _if(allowed, lambda: switched.rest(values, tf.constant(True)), logs)


# Conditions are Python's booleans where they are known while tracing, since each branch costs time in a step.
def _if(condition: Any, take: Callable[[], _StepOutcome], logs: Any) -> _StepOutcome:
    def leave() -> _StepOutcome:
        return tf.constant(False), logs

    if isinstance(condition, bool):
        return take() if condition else leave()
    return tf.cond(condition, take, leave)


def _and(first: Any, second: Any) -> Any:
    if isinstance(first, bool):
        return first and second
    return second and first if isinstance(second, bool) else first & second


def _fits(batch: Any, spec: Any) -> Any:
    """Return whether the batch has the shapes of the spec."""
    fits: Any = True
    for part, wanted in zip(tf.nest.flatten(batch), tf.nest.flatten(spec), strict=True):
        if part is None or wanted.shape.rank is None:
            continue
        if not part.shape.is_compatible_with(wanted.shape):
            return False
        sizes = part.bounding_shape() if isinstance(part, tf.RaggedTensor) else tf.shape(part)
        if part.shape.rank is None:
            fits = _and(fits, tf.equal(tf.size(sizes), wanted.shape.rank))
            sizes = tf.pad(sizes, [[0, wanted.shape.rank]])
        for axis, size in enumerate(wanted.shape):
            if size is not None and part.shape[axis] is None:
                fits = _and(fits, tf.equal(sizes[axis], size))
    return fits


def _shaped(batch: Any, spec: Any) -> Any:
    """Give a batch that fits the spec that static type."""

    def shaped(part: Any, wanted: Any) -> Any:
        if isinstance(part, tf.SparseTensor):
            part = tf.SparseTensor(part.indices, part.values, part.dense_shape)
            part.set_shape(wanted.shape)
        elif part is not None:
            pairs = zip(
                *(tf.nest.flatten(each, expand_composites=True) for each in (part, wanted)), strict=True
            )
            pieces = [tf.ensure_shape(piece, its.shape) for piece, its in pairs]
            part = tf.nest.pack_sequence_as(wanted, pieces, expand_composites=True)
        return part

    return tf.nest.pack_sequence_as(spec, list(map(shaped, tf.nest.flatten(batch), tf.nest.flatten(spec))))


@dataclass(eq=False)
class StepRunner:
    """Takes groups of steps in a loop over the trace that most batches need, and other steps singly."""

    step: KerasStep | RetracedStep
    group: int = 1
    # Gives the loop for a batch that `step` has just taken, or None where there can be none.
    loop_for: Callable[[Any], StepLoop | None] | None = None
    arrays: ArrayBatches | None = None
    split: SplitPipeline | None = None
    _loop: StepLoop | None = None
    _trace: Any = None  # the loop's, as `step` has it
    _steps: collections.Counter[Any] = field(default_factory=collections.Counter)  # by trace
    has_ended: bool = False

    def begin_epoch(self) -> None:
        self.has_ended = False
        if self.arrays is not None:
            self.arrays.is_dropped |= self.loop_for is None
            self.arrays.begin_epoch()

    def run(self, batch: Any) -> Any:
        """Take one step on this batch, outside the loop."""
        return self._run_alone(self.split.complete(batch) if self.split else batch)

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        """Take a group of at most `room` steps, from step `index` of the epoch on."""
        if self.has_ended:
            raise StopIteration  # Some inputs would go on if they were asked again.
        if self.arrays is not None and self.arrays.is_dropped:
            self.arrays = None
        if isinstance(self.step, KerasStep) and not (self.loop_for or self.split or self.arrays):
            return self.step.advance(iterator, index, room)
        count = min(self.group, room)
        if self.arrays is not None and not self.arrays.is_verified:
            given = next(iterator)
            if self.loop_for is None or not self.arrays.matches(index, given):
                self.arrays.is_dropped = True
                return 1, self.run(given)
            count = count if self.arrays.is_verified else 1
        if self._loop is None:
            return 1, self.run(next(iterator) if self.arrays is None else self.arrays.batch(index))
        if self.arrays is None:
            done, logs, other = self._loop.from_iterator(iterator, count)
        else:
            done, logs, other = self._loop.from_arrays(self.arrays, index, count)
        self._steps[self._trace] += done
        self.has_ended = other is None and done < count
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
    is_plain = isinstance(dataset, tf.data.Dataset) and not isinstance(dataset, datasets.Optimized)
    return datasets.iterator(dataset) if is_plain else iter(dataset)


class EpochStream:
    """Runs epoch after epoch as `fit` would, for timing. Without a `length`, one ends with its input."""

    def __init__(self, runner: StepRunner, dataset: tf.data.Dataset, length: int | None) -> None:
        self._runner, self.dataset, self._length = runner, dataset, length or UNLIMITED
        self._iterator: Iterator[Any] = iter(())
        self._index = self._length

    def _advance(self) -> Progress:
        if self._index >= self._length:
            self._iterator, self._index = iterator_of(self.dataset), 0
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
