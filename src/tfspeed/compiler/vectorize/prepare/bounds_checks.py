"""Prove that slices and gathers stay in range, which also fixes the shape of `x[top : top + 28]`."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import Function, Op, Value, edit, families, indices_of
from tfspeed.compiler.ir.indexing import Index
from tfspeed.compiler.ir.ops import CHECKED
from tfspeed.internals.graph import graphs

# Both ends are included. float64 holds every int32 exactly, and wider integers are given up beyond that.
Bounds = tuple[np.ndarray, np.ndarray]
_LARGEST = 64  # elements
_EXACT_UP_TO = 2.0**52

# Each is monotonic in every operand while the others are held, so its extremes lie at the corners.
_MONOTONIC: Mapping[str, Callable[..., np.ndarray]] = {
    "Identity": np.positive,
    "Neg": np.negative,
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Minimum": np.minimum,
    "Maximum": np.maximum,
    "Cast": np.trunc,
}
_UNIFORM = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
_REARRANGING = ("Pack", "Unpack", "ConcatV2", "StridedSlice", "Reshape", "ExpandDims", "Squeeze")


def prove_in_bounds(function: Function) -> Function:
    indexing = [
        op for op in function.ops if op.type in _PROOFS and op.inputs[0].static and CHECKED not in op.attrs
    ]
    if all(value.constant is not None for op in indexing for value in op.inputs[1:]):
        return function
    bounds = integer_bounds(function, {})
    proven = {op: new for op in indexing if (new := _PROOFS[op.type](op, function, bounds)) is not None}
    if not proven:
        return function
    renames = {old: new for op in proven for old, new in zip(op.outputs, proven[op].outputs, strict=True)}
    ops = tuple(edit.rewired(proven.get(op, op), renames) for op in function.ops)
    return replace(function, ops=ops, results=tuple(renames.get(value, value) for value in function.results))


def is_within(bounds: Bounds | None, low: object, high: object) -> bool:
    return bounds is not None and bool(np.all(bounds[0] >= low) and np.all(bounds[1] <= high))


def _slice(op: Op, _: Function, bounds: dict[Value, Bounds]) -> Op | None:
    values, begin, size = op.inputs
    if size.constant is None or np.any(size.constant < 0):
        return None
    room = np.subtract(values.shape.as_list(), size.constant)
    return op.with_attrs(**{CHECKED: True}) if is_within(bounds.get(begin), 0, room) else None


def _gather(op: Op, _: Function, bounds: dict[Value, Bounds]) -> Op | None:
    values, indices, axis = op.inputs
    if axis.constant is None or not -values.shape.rank <= axis.constant < values.shape.rank:
        return None
    inside = is_within(bounds.get(indices), 0, values.shape[int(axis.constant)] - 1)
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
    first, last, stride = (entry_of(value, index.position, function) for value in op.inputs[1:])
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
            return count if is_within(bounds.get(begin), 0, length - count) else None
    return None


def entry_of(vector: Value, position: int, function: Function) -> int | Value:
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


def integer_bounds(function: Function, arguments: Mapping[Value, Bounds]) -> dict[Value, Bounds]:
    """Return the least and greatest value of each element of the small integer tensors, where ops show it."""
    found = dict(arguments)
    for op in function.ops:
        if not op.outputs or not all(map(_is_small_integer, op.outputs)):
            continue
        for value in op.inputs:
            if value.constant is not None and _is_small_integer(value):
                found[value] = (value.constant.astype(float), value.constant.astype(float))
            elif value not in found and _is_small_integer(value) and value.dtype.size <= 4:
                least, most = float(value.dtype.min), float(value.dtype.max)
                found[value] = (np.full(value.shape, least), np.full(value.shape, most))
        operands = [found.get(value) or _scaled_draw(value, function) for value in op.inputs]
        for value, (low, high) in zip(op.outputs, _through(op, operands), strict=False):
            # Past the ends of its type a value wraps round.
            least, most = max(value.dtype.min, -_EXACT_UP_TO), min(value.dtype.max, _EXACT_UP_TO)
            if np.all(low >= least) and np.all(high <= most):
                found[value] = (np.broadcast_to(low, value.shape), np.broadcast_to(high, value.shape))
    return found


def _is_small_integer(value: Value) -> bool:
    return bool(value.dtype.is_integer and value.static and value.shape.num_elements() <= _LARGEST)


def _scaled_draw(value: Value, function: Function, depth: int = 3) -> Bounds | None:
    """Return the bounds of `uniform([], 0, 9)`, as Keras's RandomCrop casts it. Rounding keeps the order."""
    if value.dtype != tf.float32 or value.shape.rank is None:
        return None
    if value.constant is not None:
        return (value.constant, value.constant) if value.constant.size == 1 else None
    op = function.producers.get(value)
    if op is not None and op.type in _UNIFORM:
        return np.array(0, "float32"), np.array(1 - 2**-23, "float32")
    if op is None or op.type not in ("Add", "AddV2", "Sub", "Mul") or not depth:
        return None
    ends = _through(op, [_scaled_draw(operand, function, depth - 1) for operand in op.inputs])
    return ends[0] if ends else None


def _through(op: Op, operands: list[Bounds | None]) -> list[Bounds]:
    if op.type in ("RandomUniformInt", "StatelessRandomUniformInt", "StatelessRandomUniformIntV2"):
        least, limit = operands[-2:]
        return [(least[0], limit[1] - 1)] if least and limit else []
    if op.type == "FloorMod":
        divisor = operands[1]
        return [(np.zeros(()), divisor[1] - 1)] if divisor and np.all(divisor[0] > 0) else []
    known = [bounds for bounds in operands if bounds]
    if len(known) < len(operands):
        return []
    if op.type in _MONOTONIC:
        corners = np.broadcast_arrays(*(_MONOTONIC[op.type](*corner) for corner in itertools.product(*known)))
        return [(np.min(corners, axis=0), np.max(corners, axis=0))]
    data = len(op.inputs) - (op.type == "ConcatV2") if op.type in ("Pack", "ConcatV2") else 1
    if op.type in _REARRANGING and all(value.constant is not None for value in op.inputs[data:]):
        try:
            lows, highs = (_rearranged(op, [bounds[end] for bounds in known]) for end in (0, 1))
        except tf.errors.OpError:
            return []
        return list(zip(lows, highs, strict=True))
    return []


def _rearranged(op: Op, arrays: list[np.ndarray]) -> list[np.ndarray]:
    inputs = [(a.astype(v.dtype.as_numpy_dtype), v.dtype) for a, v in zip(arrays, op.inputs, strict=True)]
    return [np.asarray(a, float) for a in graphs.run_kernel(op.type, inputs, op.attrs, len(op.outputs))]


_REPEATABLE = families.ELEMENTWISE | {"StridedSlice"}
_PROOFS = {"Slice": _slice, "GatherV2": _gather, "StridedSlice": _strided_slice}
