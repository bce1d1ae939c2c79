"""Describe a crop by what it takes of each axis, and find the ops that it can be moved ahead of.

A crop is a Slice or a StridedSlice. It can pass the ops that treat every position alike: its *region*.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import tensorflow as tf

from tfspeed.compiler.ir import Function, Op, Value, families, indices_of
from tfspeed.compiler.ir.effects import fails_on_values
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import Size, SymbolicLengths

_BOXES = ("SampleDistortedBoundingBox", "SampleDistortedBoundingBoxV2")
_LEAST_BYTES = 32 << 10
_MOST_KEPT = 0.8
JOINS = ("Pack", "ExpandDims", "ConcatV2")
FREE = families.names("Identity EnsureShape ExpandDims StopGradient Snapshot")
_SAME_SHAPE = families.UNARY | {"EnsureShape"}


@dataclass(frozen=True)
class Span:
    """Describes the part that a crop takes of one axis."""

    axis: int  # of the cropped value
    position: int  # in the crop's begin and size, or begin, end and strides
    length: int | None  # of the result
    # The axis may turn out to have length 1, and then stands for one as long as the cropped value's.
    stretches: bool = False


# For each axis; None where all of it is taken.
Window = tuple[Span | None, ...]


def looks_like_a_crop(op: Op) -> bool:
    """Return whether the op may be a crop, and not an index into shapes, tokens or other small things."""
    if op.type not in ("Slice", "StridedSlice") or not op.inputs[0].shape.rank or op.inputs[0].given:
        return False
    values = op.inputs[0]
    if not values.dtype.is_numeric or op.attr("shrink_axis_mask") or op.attr("new_axis_mask"):
        return False
    if values.static:
        return (values.nbytes or 0) >= _LEAST_BYTES
    return values.dtype not in (tf.int32, tf.int64) or values.shape.rank > 2


def window_of(op: Op, lengths: SymbolicLengths) -> Window | None:
    """Return the op's window, if it is a crop that may well discard a good part of a large value."""
    if not looks_like_a_crop(op) or op.outputs[0].shape.rank != op.inputs[0].shape.rank:
        return None
    window = _sliced(op, lengths) if op.type == "Slice" else _strided(op)
    if window is None:
        return None
    shape = op.inputs[0].shape
    cut = [span for span in window if span is not None and not _reverses(op, span)]
    if all(span.length is not None and shape[span.axis] for span in cut):
        kept = math.prod((span.length or 0) / shape[span.axis] for span in cut)
        return window if kept <= _MOST_KEPT else None
    return window


def _sliced(op: Op, lengths: SymbolicLengths) -> Window | None:
    values, begin, size = op.inputs
    if not begin.shape == size.shape == [values.shape.rank]:
        return None
    starts, sizes = lengths.listed(begin), lengths.listed(size)
    if starts is None or sizes is None:
        return None
    box = lengths.producer(begin, *_BOXES)
    if box is not None and box.outputs[:2] == (begin, size):
        starts[2], sizes[2] = Size(0), Size(-1)
    return tuple(
        None
        if start == Size(0) and count in (Size(-1), whole)
        else Span(axis, axis, _length(op, axis, count))
        for axis, (start, count, whole) in enumerate(zip(starts, sizes, lengths.shape(values), strict=True))
    )


def _length(op: Op, axis: int, count: Size | None) -> int | None:
    if count is not None and count.constant is not None and count.constant >= 0:
        return count.constant
    return op.outputs[0].shape[axis]


def _strided(op: Op) -> Window | None:
    values, begin, end, strides = op.inputs
    if strides.constant is None or not (strides.constant.all() and begin.shape == end.shape == strides.shape):
        return None
    return tuple(
        None
        if index.position is None
        or (index.from_start and index.to_end and strides.constant[index.position] == 1)
        else Span(axis, index.position, op.outputs[0].shape[axis])
        for axis, index in enumerate(indices_of(op, values.shape.rank))
    )


def _reverses(op: Op, span: Span) -> bool:
    strides = op.inputs[-1].constant
    if op.type == "Slice" or strides is None:
        return False
    return strides[span.position] == -1 and is_masked(op, "begin", span) and is_masked(op, "end", span)


def is_masked(op: Op, end: str, span: Span | None) -> bool:
    return span is None or bool(op.attr(f"{end}_mask") >> span.position & 1)


def data_of(op: Op) -> tuple[Value, ...]:
    return op.inputs[families.DATA_OPERANDS[op.type]]


def joined_axis(op: Op) -> int:
    """Return the axis of its result that one of the JOINS makes or lengthens."""
    axis = op.attr("axis") if op.type == "Pack" else op.inputs[-1].constant.item()  # type: ignore[union-attr]
    return int(axis % op.outputs[0].shape.rank)


def windows_before(op: Op, window: Window, crop: Op, lengths: SymbolicLengths) -> list[Window] | None:
    """Return the window on each data operand that gives this window of the result, if there are such."""
    if op.type not in _SAME_SHAPE | families.BROADCASTING and op.type not in JOINS:
        return None
    if any(value.shape.rank is None for value in (*op.inputs, *op.outputs)):
        return None
    if op.type in _SAME_SHAPE:
        return [window]
    if op.type in families.BROADCASTING:
        if fails_on_values(op) or op.attr("incompatible_shape_error") is False:
            return None
        return [_broadcast_window(op, operand, window, lengths) for operand in op.inputs]
    if op.type != "Pack" and op.inputs[-1].constant is None:
        return None
    axis = joined_axis(op)
    if (span := window[axis]) is not None:
        # As in random_crop: a slice as long as the axis starts at 0, or fails.
        whole = span.length is not None and span.length == op.outputs[0].shape[axis]
        if not whole or span.stretches or crop.type != "Slice":
            return None
    kept = (None,) if op.type == "ConcatV2" else ()
    return [(*window[:axis], *kept, *window[axis + 1 :])] * len(data_of(op))


def _broadcast_window(op: Op, operand: Value, window: Window, lengths: SymbolicLengths) -> Window:
    spans = []
    for axis in range(-operand.shape.rank, 0):
        span = window[axis]
        others = (v.shape[axis] for v in op.inputs if v is not operand and v.shape.rank >= -axis)
        if span is not None and any(size != 1 for size in others):
            if operand.shape[axis] == 1:
                span = None
            elif lengths.shape(operand)[axis] != lengths.shape(op.outputs[0])[axis]:
                span = replace(span, stretches=True)
        spans.append(span)
    return tuple(spans)


def region_of(crops: Mapping[Op, Window], lengths: SymbolicLengths, held: Collection[Op]) -> set[Op]:
    """Return the ops before the crops, other than the `held`, whose whole results would not be needed."""
    function, stops = lengths.function, set(held)
    while True:
        region = {op for crop, window in crops.items() for op in _passed_ops(crop, window, lengths, stops)}
        if not (needed := {op for op in region if _is_needed_whole(op.outputs[0], function, region, crops)}):
            return region
        stops |= needed


def _is_needed_whole(value: Value, function: Function, region: Collection[Op], crops: Collection[Op]) -> bool:
    return value in function.results or not all(
        use in region or use.type in families.SHAPE_QUERIES or (use in crops and use.inputs[0] is value)
        for use in function.consumers[value]
    )


def _passed_ops(crop: Op, window: Window, lengths: SymbolicLengths, stops: Collection[Op]) -> Iterator[Op]:
    waiting, seen = [(crop.inputs[0], window)], set()
    while waiting:
        value, window = item = waiting.pop()
        op = lengths.function.producers.get(value)
        if item in seen or op is None or op in stops or not any(window):
            continue
        seen.add(item)
        if (windows := windows_before(op, window, crop, lengths)) is not None:
            yield op
            waiting.extend(zip(data_of(op), windows, strict=True))
