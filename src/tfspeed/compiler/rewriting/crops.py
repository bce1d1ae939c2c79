"""Describe what a Slice or a StridedSlice does to each axis, so that it can be applied to another tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from tfspeed.compiler.ir.indexing import indices_of
from tfspeed.compiler.ir.ops import Op
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import Size, SymbolicLengths

_BOXES = ("SampleDistortedBoundingBox", "SampleDistortedBoundingBoxV2")
_LEAST_BYTES = 32 << 10
_MOST_KEPT = 0.8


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
    if (
        strides.constant is None
        or not strides.constant.all()
        or not begin.shape == end.shape == strides.shape
    ):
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
    return strides[span.position] == -1 and _masked(op, "begin", span) and _masked(op, "end", span)


def _masked(op: Op, end: str, span: Span | None) -> bool:
    return span is None or bool(op.attr(f"{end}_mask") >> span.position & 1)


def cropped_shape(shape: tf.TensorShape, window: Window) -> tf.TensorShape:
    return tf.TensorShape([span.length if span else size for size, span in zip(shape, window, strict=True)])


def crop_like(op: Op, window: Window, values: tf.Tensor, steering: Sequence[tf.Tensor]) -> tf.Tensor:
    """Apply a window of the crop `op`, whose other operands are `steering`, to `values`."""
    if op.type == "Slice":
        begin, size = (_entries(v, window, whole) for v, whole in zip(steering, (0, -1), strict=True))
        return tf.slice(values, begin, size)
    while window[-1] is None:
        window = window[:-1]
    begin, end, strides = (_entries(v, window, whole) for v, whole in zip(steering, (0, 0, 1), strict=True))
    masks = (sum(_masked(op, name, span) << i for i, span in enumerate(window)) for name in ("begin", "end"))
    return tf.strided_slice(values, begin, end, strides, *masks)


def _entries(vector: tf.Tensor, window: Window, whole: int) -> tf.Tensor:
    if [span and span.position for span in window] == list(range(vector.shape[0])):
        return vector
    entries = tf.unstack(vector)
    return tf.stack([entries[span.position] if span else tf.constant(whole, vector.dtype) for span in window])
