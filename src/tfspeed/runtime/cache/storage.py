"""Manage the memory of one cache: taken from the budget, given up when it is idle, and taken again."""

import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfspeed.internals.graph import graphs, own_python
from tfspeed.runtime import memory
from tfspeed.runtime.cache.layouts import SlotLayout

_NEVER = 1 << 62
EVERY_KEY = (-1, -1, np.iinfo("int64").max)
# More room means starting empty, which a little more would not repay.
_WORTHWHILE_GROWTH = 1.5
_numbers = itertools.count()
_in_use: weakref.WeakValueDictionary[int, "Storage"] = weakref.WeakValueDictionary()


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
