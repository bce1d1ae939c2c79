"""A cache for one piece of work, and the single op through which a function uses it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tfspeed.internals import graphs
from tfspeed.pipeline.caching.disk import Folder
from tfspeed.pipeline.caching.files import NOTE_BYTES, Watch
from tfspeed.pipeline.caching.keys import first_hash, keys_of
from tfspeed.pipeline.caching.shelves import Boxes, Columns, Shelf
from tfspeed.pipeline.graph import families
from tfspeed.pipeline.graph.emit import replay, waiting_for
from tfspeed.pipeline.graph.ir import CACHED, Function, Op, Value
from tfspeed.pipeline.stages import Stage, walk

# Above this, an example is better handed out as it is than copied out of a column.
_LARGEST_ROW_BYTES = 256 << 10
_EVERY_KEY = (-1, -1, np.iinfo("int64").max)
_OWNER = "tfspeed_store"
OnBatch = Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]


@dataclass(frozen=True)
class Plan:
    body: Function  # from the values that identify an example to what is kept of it
    room: int  # bytes
    folder: Folder | None
    examples: int  # distinct ones
    example_bytes: float
    example_seconds: float
    hit_rate: float  # expected over the whole job
    arguments: Stage | None  # gives the body's arguments for every example, where that can be known


class Store:
    def __init__(self, plan: Plan, knobs: Sequence[int] = _EVERY_KEY) -> None:
        """`knobs` are a mask for each hash of a key, and the greatest first hash to keep."""
        self.plan = plan
        self.stacks = fits_columns(plan.body.results)
        readers = (op for op in plan.body.ops if op.type in families.FILE_READS)
        self._files = sorted({plan.body.arguments.index(op.inputs[0]) for op in readers})
        self._watch = Watch(int(2 * plan.room / (plan.example_bytes + 2 * NOTE_BYTES)) + 1)
        with tf.init_scope(), tf.device("/CPU:0"):
            self._shelf: Shelf = (Columns if self.stacks else Boxes)(plan.body.results, plan.room)
            self._knobs = tf.Variable(knobs, dtype=tf.int64, trainable=False)
        self.handles = [self._knobs.handle, *self._shelf.handles]
        # Python callbacks live as long as the graphs that use them, and the store as long as its handles.
        self._traces: list[graphs.Traced] = []
        self._frozen_at: int | None = None  # how many changes to files had been seen by then
        setattr(self._knobs.handle, _OWNER, self)

    def empty(self) -> None:
        """Give the memory back. The cache stays right, and keeps nothing more."""
        self._shelf.empty()

    def held(self) -> int:
        return int(tf.raw_ops.LookupTableSizeV2(table_handle=self._shelf.handles[0]))

    def freeze_if_holding(self, count: float) -> bool:
        """If that many examples are held and their files are unchanged, make them ready for `read_frozen`."""
        if self._frozen_at is None and self.held() != count:
            return False
        if (changes := self._watch.drop_changed(self._shelf.handles[0])) != self._frozen_at:
            self._frozen_at = changes if self._shelf.freeze(count) else None
        return self._frozen_at is not None

    def read_frozen(self, values: Sequence[tf.Tensor], one: bool) -> list[tf.Tensor]:
        found = self._shelf.read_frozen(
            first_hash([value[tf.newaxis] for value in values] if one else values)
        )
        return [part[0] for part in found] if one and self.stacks else found

    def for_one(self) -> Op:
        """Takes the body's arguments and gives its results."""

        def one(*values: tf.Tensor) -> list[tf.Tensor]:
            found = self._fetch([value[tf.newaxis] for value in values], None)
            return [part[0] for part in found] if self.stacks else found

        return self._call(one, self.plan.body.arguments, self.plan.body.results)

    def for_batch(self, batched: OnBatch | None) -> Op:
        """`batched` is the body on a batch, if it has such a form."""
        arguments, results = (
            [Value(v.dtype, tf.TensorShape([None, *v.shape])) for v in values]
            for values in (self.plan.body.arguments, self.plan.body.results)
        )
        return self._call(lambda *values: self._fetch(values, batched), arguments, results)

    def _call(
        self, body: Callable[..., list[tf.Tensor]], arguments: Sequence[Value], results: Sequence[Value]
    ) -> Op:
        traced = graphs.trace(body, [value.spec for value in arguments], compiled=False)
        self._traces.append(traced)
        inputs = (*arguments, *(Value(t.dtype, t.shape, captured=t) for t in traced.captures))
        # The function shows no ops: to every analysis this is one pure op that can fail.
        sealed = Function((), (), (), traced=replace(traced, captures=()))
        return Op("StatefulPartitionedCall", inputs, tuple(results), functions={"f": (sealed,)}).with_attrs(
            Tin=[value.dtype for value in inputs], Tout=[value.dtype for value in results], **{CACHED: True}
        )

    def _fetch(self, values: Sequence[tf.Tensor], batched: OnBatch | None) -> list[tf.Tensor]:
        keys, knobs = keys_of(values), self._knobs.read_value()

        def work(positions: tf.Tensor) -> tuple[tf.Tensor, Sequence[tf.Tensor]]:
            wanted, *missing = (tf.gather(part, positions) for part in (keys, *values))
            admitted = wanted[:, 0] & knobs[0] <= knobs[2]
            if not self._files:
                return admitted, self._all_made(wanted, missing, batched)
            names = tf.stack([missing[position] for position in self._files], axis=1)
            watched = graphs.own_python(self._watch.note, [wanted[:, 0], names], tf.bool)
            with tf.control_dependencies([watched]):
                return admitted & tf.reshape(watched, [-1]), self._all_made(wanted, missing, batched)

        with waiting_for([self._watch_files(tf.shape(keys, tf.int64)[0]).op] if self._files else []):
            return self._shelf.fetch(keys & knobs[:2], work)

    def _watch_files(self, count: tf.Tensor) -> tf.Tensor:
        """Look at the files when an iterator starts, and after each pass of one that repeats."""
        # With no name, this table belongs to its kernel, and so to the iterator.
        countdown = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.int64)
        zero = tf.constant(0, tf.int64)
        left = tf.raw_ops.LookupTableFindV2(table_handle=countdown, keys=zero, default_value=zero)

        def look() -> int:
            self._watch.drop_changed(self._shelf.handles[0])
            return self.plan.examples

        [left] = graphs.rare_branch(
            tf.reshape(left, []) > 0, lambda: [left], lambda: [graphs.own_python(look, [], tf.int64)]
        )
        tf.raw_ops.LookupTableInsertV2(table_handle=countdown, keys=zero, values=left - count)
        return left

    def _all_made(
        self, keys: tf.Tensor, values: Sequence[tf.Tensor], batched: OnBatch | None
    ) -> Sequence[tf.Tensor]:
        if not self.stacks:
            return self._made(keys[0], *(value[0] for value in values))
        if batched is not None and self.plan.folder is None:
            return batched(values)
        specs = [value.spec for value in self.plan.body.results]
        made, traced = graphs.for_each_at_once(self._made, [keys, *values], specs)
        self._traces.append(traced)
        return made

    def _made(self, key: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
        """From the folder, or else by doing the work."""
        folder, results = self.plan.folder, self.plan.body.results
        if folder is None:
            return replay(self.plan.body, values)
        names = (
            tf.stack([values[position] for position in self._files])
            if self._files
            else tf.zeros([0], tf.string)
        )
        found, stamp, parts = graphs.own_python(folder.load, [key, names], [tf.bool, tf.int64, tf.string])

        def read() -> list[tf.Tensor]:
            return [
                tf.ensure_shape(tf.io.parse_tensor(parts[i], v.dtype), v.shape) for i, v in enumerate(results)
            ]

        def make_and_save() -> list[tf.Tensor]:
            made = replay(self.plan.body, values)
            serialized = tf.stack([tf.io.serialize_tensor(part) for part in made])
            graphs.own_python(folder.save, [key, stamp, serialized], tf.bool)
            return made

        return graphs.rare_branch(tf.reshape(found, []), read, make_and_save)


def fits_columns(results: Sequence[Value]) -> bool:
    sizes = [value.nbytes for value in results]
    plain = all(value.dtype in _COLUMN_TYPES for value in results)
    return plain and None not in sizes and sum(filter(None, sizes)) <= _LARGEST_ROW_BYTES


_COLUMN_TYPES = (tf.bool, tf.uint8, tf.int32, tf.int64, tf.float16, tf.float32, tf.float64, tf.complex64)


def stores_of(root: Stage) -> list[Store]:
    functions = (function for stage in walk(root) for function in stage.functions.values())
    return [store_of(op) for function in functions for op in function.ops if CACHED in op.attrs]


def store_of(op: Op) -> Store:
    return next(getattr(value.captured, _OWNER) for value in op.inputs if hasattr(value.captured, _OWNER))
