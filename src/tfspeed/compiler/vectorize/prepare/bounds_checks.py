"""Prove that slices and gathers stay in range, which also fixes the shape of `x[top : top + 28]`."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.bounds import Bounds, integer_bounds
from tfspeed.compiler.ir import edit, families
from tfspeed.compiler.ir.indexing import Index, indices_of
from tfspeed.compiler.ir.ops import CHECKED, Function, Op, Value


def prove_in_bounds(function: Function) -> Function:
    indexing = [
        op for op in function.ops if op.type in _PROOFS and op.inputs[0].static and CHECKED not in op.attrs
    ]
    if all(value.constant is not None for op in indexing for value in op.inputs[1:]):
        return function
    bounds = integer_bounds(function)
    proven = {op: new for op in indexing if (new := _PROOFS[op.type](op, function, bounds)) is not None}
    if not proven:
        return function
    renames = {old: new for op in proven for old, new in zip(op.outputs, proven[op].outputs, strict=True)}
    ops = tuple(edit.rewired(proven.get(op, op), renames) for op in function.ops)
    return replace(function, ops=ops, results=tuple(renames.get(value, value) for value in function.results))


def _within(bounds: Bounds | None, low: object, high: object) -> bool:
    return bounds is not None and bool(np.all(bounds[0] >= low) and np.all(bounds[1] <= high))


def _slice(op: Op, _: Function, bounds: dict[Value, Bounds]) -> Op | None:
    values, begin, size = op.inputs
    if size.constant is None or np.any(size.constant < 0):
        return None
    room = np.subtract(values.shape.as_list(), size.constant)
    return op.with_attrs(**{CHECKED: True}) if _within(bounds.get(begin), 0, room) else None


def _gather(op: Op, _: Function, bounds: dict[Value, Bounds]) -> Op | None:
    values, indices, axis = op.inputs
    if axis.constant is None or not -values.shape.rank <= axis.constant < values.shape.rank:
        return None
    inside = _within(bounds.get(indices), 0, values.shape[int(axis.constant)] - 1)
    return op.with_attrs(**{CHECKED: True}) if inside else None


def _strided_slice(op: Op, function: Function, bounds: dict[Value, Bounds]) -> Op | None:
    """Infer the slice's static shape only: an index out of range still fails when it runs."""
    if op.outputs[0].static or op.inputs[3].constant is None:
        return None
    sizes = [
        1 if index.axis is None else _size(op, index, op.inputs[0].shape[index.axis], function, bounds)
        for index in indices_of(op, op.inputs[0].shape.rank)
        if not index.shrinks
    ]
    if None in sizes:
        return None
    return replace(op, outputs=(Value(op.outputs[0].dtype, tf.TensorShape(sizes)),))


def _size(op: Op, index: Index, length: int, function: Function, bounds: dict[Value, Bounds]) -> int | None:
    if index.position is None:
        return length
    first, last, stride = (_element(value, index.position, function) for value in op.inputs[1:])
    begin, end = None if index.from_start else first, None if index.to_end else last
    if not isinstance(begin, Value) and not isinstance(end, Value):
        return len(range(length)[begin:end:stride]) if isinstance(stride, int) and stride else None
    total = function.producers.get(end) if isinstance(end, Value) else None
    if stride != 1 or not isinstance(begin, Value) or total is None or total.type not in ("Add", "AddV2"):
        return None
    for start, size in (total.inputs, total.inputs[::-1]):
        if size.constant is None or not _same(start, begin, function):
            continue
        # Whole vectors may be added, as in `strided_slice(x, corner, corner + [2, 3])`.
        count = int(size.constant.flat[index.position if size.constant.size > 1 else 0])
        if count >= 0:
            # A window that could run past the end would come out shorter there.
            return count if _within(bounds.get(begin), 0, length - count) else None
    return None


def _element(vector: Value, position: int, function: Function) -> int | Value:
    """Return one entry of a begin, end or strides vector, or the vector itself if that cannot be told."""
    if vector.constant is not None:
        return int(vector.constant[position])
    packed = function.producers.get(vector)
    if packed is None or packed.type != "Pack":
        return vector
    entry = packed.inputs[position]
    return entry if entry.constant is None else int(entry.constant)


def _same(one: Value, other: Value, function: Function, depth: int = 4) -> bool:
    """Return whether two values are known to be equal, as the two ops of `corner[0]` written twice are."""
    if one.constant is not None and other.constant is not None:
        return bool(np.array_equal(one.constant, other.constant))
    if one is other:
        return True
    first, second = function.producers.get(one), function.producers.get(other)
    if first is None or second is None or first.type != second.type or first.type not in _REPEATABLE:
        return False
    pairs = zip(first.inputs, second.inputs, strict=True)
    return (
        depth > 0 and first.attrs == second.attrs and all(_same(a, b, function, depth - 1) for a, b in pairs)
    )


_REPEATABLE = families.ELEMENTWISE | {"StridedSlice"}
_PROOFS = {"Slice": _slice, "GatherV2": _gather, "StridedSlice": _strided_slice}
