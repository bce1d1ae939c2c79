"""Take an epoch's steps, singly or in groups that do not return to Python, and time them."""

import collections
import contextlib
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
from tfspeed.runtime import device_memory
from tfspeed.runtime.device_memory import HOST
from tfspeed.training.step.compiled_loop import CompiledLoop
from tfspeed.training.step.feed.groups import Feed, Group, gathered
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

    def __init__(self, trace: Any, narrower: Sequence[Any], switched: XlaSwitchedStep | None = None) -> None:
        self.trace, self._narrower, self._switched = trace, narrower, switched
        self._spec = step_traces.spec_of(trace)
        self._iterator_loop = graph_function(self._over_iterator)
        self._row_loops: dict[object, Any] = {}

    def prepare(self, spec: Any, feed: Feed | None, batch: Any) -> None:
        """Trace for the feed, or else for an iterator, so that a failure comes before any batch is read."""
        if feed is None:
            self._iterator_loop.get_concrete_function(tf.data.IteratorSpec(spec), tf.TensorSpec([], tf.int32))
        else:
            self._row_loop(*feed.form(batch), feed.device)

    def from_iterator(self, iterator: Iterator[Any], count: int) -> LoopResult:
        """Take `count` steps. Fewer, with no batch handed back, mean that the input has ended."""
        with graph_reading(iterator) as read:
            taken, logs, last, waited = self._iterator_loop(iterator, tf.constant(count))
            hands_back = (done := int(taken)) < count and bool(last.has_value())
            read.count, read.waited = done + hands_back, float(waited)
        job_clock.note_wait_for_input(read.waited)
        return done, logs, last.get_value() if hands_back else None

    def from_group(self, group: Group, step: int, count: int) -> Progress:
        """Take at most `count` steps. Fewer mean that the next batch is not for this loop."""
        rows = tf.constant(group.rows_of(step, count), tf.int64)
        done, logs = self._row_loop(group.tensors, rows, group.spec, group.device)(list(group.tensors), rows)
        return int(done), logs

    def _row_loop(self, tensors: Sequence[Any], rows: Any, spec: Any, device: str) -> Any:
        *of_tensors, of_rows = specs = [
            tf.TensorSpec([None, *p.shape[1:]], p.dtype) for p in (*tensors, rows)
        ]
        if (key := (*specs, device)) not in self._row_loops:
            loop = graph_function(lambda held, chosen: self._over_rows(held, chosen, spec, device))
            self._row_loops[key] = loop.get_concrete_function(of_tensors, of_rows)
        return self._row_loops[key]

    def _over_iterator(self, iterator: Any, count: tf.Tensor) -> Any:
        def body(done: tf.Tensor, _: tf.Tensor, logs: Any, __: Any, waited: tf.Tensor) -> Any:
            with tf.control_dependencies([done]):
                asked = tf.timestamp()
            with tf.control_dependencies([asked]):
                item = iterator.get_next_as_optional()
            with tf.control_dependencies([item.has_value()]):
                waited += tf.timestamp() - asked
            taken, logs = _if(item.has_value(), lambda: self._take(item.get_value, logs), logs)
            return done + tf.cast(taken, done.dtype), taken, logs, item, waited

        empty = tf.experimental.Optional.empty(iterator.element_spec)
        done, _, logs, last, waited = self._repeat(body, count, empty, tf.zeros([], tf.float64))
        return done, logs, last, waited

    def _over_rows(self, tensors: Sequence[tf.Tensor], rows: tf.Tensor, spec: Any, device: str) -> Any:
        if device != HOST:  # A loop keeps an int32 on the host, and would send all of it for each step.
            tensors = [tf.cast(each, tf.int64) if each.dtype == tf.int32 else each for each in tensors]

        def body(done: tf.Tensor, _: tf.Tensor, logs: Any) -> Any:
            with tf.device(HOST) if device == HOST else contextlib.nullcontext():
                batch = gathered(tensors, rows[done], spec, device)
            taken, logs = self._take(lambda: batch, logs)
            return done + tf.cast(taken, done.dtype), taken, logs

        done, _, logs = self._repeat(body, tf.shape(rows, tf.int64)[0])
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
    loop_for: Callable[[Any], StepLoop | CompiledLoop | None] | None = None
    feed: Feed | None = None
    # Frees the device's memory. It is given where a step that runs out of it has changed nothing.
    make_room: Callable[[], None] | None = None
    compiled_loop: CompiledLoop | None = None  # the latest
    _loop: StepLoop | CompiledLoop | None = None
    _trace: Any = None  # the loop's, as `step` has it
    _steps: collections.Counter[Any] = field(default_factory=collections.Counter)  # by trace
    has_ended: bool = False

    def begin_epoch(self) -> None:
        self.has_ended = False
        # On the host, to gather batches one by one saves nothing.
        if self.feed is not None and self.loop_for is None:
            self.feed.leave_single_steps_to_keras()

    def run(self, batch: Any) -> Any:
        """Take one step on this batch, outside the loop."""
        logs = self._run(batch)
        if self.loop_for is not None:
            self._steps[trace := self.step.trace_for(batch)] += 1
            if self._loop is None or self._steps[trace] > self._steps[self._trace]:
                self.loop_on(batch)
        return logs

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        """Take a group of at most `room` steps, from step `index` of the epoch on."""
        if self.has_ended:
            raise StopIteration  # Some inputs would go on if they were asked again.
        if self.feed is not None and not self.feed.is_dropped:
            return self.take_from(self.feed.group_at(iterator, index), index, room)
        if isinstance(self.step, KerasStep) and (self.loop_for is None or self.compiled_loop is not None):
            return self.step.advance(iterator, index, room)
        if not isinstance(self._loop, StepLoop):
            return 1, self.run(next(iterator))
        done, logs, other = self._loop.from_iterator(iterator, count := min(self.group, room))
        self.has_ended = other is None and done < count
        return self._completed(done, logs, other)

    def take_from(self, group: Group, index: int, room: int) -> Progress:
        """Take at most `room` steps on the group's batches, from step `index` on."""
        # TensorFlow's loop might copy whole arrays to the device, for which there has been no room.
        is_elsewhere = isinstance(self._loop, StepLoop) and self.feed and group.device != self.feed.device
        if self._loop is None or group.rows is None or is_elsewhere:
            return 1, self.run(group.batch(index))
        count = min(self.group, room, group.stop - index)
        done, logs = self._loop.from_group(group, index, count)
        if isinstance(self._loop, CompiledLoop):
            count = 0 if done else 1
            if self._loop.failure is not None:
                self._loop = self.loop_for = None
        return self._completed(done, logs, group.batch(index + done) if done < count else None)

    def _completed(self, done: int, logs: Any, other: Any) -> Progress:
        self._steps[self._trace] += done
        if other is not None:
            done, logs = done + 1, self.run(other)
        # Keras converts them for every step of the group.
        return done, synchronized(logs)

    def _run(self, batch: Any) -> Any:
        if (make_room := self.make_room) is not None:
            try:
                return self.step.run(batch)
            except tf.errors.OpError as error:
                if not device_memory.ran_out(error):
                    raise
            self.make_room = None
            make_room()
        return self.step.run(batch)

    def loop_on(self, batch: Any, head_start: int = 0) -> None:
        """Take such batches in a loop from now on. `step` must have run on this one, or be about to."""
        if self.loop_for is not None:
            self._trace, self._loop = self.step.trace_for(batch), self.loop_for(batch)
            self._steps[self._trace] += head_start
            self.compiled_loop = self._loop if isinstance(self._loop, CompiledLoop) else None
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
        self._feed: Feed = getattr(runner, "feed", None) or Feed()  # A runner on JAX has none.

    def close(self) -> None:
        self._feed.close()

    def _advance(self) -> Progress:
        if self._index >= self._length:
            self._feed.before_iterator()
            self._iterator, self._index = iterator_of(self.dataset), 0
            self._feed.begin_epoch()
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
