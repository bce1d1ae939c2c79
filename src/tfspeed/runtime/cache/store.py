"""A cache for one piece of work, and the single op through which a function uses it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from tfspeed.compiler.frontend.read import read
from tfspeed.compiler.ir import edit
from tfspeed.compiler.ir.ops import CACHED, Function, Op, Value
from tfspeed.compiler.ir.stages import Stage, walk
from tfspeed.internals.graph import graphs
from tfspeed.runtime import memory
from tfspeed.runtime.cache.disk import DiskCache
from tfspeed.runtime.cache.lookup import LookUp, OnBatch
from tfspeed.runtime.cache.slots import Boxes, Columns
from tfspeed.runtime.cache.storage import EVERY_KEY, Storage

# Above this, an example is better handed out as it is than copied out of a column.
_LARGEST_ROW_BYTES = 256 << 10
# Up to this size, hashing an example's files takes less time than a call of Python for their stamp.
_SMALL_FILE_BYTES = 256 << 10
_OWNER = "tfspeed_store"


@dataclass(frozen=True)
class CacheSpec:
    body: Function  # from the values that identify an example to what is kept of it
    room: int  # bytes
    budget: int | None  # bytes, for the whole process
    folder: DiskCache | None
    examples: int  # distinct ones
    example_bytes: float
    example_seconds: float
    file_bytes: float  # that an example reads
    hit_rate: float  # expected over the whole job


class Store:
    """It has no room until `open` or `storage.start_anew` is called."""

    def __init__(self, plan: CacheSpec, knobs: Sequence[int] = EVERY_KEY) -> None:
        self.plan = plan
        self.stacks = fits_columns(plan.body.results)
        shelf = (Columns if self.stacks else Boxes)(plan.body.results)
        self.storage = Storage(shelf, knobs)
        self._look_up = LookUp(plan.body, self.storage, shelf, plan.folder)
        self.handles = self.storage.handles

    def open(self) -> None:
        """Take its room from the memory budget."""
        memory.claim(self, 0)  # what it had reserved as a candidate
        self.storage.join_budget(self.plan.room, self.plan.budget, self.plan.examples)

    def empty(self) -> None:
        """Give the memory back. The cache stays right, and keeps nothing more."""
        self.storage.leave_budget()

    def lacking(self) -> int:
        """The bytes of its room that are not yet set aside for it."""
        return max(self.plan.room - memory.claimed(self) - memory.claimed(self.storage), 0)

    def held(self) -> int:
        return self.storage.held()

    def for_one(self) -> Op:
        """Takes the body's arguments and gives its results."""

        def one(*values: tf.Tensor) -> list[tf.Tensor]:
            found = self._look_up.of_one(values, stamped=self.plan.file_bytes > _SMALL_FILE_BYTES)
            return [part[0] for part in found] if self.stacks else found

        return self._call(one, self.plan.body.arguments, self.plan.body.results)

    def for_batch(self, batched: OnBatch | None) -> Op:
        """`batched` is the body on a batch, if it has such a form."""
        arguments, results = (
            [Value(v.dtype, tf.TensorShape([None, *v.shape])) for v in values]
            for values in (self.plan.body.arguments, self.plan.body.results)
        )
        return self._call(lambda *values: self._look_up.of_batch(values, batched), arguments, results)

    def _call(
        self, body: Callable[..., list[tf.Tensor]], arguments: Sequence[Value], results: Sequence[Value]
    ) -> Op:
        traced = graphs.trace(body, [value.spec for value in arguments], compiled=False)
        # The store lives as long as the ops that use it.
        setattr(self.handles[0], _OWNER, self)
        inputs = (*arguments, *(Value(t.dtype, t.shape, captured=t) for t in traced.captures))
        # The function shows no ops: to every analysis this is one pure op that can fail.
        sealed = Function((), (), ()).with_trace(replace(traced, captures=()))
        return Op("StatefulPartitionedCall", inputs, tuple(results), functions={"f": (sealed,)}).with_attrs(
            Tin=[value.dtype for value in inputs], Tout=[value.dtype for value in results], **{CACHED: True}
        )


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


_unsealed: weakref.WeakKeyDictionary[Function, Function] = weakref.WeakKeyDictionary()


def unsealed(function: Function) -> Function:
    """The function with the ops of each look-up in the place of its call, to be run and not analysed.

    A call is placed and optimized again for each iterator, which takes longer than a short epoch.
    """
    if not any(CACHED in op.attrs for op in function.ops):
        return function
    if function not in _unsealed:
        _unsealed[function] = edit.with_each_op(function, _opened)
    return _unsealed[function]


def _opened(op: Op) -> Op | Sequence[Op]:
    if CACHED not in op.attrs:
        return op
    assert op.bodies[0].traced is not None
    ops, results = edit.applied(read(op.bodies[0].traced), op.inputs)
    ended = Op("IdentityN", results, op.outputs, done=op.done).with_attrs(T=[v.dtype for v in results])
    return [*(replace(inner, after=inner.after | op.after) for inner in ops), ended]
