"""Follow the sizes that tracing left unknown through a function, as symbols.

`tf.shape(x)[0]` is "the first dimension of x", which a cast of x shares and a start token makes one longer.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import Function, Op, Value, families, indices_of
from tfspeed.compiler.ir.indexing import Index
from tfspeed.internals.graph import graphs

_MOST_ENTRIES = 8
# Sizes this far below the end of int32 cannot wrap round in the arithmetic that is followed here.
_LARGEST = 1 << 24


@dataclass(frozen=True)
class Dimension:
    """The symbol for one unknown dimension of a value."""

    value: Value
    axis: int
    at_most: int | None = None


@dataclass(frozen=True)
class Size:
    """A size of the form `offset + scale * symbol`."""

    offset: int
    scale: int = 0
    symbol: Hashable = None

    @property
    def constant(self) -> int | None:
        return None if self.scale else self.offset


def _linear(offset: int, scale: int, symbol: Hashable) -> Size | None:
    if max(abs(offset), abs(scale)) > _LARGEST:
        return None
    return Size(offset, scale, symbol if scale else None)


def plus(a: Size | None, b: Size | None) -> Size | None:
    if a is None or b is None or (a.scale and b.scale and a.symbol != b.symbol):
        return None
    return _linear(a.offset + b.offset, a.scale + b.scale, a.symbol if a.scale else b.symbol)


def times(a: Size | None, b: Size | None) -> Size | None:
    if a is None or b is None or (a.scale and b.scale):
        return None
    return _linear(a.offset * b.offset, a.scale * b.offset + b.scale * a.offset, a.symbol or b.symbol)


def minus(a: Size | None, b: Size | None) -> Size | None:
    return plus(a, times(b, Size(-1)))


def remainder(a: Size | None, b: Size | None) -> Size | None:
    if a is None or b is None or b.scale or b.offset <= 0:
        return None
    return Size(0, 1, (a, b)) if a.scale else Size(a.offset % b.offset)


def product(sizes: Sequence[Size | None]) -> Size | None:
    one: Size | None = Size(1)
    return functools.reduce(times, sizes, one)


_ARITHMETIC = {"Add": plus, "AddV2": plus, "Sub": minus, "Mul": times, "FloorMod": remainder}
_REARRANGING = families.names("Identity Pack Unpack ConcatV2 StridedSlice Reshape ExpandDims Squeeze")
SPLITS = families.names("StringSplit StringSplitV2")
_SAME_SHAPE = families.UNARY | families.STRING_UNARY | families.names("EnsureShape Cumsum Cumprod ReverseV2")


@dataclass
class SymbolicLengths:
    """Infers symbolic shapes and small integer tensors, as they are in every call that raises no error."""

    function: Function
    # The outputs of ops that were worked out here in full, and so cannot fail.
    worked_out: set[Value] = field(default_factory=set)
    # Row numbers in a ragged tensor that has one row.
    zeros: set[Value] = field(default_factory=set)
    _shapes: dict[Value, list[Size]] = field(default_factory=dict)
    _entries: dict[Value, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for op in self.function.ops:
            if op.outputs and all(value.shape.rank is not None for value in op.outputs):
                self._follow(op)

    def shape(self, value: Value) -> list[Size]:
        """Return a value's symbolic shape, which is empty also where the rank is not known."""
        if value not in self._shapes:
            self._set_shape(value, [None] * (value.shape.rank or 0))
        return self._shapes[value]

    def entries(self, value: Value) -> np.ndarray | None:
        """Return the elements of a small integer tensor, each a Size or None."""
        if value in self._entries:
            return self._entries[value]
        if value.dtype not in (tf.int32, tf.int64) or not value.static:
            return None
        if value.shape.num_elements() > _MOST_ENTRIES:
            return None
        if value.constant is None:
            return np.full(value.shape, None)
        return _each(lambda number: _linear(int(number), 0, None), value.constant)

    def listed(self, value: Value) -> list[Size | None] | None:
        return None if (entries := self.entries(value)) is None else list(entries.flat)

    def producer(self, value: Value, *types: str) -> Op | None:
        op = self.function.producers.get(value)
        return op if op is not None and op.type in types else None

    def bounds_of(self, op: Op, index: Index) -> tuple[Size | None, Size | None]:
        """Return where a StridedSlice with a step of 1 begins and ends on one axis, as written."""
        assert index.axis is not None
        whole = Size(0), self.shape(op.inputs[0])[index.axis]
        if index.position is None:
            return whole
        begin, end, step = (
            (listed[index.position] if (listed := self.listed(v)) else None) for v in op.inputs[1:]
        )
        if step != Size(1):
            return None, None
        return whole[0] if index.from_start else begin, whole[1] if index.to_end else end

    def _set_shape(self, value: Value, sizes: Sequence[Size | None]) -> None:
        if len(sizes) == (value.shape.rank or 0):
            self._shapes[value] = [
                Size(traced) if traced is not None else size or Size(0, 1, Dimension(value, axis))
                for axis, (size, traced) in enumerate(zip(sizes, value.shape if sizes else (), strict=True))
            ]

    def _follow(self, op: Op) -> None:
        if op.type in SPLITS | {"UnicodeDecode", "StringNGrams", "ParseExampleV2"}:
            self._follow_ragged(op)
        elif any(v.shape.rank is None and v.dtype != tf.resource for v in op.inputs):
            return
        elif (found := self._entries_from(op)) is not None:
            for value, entries in zip(op.outputs, found, strict=True):
                self._entries[value] = entries
                self._set_shape(value, [Size(size) for size in entries.shape])
                self.worked_out.add(value)
        elif len(op.outputs) == 1 and (shape := self._shape_from(op)) is not None:
            self._set_shape(op.outputs[0], shape)
        if self._gives_zeros(op):
            self.zeros.add(op.outputs[0])

    def _follow_ragged(self, op: Op) -> None:
        if op.type == "ParseExampleV2":
            count = op.attr("num_sparse") if op.inputs[0].shape.rank == 0 else 0
            for indices, values, shape in (op.outputs[i : 3 * count : count] for i in range(count)):
                self._set_shape(indices, [*self.shape(values), Size(1)])
                self._entries[shape] = np.array(self.shape(values))
        elif op.type == "StringNGrams":
            if self.shape(op.inputs[1]) == [Size(2)]:
                self._entries[op.outputs[1]] = np.array([Size(0), *self.shape(op.outputs[0])])
        elif op.type == "UnicodeDecode":
            if product(self.shape(op.inputs[0])) == Size(1) and op.inputs[0].shape.rank is not None:
                self._entries[op.outputs[0]] = np.array([Size(0), *self.shape(op.outputs[1])])
        elif op.inputs[0].shape.rank == 1:
            indices, values, shape = op.outputs
            [rows], [length] = self.shape(op.inputs[0]), self.shape(values)
            self._set_shape(indices, [length, Size(2)])
            self._entries[shape] = np.array([rows, length if rows == Size(1) else None])

    def _gives_zeros(self, op: Op) -> bool:
        if op.type in ("Cast", "Reshape", "Identity"):
            return op.inputs[0] in self.zeros
        split = self.producer(op.inputs[0], *SPLITS) if op.type == "StridedSlice" else None
        if split is None or op.inputs[0] is not split.outputs[0] or self.shape(split.inputs[0]) != [Size(1)]:
            return False
        column = indices_of(op, 2)[-1] if op.inputs[1].static else None
        return column is not None and column.shrinks and self.bounds_of(op, column)[0] == Size(0)

    def _entries_from(self, op: Op) -> list[np.ndarray] | None:
        if op.outputs[0].dtype not in (tf.int32, tf.int64) or not op.inputs:
            return None
        if op.type in ("Shape", "Size"):
            shape = self.shape(op.inputs[0])
            return [np.array(shape if op.type == "Shape" else product(shape), object)]
        if op.type == "DenseBincount" and op.inputs[0] in self.zeros and not op.attr("binary_output"):
            plain = self.listed(op.inputs[1]) == [Size(1)] and op.inputs[2].shape == [0]
            return [np.array(self.shape(op.inputs[0]))] if plain and op.inputs[0].shape.rank == 1 else None
        operands = [entries for value in op.inputs if (entries := self.entries(value)) is not None]
        if len(operands) < len(op.inputs):
            return None
        first = operands[0]
        if op.type in _ARITHMETIC:
            matched = first.shape == operands[1].shape or 1 in (first.size, operands[1].size)
            divisor = operands[1].flat if op.type == "FloorMod" else ()
            safe = all(size is not None and size.constant for size in divisor)
            return [_each(_ARITHMETIC[op.type], *operands)] if matched and safe else None
        if op.type == "Cast":
            return [first]
        if op.type == "Cumsum" and first.shape == (1,) and not op.attr("exclusive"):
            return [first] if operands[1].tolist() == Size(0) else None
        if op.type == "Prod" and first.ndim == 1 and not op.attr("keep_dims"):
            return [np.array(product(list(first)))] if list(operands[1].flat) == [Size(0)] else None
        if op.type == "Minimum" and first.ndim == operands[1].ndim == 0:
            # tf.math.bincount writes a fixed length as min(length, max(length, ...)).
            larger = self.producer(op.inputs[1], "Maximum")
            clamped = larger is not None and self.listed(larger.inputs[0]) == [first.item()]
            return [first] if clamped and first.item() is not None else None
        return _rearranged(op, operands) if op.type in _REARRANGING else None

    def _shape_from(self, op: Op) -> Sequence[Size | None] | None:
        shapes = [self.shape(value) for value in op.inputs]
        rank = op.outputs[0].shape.rank
        if op.type in _SAME_SHAPE:
            return shapes[0]
        if op.type in families.BROADCASTING:
            columns = [{s[i] for s in shapes if len(s) >= -i} - {Size(1)} for i in range(-rank, 0)]
            return [Size(1) if not sizes else sizes.pop() if len(sizes) == 1 else None for sizes in columns]
        if op.type == "LookupTableFindV2":
            return shapes[1] if not shapes[2] else None
        if op.type == "Bitcast":
            return [*shapes[0], None][:rank]
        if op.type == "StridedSlice" and op.inputs[1].static:
            kept = [index for index in indices_of(op, len(shapes[0])) if not index.shrinks]
            return [Size(1) if index.axis is None else self._sliced(op, index) for index in kept]
        if op.type == "Reshape":
            return self._reshaped(op)
        if op.type == "Range" and self.listed(op.inputs[0]) == [Size(0)]:
            return self.listed(op.inputs[1]) if self.listed(op.inputs[2]) == [Size(1)] else None
        if op.type == "UnicodeEncode":
            return [minus(size, Size(1)) for size in shapes[1]]
        if op.type == "Fill":
            return self.listed(op.inputs[0])
        if op.type in ("Pad", "PadV2") and (amounts := self.entries(op.inputs[1])) is not None:
            return [plus(plus(size, a), b) for size, (a, b) in zip(shapes[0], amounts, strict=False)]
        if op.type == "Squeeze" and (axes := op.attr("squeeze_dims")):
            return list(np.delete(np.array(shapes[0]), axes))
        if op.type == "Pack":
            return _with_new_axis(shapes[0], op.attr("axis") % rank)
        if (axes := op.inputs[-1].constant if op.inputs else None) is None:
            return None
        if op.type == "ExpandDims":
            return _with_new_axis(shapes[0], axes.item() % rank)
        if op.type == "Transpose":
            return [shapes[0][axis] for axis in axes]
        if op.type == "ConcatV2":
            joined = enumerate(zip(*shapes[:-1], strict=False))
            return [functools.reduce(plus, sizes) if i == axes % rank else sizes[0] for i, sizes in joined]
        return None

    def _sliced(self, op: Op, index: Index) -> Size | None:
        assert index.axis is not None
        length = self.shape(op.inputs[0])[index.axis]
        begin, end = self.bounds_of(op, index)
        if begin != Size(0) or end is None:
            return None
        if end == length:
            return length
        if end.scale or end.offset < 0:
            return None
        if not length.scale or (length.scale > 0 and length.offset >= end.offset):
            return Size(min(length.offset, end.offset))
        return Size(0, 1, Dimension(op.outputs[0], index.result_axis, at_most=end.offset))

    def _reshaped(self, op: Op) -> Sequence[Size | None] | None:
        target, total = self.listed(op.inputs[1]), product(self.shape(op.inputs[0]))
        if target is None or sum(size is None or size.scale != 0 or size.offset < 0 for size in target) != 1:
            return None
        fixed = [size if size and not size.scale and size.offset >= 0 else None for size in target]
        others = math.prod(size.offset for size in fixed if size)
        if total is None or not others or total.offset % others or total.scale % others:
            return fixed
        return [size or Size(total.offset // others, total.scale // others, total.symbol) for size in fixed]


def _with_new_axis(shape: list[Size], axis: int) -> list[Size | None]:
    return [*shape[:axis], None, *shape[axis:]]


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _rearranged(op: Op, operands: list[np.ndarray]) -> list[np.ndarray] | None:
    """Run the op on the places of its entries, to see where each one goes."""
    data = range(len(operands))[families.DATA_OPERANDS[op.type]]
    pool: list[Size | None] = []
    inputs = []
    for position, (value, entries) in enumerate(zip(op.inputs, operands, strict=True)):
        if position in data:
            numbers = list(range(len(pool), len(pool) + entries.size))
            pool.extend(entries.flat)
        elif all(size is not None and not size.scale for size in entries.flat):
            numbers = [size.offset for size in entries.flat]
        else:
            return None
        inputs.append((np.array(numbers, value.dtype.as_numpy_dtype).reshape(entries.shape), value.dtype))
    try:
        places = graphs.run_kernel(op.type, inputs, op.attrs, len(op.outputs))
    except tf.errors.OpError:
        return None
    return [_each(pool.__getitem__, np.asarray(array)) for array in places]
