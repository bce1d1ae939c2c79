"""Hold one cache's examples in memory, which is taken from the budget, given up when idle, and taken again.

A *layout* holds nothing itself: it makes the resources for a room, and writes the ops that use them. Each is
safe under parallel calls, and keeps to its room.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tfspeed.internals.graph import graphs, own_python
from tfspeed.runtime import memory

NO_SLOT = -1
_ONE_BY_ONE_OVERHEAD = 512
_NEVER = 1 << 62
EVERY_KEY = (-1, -1, np.iinfo("int64").max)
# More room means starting empty, which a little more would not repay.
_WORTHWHILE_GROWTH = 1.5
_numbers = itertools.count()
_in_use: weakref.WeakValueDictionary[int, "Storage"] = weakref.WeakValueDictionary()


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


class Contents(NamedTuple):
    """Holds a cache's resources. A call takes all at once, and may go on with them after a new start."""

    key_mask: tf.Tensor
    check_mask: tf.Tensor
    greatest_key: tf.Tensor  # to keep
    table: tf.Tensor  # by an example's first hash: its slot, its check, and the stamp of its files
    slots: Sequence[tf.Tensor]


class Storage:
    def __init__(self, layout: SlotLayout, key_filter: Sequence[int] = EVERY_KEY) -> None:
        """Start with no room. `key_filter` has the first three fields of the `Contents`."""
        self.layout, self._key_filter, self._number = layout, key_filter, next(_numbers)
        self._wanted = self._interval = 0
        self._budget: int | None = None
        # Another cache is idle if it has not been read since the first of these.
        self._moments = (memory.moment(),) * 2
        with tf.init_scope(), tf.device("/CPU:0"):
            # The misses until the next review, and those since it was empty that were of changed files.
            self._tally = tf.Variable([_NEVER, 0], dtype=tf.int64, trainable=False)
            self._read = tf.Variable(False, trainable=False)
            parts = self._new_parts(0)
            self._types, self._shapes = [p.dtype for p in parts], [p.shape for p in parts]
            self._contents = tf.Variable(tf.raw_ops.OptionalFromValue(components=parts), trainable=False)
        self.room = 0
        self.handles = [self._contents.handle, self._tally.handle, self._read.handle]

    def _new_parts(self, room: int) -> list[tf.Tensor]:
        table = tf.raw_ops.AnonymousMutableHashTableOfTensors(
            key_dtype=tf.int64, value_dtype=tf.int64, value_shape=[3]
        )
        return [*(tf.constant(n, tf.int64) for n in self._key_filter), table, *self.layout.new(room)]

    def contents(self) -> Contents:
        held = tf.raw_ops.ReadVariableOp(resource=self._contents.handle, dtype=tf.variant)
        parts = tf.raw_ops.OptionalGetValue(
            optional=held, output_types=self._types, output_shapes=self._shapes
        )
        key_mask, check_mask, greatest_key, table, *slots = parts
        return Contents(key_mask, check_mask, greatest_key, table, slots)

    def held(self) -> int:
        with tf.init_scope(), tf.device("/CPU:0"):
            return int(tf.raw_ops.LookupTableSizeV2(table_handle=self.contents().table))

    def start_anew(self, room: int) -> None:
        """Empty the cache and give it `room`. What it held is freed once the calls under way have ended."""
        with tf.init_scope(), tf.device("/CPU:0"):
            contents = tf.raw_ops.OptionalFromValue(components=self._new_parts(room))
            tf.raw_ops.AssignVariableOp(resource=self._contents.handle, value=contents)
            self._tally.assign([self._interval or _NEVER, 0])
        self.room = room

    def join_budget(self, wanted: int, budget: int | None, examples: int) -> None:
        """Take up to `wanted` bytes, and from then on review that after each epoch's worth of misses."""
        with memory.lock:
            if self._number in _in_use:
                return
            _in_use[self._number] = self
            self._wanted, self._budget, self._interval = wanted, budget, max(examples, 1)
            self.start_anew(memory.take(self, wanted, budget, self._moments[0], from_unread=False))
            if self.room < wanted:
                self._review_at_next_miss()

    def leave_budget(self) -> None:
        with memory.lock:
            self._wanted = self._interval = 0
            self.start_anew(0)
            memory.claim(self, 0)

    def was_read(self) -> bool:
        with tf.init_scope():
            if read := bool(self._read.numpy()):
                self._read.assign(False)
        return read

    def vacate(self) -> None:
        self.start_anew(0)
        self._review_at_next_miss()
        # Two caches that take turns must not go on taking each other's room.
        self._interval *= 2
        self._moments = (min(self._moments),) * 2

    def _review_at_next_miss(self) -> None:
        with tf.init_scope():
            self._tally.assign([0, 0])

    def note_read(self) -> None:
        """Write the op that marks the cache as not idle."""
        tf.raw_ops.AssignVariableOp(resource=self._read.handle, value=True)

    def note_misses(self, count: tf.Tensor, of_changed_files: tf.Tensor) -> None:
        """Write the op that counts towards the next review."""
        tf.raw_ops.AssignAddVariableOp(
            resource=self._tally.handle, value=tf.stack([-count, of_changed_files])
        )

    def reviewed_contents(self) -> Contents:
        """Write the ops that review the room if that is due, and then read the contents."""
        done = graphs.rare_branch(
            self._tally.read_value()[0] > 0,
            lambda: [tf.constant(False)],
            lambda: own_python.call(_review, [tf.constant(self._number, tf.int64)], [tf.bool]),
        )
        with tf.control_dependencies(done):
            return self.contents()

    def review(self) -> None:
        """Take more room if some has come free, and start anew if most of the files have changed."""
        left, changed = self._tally.numpy().tolist()
        if left > 0:
            return  # Another thread has just done it.
        since, self._moments = self._moments[0], (self._moments[1], memory.moment())
        room = self.room
        if self._wanted > room * _WORTHWHILE_GROWTH:
            room = memory.take(self, self._wanted, self._budget, since, from_unread=True)
        # The old results of a changed file keep their slot, since a call may be reading it.
        if room > self.room * _WORTHWHILE_GROWTH or 2 * changed > self.held():
            self.start_anew(room)
        else:
            memory.claim(self, self.room)
            self._tally.assign([self._interval, changed])


def _review(number: np.int64) -> bool:
    # Whoever holds the lock may be waiting for this thread of TensorFlow's. The next miss tries again.
    if (storage := _in_use.get(int(number))) is not None and memory.lock.acquire(blocking=False):
        try:
            storage.review()
        finally:
            memory.lock.release()
    return True
