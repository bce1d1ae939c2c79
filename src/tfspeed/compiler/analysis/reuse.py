"""Do a pure step of the compiler once for all the functions of a process that are equal.

A sweep traces the same lambdas anew for each trial. A step's result is kept as bytes, in which all that it
takes from its function (ops, values, source lines, tensors, caches) stands only as a position. So it keeps
nothing alive, and what is read back for an equal function is made of that function's own parts.
"""

import dataclasses
import hashlib
import io
import pickle
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfspeed.compiler.analysis.caching.identity import identity
from tfspeed.compiler.ir import Function, Op, Value, edit
from tfspeed.compiler.ir.ops import DRAW, CacheCall, CacheSpec
from tfspeed.internals.graph import graphs, resources
from tfspeed.internals.graph.memo import Memo

_Result = TypeVar("_Result")
_MOST_CONSTANT_BYTES = 4 << 20  # A result may hold a copy of them.
_A_HANDLE = Value.of(0, tf.int8)
# The bytes of a result, and the traces of the XLA functions that it calls.
_results: Memo[Hashable, tuple[bytes, list[graphs.Traced]]] = Memo(most_entries=256, most_bytes=32 << 20)


class _Foreign(Exception):
    """A result holds a tensor or a cache that its function does not."""


def reused(
    step: Hashable, function: Function, work: Callable[[], _Result], *marked: Collection[Op]
) -> _Result:
    """Return `work()`, or the result that was kept for an equal function. One is kept when its like recurs.

    The result must depend on nothing but `step`, the function, and which of its ops are in each of `marked`.
    """
    if not _results.has_met((step, *(op.type for op in function.all_ops()))):
        return work()
    parts = list(_parts(function))
    if (name := _exact_name(function, parts, _MOST_CONSTANT_BYTES)) is None:
        return work()
    ops = [part for part in parts if isinstance(part, Op)]
    key = (step, name, *(bytes(op in group for op in ops) for group in marked))
    if (kept := _results.get(key)) is None:
        result, file = work(), io.BytesIO()
        try:
            (writer := _Writer(file, parts)).dump(result)
        except _Foreign:
            return result
        _results.put(key, kept := (file.getvalue(), writer.traces), file.tell())
    # Read back at once, so that later steps meet the same function now as they will the next time.
    found: _Result = _Reader(kept[0], [*parts, *kept[1]]).load()
    return found


def exact_name(function: Function, most_bytes: int) -> Hashable | None:
    """Return what two functions share only if no step of the compiler can tell them apart.

    There is none for a function with hidden inputs, or with more than `most_bytes` of constants.
    """
    return _exact_name(function, list(_parts(function)), most_bytes)


def _exact_name(function: Function, parts: Sequence[object], most_bytes: int) -> Hashable | None:
    values = list(dict.fromkeys(part for part in parts if isinstance(part, Value)))
    if sum(value.nbytes or 0 for value in values if value.given) > most_bytes:
        return None
    # A step asks only of what kind a handle is, unless it is that of a table which can change.
    handles = [value.captured for value in values if value.given and value.dtype in (tf.resource, tf.variant)]
    kinds = [
        (resources.is_variable(h), resources.is_seed_variable(h), resources.is_static_table(h))
        for h in handles
    ]
    if not all(map(any, kinds)) or (name := identity(edit.with_each_op(function, _without_handles))) is None:
        return None
    # The rest is what `identity` leaves out, as it makes no difference to the results.
    first: dict[int, int] = {}
    sharing = [-1 if part is None else first.setdefault(_key(part), len(first)) for part in parts]
    ops = [(op.name, op.attr(DRAW)) for op in parts if isinstance(op, Op)]
    names = [(value.name, value.passed) for value in values]
    shapes = [value.shape for value in values if value.captured is not None]
    bodies = [(identity(part.body), part.on_disk) for part in parts if isinstance(part, CacheSpec)]
    return name, hashlib.sha256(repr((kinds, sharing, ops, names, shapes, bodies)).encode()).digest()


def _without_handles(op: Op) -> Op:
    handles = {value: _A_HANDLE for value in op.inputs if value.dtype == tf.resource}
    return edit.rewired(op, handles) if handles else op


def _parts(function: Function) -> Iterator[object]:
    """Yield all that a result may take from the function, in the same order for equal functions."""
    yield from (function, function.traced)
    values = [*function.arguments, *function.results]
    for op in function.ops:
        yield from (op, op.done, op.attrs, op.traceback, op.allocation, op.cache)
        values += (*op.inputs, *op.outputs)
        bodies = [body for name in sorted(op.functions) for body in op.functions[name]]
        if isinstance(call := op.allocation, CacheCall):
            bodies += filter(None, (call.cache.body, call.batched_body))
        for body in bodies:
            yield from _parts(body)
    for value in values:
        yield from (value, value.captured, value.constant)


def _key(part: object) -> int:
    # Each reading of a graph wraps the same op and the same function anew.
    if type(part) is graphs.OpTraceback:
        return id(part.op)
    return id(part.definition) if type(part) is graphs.Traced else id(part)


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, parts: Sequence[object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._positions = {_key(part): n for n, part in enumerate(parts) if part is not None}
        self._count = len(parts)
        self.traces: list[graphs.Traced] = []

    def persistent_id(self, part: Any) -> int | None:
        if (position := self._positions.get(id(part))) is not None or type(part) in _PLAIN:
            return position
        if (position := self._positions.get(_key(part))) is not None:
            return position
        if isinstance(part, graphs.Traced) and part.compiled:
            # Written anew, it would be compiled anew.
            if not graphs.captures_nothing(part):
                raise _Foreign
            self.traces.append(part)
            return self._count + len(self.traces) - 1
        if isinstance(part, CacheSpec | tf.Tensor):
            raise _Foreign
        # The traces and tracebacks of our own code are dropped. A function runs as well without its trace.
        return -1 if isinstance(part, graphs.Traced | graphs.OpTraceback) else None

    def reducer_override(self, part: Any) -> Any:
        if type(part) not in (Function, Op, Value):
            return NotImplemented
        # Only its fields, and not what analyses have noted in it.
        return _blank, (type(part),), {name: getattr(part, name) for name in _FIELDS[type(part)]}


def _blank(kind: type) -> object:
    return object.__new__(kind)


_PLAIN = frozenset({str, bytes, int, bool, tuple, list, dict, frozenset, type(None), Op, Value})
_FIELDS = {kind: [field.name for field in dataclasses.fields(kind)] for kind in (Function, Op, Value)}


class _Reader(pickle.Unpickler):
    def __init__(self, encoded: bytes, parts: Sequence[object]) -> None:
        super().__init__(io.BytesIO(encoded))
        self._parts = parts

    def persistent_load(self, position: int) -> object:
        return None if position < 0 else self._parts[position]
