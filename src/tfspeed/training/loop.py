"""Take many steps with one trace, without returning to Python.

Keras traces its step anew for batches of new shapes, and each trace holds the Python values of its time. So a
loop takes only the batches that its trace would have been given, and hands the first other one back.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfspeed.experiment.engine import Rejected
from tfspeed.internals import step_traces
from tfspeed.training.augment import Moved
from tfspeed.training.rows import Rows, batch_of
from tfspeed.training.stepper import graph_function, plain
from tfspeed.training.xla import Guard

Taken = tuple[int, Any, Any]  # the number of steps, the last one's logs, and the batch handed back or None


class Loop:
    """`narrower` are the specs of the batches that belong to other traces. `guard` may refuse more."""

    def __init__(
        self, trace: Any, narrower: Sequence[Any], guard: Guard | None = None, moved: Moved | None = None
    ) -> None:
        if not all(isinstance(value, tf.Tensor) for value in tf.nest.flatten(trace.structured_outputs)):
            raise Rejected("cannot-trace", "the step logs something that is not a dense tensor")
        self.trace, self._narrower, self._guard, self._moved = trace, narrower, guard, moved
        self._spec = step_traces.spec_of(trace)
        self._iterator_loop = graph_function(self._over_iterator)
        self._rows_loop = graph_function(self._over_rows)

    def from_iterator(self, iterator: Iterator[Any], count: int) -> Taken:
        """Fewer than `count` steps with no batch handed back mean that the input has ended."""
        done, logs, last = self._iterator_loop(iterator, tf.constant(count))
        return (done := int(done)), logs, last.get_value() if done < count and last.has_value() else None

    def from_rows(self, rows: Rows, first: int, count: int) -> Taken:
        stop, done, logs = min(first + count, rows.full_batches), 0, None
        if first < stop:
            bounds = tf.constant([first, stop], tf.int64)
            taken, logs = self._rows_loop(rows.tensors, rows.order, rows.batch_size, bounds)
            done = int(taken)
        return done, logs, rows.batch(first + done) if done < count else None

    def _over_iterator(self, iterator: Any, count: tf.Tensor) -> Any:
        empty = tf.experimental.Optional.empty
        spec = self._moved.spec if self._moved else iterator.element_spec

        def read() -> Any:
            item = iterator.get_next_as_optional()
            if (moved := self._moved) is None:
                return item
            return tf.cond(
                item.has_value(),
                lambda: tf.experimental.Optional.from_value(moved.completed(item.get_value())),
                lambda: empty(spec),
            )

        def body(done: tf.Tensor, _: tf.Tensor, logs: Any, __: Any) -> Any:
            item = read()
            takes = _both(item.has_value(), lambda: self._takes(plain(item.get_value())))
            logs = _if(takes, lambda: self._step(plain(item.get_value())), lambda: logs)
            return done + tf.cast(takes, done.dtype), tf.convert_to_tensor(takes), logs, item

        done, _, logs, last = self._repeat(body, count, empty(spec))
        return done, logs, last

    def _over_rows(self, tensors: Any, order: tf.Tensor, batch_size: int, bounds: tf.Tensor) -> Any:
        def body(done: tf.Tensor, _: tf.Tensor, logs: Any) -> Any:
            batch = batch_of(tensors, order, batch_size, bounds[0] + done)
            batch = tf.nest.map_structure(
                lambda part: tf.ensure_shape(part, [batch_size, *part.shape[1:]]), batch
            )
            takes = self._takes(batch)
            logs = _if(takes, lambda: self._step(batch), lambda: logs)
            return done + tf.cast(takes, done.dtype), tf.convert_to_tensor(takes), logs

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

    def _takes(self, batch: Any) -> Any:
        takes = _fits(batch, self._spec)
        for spec in self._narrower:
            other = _fits(batch, spec)
            takes = _and(takes, not other if isinstance(other, bool) else ~other)
        guard = self._guard
        return takes if guard is None else _both(takes, lambda: guard(_shaped(batch, self._spec)))

    def _step(self, batch: Any) -> Any:
        return self.trace(_shaped(batch, self._spec))


# Conditions are Python's booleans where they are known while tracing, since each branch costs time in a step.
def _if(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    return tf.cond(condition, then, otherwise)


def _both(condition: Any, further: Callable[[], Any]) -> Any:
    return (
        condition and further()
        if isinstance(condition, bool)
        else tf.cond(condition, lambda: tf.convert_to_tensor(further()), lambda: tf.constant(False))
    )


def _and(first: Any, second: Any) -> Any:
    if isinstance(first, bool):
        return first and second
    return second and first if isinstance(second, bool) else first & second


def _fits(batch: Any, spec: Any) -> Any:
    """Whether the batch has the shapes of the spec."""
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
    """The batch that fits the spec, with that as its static type."""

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
