"""Hold examples in memory in one of two layouts. Each is safe under parallel calls, and keeps to its room.

A layout holds nothing itself. It makes the resources for a room, and writes the ops that use them.
"""

from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf

NO_SLOT = -1
_ONE_BY_ONE_OVERHEAD = 512


class SlotLayout(Protocol):
    def new(self, room: int) -> list[tf.Tensor]:
        """Return the resources and numbers of an empty cache of so many bytes."""

    def get(self, parts: Sequence[tf.Tensor], slots: tf.Tensor) -> list[tf.Tensor]:
        """Return the results in these slots."""

    def put(self, parts: Sequence[tf.Tensor], admitted: tf.Tensor, made: Sequence[tf.Tensor]) -> tf.Tensor:
        """Keep those of the admitted examples that fit. Gives their slots, once these can be read."""


def _counter() -> tf.Tensor:
    return tf.Variable([0, 0, 0], dtype=tf.int64, trainable=False).handle


def _take(counter: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    """Add to a counter and give its value before. Skipping ahead in a random stream is TensorFlow's only op
    that does both under one lock; it counts in steps of 256."""
    before = tf.raw_ops.RngReadAndSkip(resource=counter, alg=1, delta=tf.cast(amount, tf.uint64))
    return before[0] // 256


class Columns:
    """Keeps examples of one shape in an array for each result, so that a batch is one gather."""

    def __init__(self, results: Sequence[tf.TensorSpec], row_bytes: int) -> None:
        self._results, self._row_bytes = results, row_bytes

    def new(self, room: int) -> list[tf.Tensor]:
        rows = room // self._row_bytes
        # Left unset, so that the system commits a page only when a row is written.
        columns = (
            tf.Variable(tf.raw_ops.Empty(shape=[rows, *v.shape], dtype=v.dtype), trainable=False).handle
            for v in self._results
        )
        return [tf.constant(rows, tf.int64), _counter(), *columns]

    def get(self, parts: Sequence[tf.Tensor], slots: tf.Tensor) -> list[tf.Tensor]:
        found = []
        for column, value in zip(parts[2:], self._results, strict=True):
            found.append(tf.raw_ops.ResourceGather(resource=column, indices=slots, dtype=value.dtype))
            found[-1].set_shape([None, *value.shape])
        return found

    def put(self, parts: Sequence[tf.Tensor], admitted: tf.Tensor, made: Sequence[tf.Tensor]) -> tf.Tensor:
        rows, counter, *columns = parts
        counts = tf.cast(admitted, tf.int64)
        slots = _take(counter, tf.reduce_sum(counts)) + tf.cumsum(counts, exclusive=True)
        kept = admitted & (slots < rows)
        chosen = tf.where(kept)[:, 0]
        written = [
            tf.raw_ops.ResourceScatterUpdate(
                resource=column, indices=tf.gather(slots, chosen), updates=tf.gather(part, chosen)
            )
            for column, part in zip(columns, made, strict=True)
        ]
        with tf.control_dependencies(written):
            return tf.where(kept, slots, tf.constant(NO_SLOT, tf.int64))


class Boxes:
    """Keeps large examples, and those of any shape, as they are, and hands them out without a copy.

    A batch is one example, whose results have no batch axis.
    """

    def __init__(self, results: Sequence[tf.TensorSpec]) -> None:
        self._results = results

    def new(self, room: int) -> list[tf.Tensor]:
        boxes = tf.raw_ops.AnonymousMutableHashTable(key_dtype=tf.int64, value_dtype=tf.variant)
        return [tf.constant(room, tf.int64), _counter(), boxes]

    def get(self, parts: Sequence[tf.Tensor], slots: tf.Tensor) -> list[tf.Tensor]:
        box = tf.raw_ops.LookupTableFindV2(
            table_handle=parts[2], keys=tf.reshape(slots, []), default_value=tf.raw_ops.OptionalNone()
        )
        types, shapes = [v.dtype for v in self._results], [v.shape for v in self._results]
        return list(tf.raw_ops.OptionalGetValue(optional=box, output_types=types, output_shapes=shapes))

    def put(self, parts: Sequence[tf.Tensor], admitted: tf.Tensor, made: Sequence[tf.Tensor]) -> tf.Tensor:
        room, counter, boxes = parts
        size = tf.add_n([bytes_of(part) for part in made]) + _ONE_BY_ONE_OVERHEAD
        slot = _take(counter, size * tf.cast(admitted[0], tf.int64))

        def keep() -> tf.Tensor:
            # A slice would keep alive all of the tensor that it was cut from.
            box = tf.raw_ops.OptionalFromValue(components=[tf.raw_ops.DeepCopy(x=part) for part in made])
            written = tf.raw_ops.LookupTableInsertV2(table_handle=boxes, keys=slot, values=box)
            with tf.control_dependencies([written]):
                return tf.reshape(slot, [1])

        return tf.cond(admitted[0] & (slot + size <= room), keep, lambda: tf.constant([NO_SLOT], tf.int64))


def bytes_of(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.dtype == tf.string:
        return tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64) + 24)
    return tf.size(tensor, tf.int64) * tensor.dtype.size
