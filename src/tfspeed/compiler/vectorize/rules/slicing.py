"""Batch slices. One that starts at another place in each example becomes a gather."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir.indexing import Index, indices_of
from tfspeed.compiler.ir.ops import CHECKED
from tfspeed.compiler.vectorize.call import (
    Batched,
    Call,
    Result,
    Shared,
    each_reshaped,
    gather_checked,
    require,
    stack,
    unbatchable,
)
from tfspeed.compiler.vectorize.rules.gathering import batch_axis_first

_MOST_INDEXED = 1 << 16  # elements of an example; the positions in a larger one are themselves much to read
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


@dataclass(frozen=True)
class Window:
    """Selects `size` entries along an axis of each example, from its own start, which must be in range."""

    axis: int
    starts: tf.Tensor
    size: int

    @property
    def indices(self) -> tf.Tensor:
        return self.starts[:, tf.newaxis] + tf.constant(np.arange(self.size), self.starts.dtype)


def slice_by_size(call: Call) -> Result:
    sizes, shape = call.constant(2).tolist(), call.shape(0)
    if (start := call.known(1)) is not None:
        return call.emit(call.stacked(0), [0, *start], [-1, *sizes])
    if -1 in sizes:
        raise unbatchable("the size of the slice depends on where it starts")
    starts = call.stacked(1)
    room = np.subtract(shape, sizes)
    if CHECKED not in call.op.attrs:
        require((starts >= 0) & (starts <= room), f"Expected begin and size of a slice to lie within {shape}")
    windows = [Window(axis, starts[:, axis], sizes[axis]) for axis in np.flatnonzero(room).tolist()]
    return cut_out(call.operands[0], windows, call.size)


def cut_out(source: Batched, windows: Sequence[Window], size: tf.Tensor) -> tf.Tensor:
    """Gather each example's windows."""
    # A shared table, as in `images[i]`, may be the whole data set, and is not repeated for each example.
    if len(windows) > 1 and not isinstance(source, Shared) and _is_small_crop(source.shape, windows):
        return _cut_out_at_once(stack(source, size), windows, size)
    # The narrowest goes first, so that the others have less to copy.
    windows = sorted(windows, key=lambda window: window.size / max(source.shape[window.axis], 1))
    if isinstance(source, Shared) and windows:
        first, *windows = windows
        values = gather_checked(source.tensor, first.indices, first.axis, batch_dims=0)
        values = batch_axis_first(values, first.axis)
    else:
        values = stack(source, size)
    for window in windows:
        values = gather_checked(values, window.indices, window.axis + 1, batch_dims=1)
    return values


def _is_small_crop(shape: tf.TensorShape, windows: Sequence[Window]) -> bool:
    return 0 < shape.num_elements() <= _MOST_INDEXED and all(window.size > 1 for window in windows)


def _cut_out_at_once(values: tf.Tensor, windows: Sequence[Window], size: tf.Tensor) -> tf.Tensor:
    """Gather once, by flat positions: XLA runs a fused gather of a gather three times as slowly."""
    by_axis = {window.axis: window for window in windows}
    shape, count = values.shape[1:].as_list(), max(by_axis) + 1
    steps = [math.prod(shape[axis + 1 : count]) for axis in range(count)]
    corners = tf.range(size) * math.prod(shape[:count])
    for window in windows:
        corners += tf.cast(window.starts, tf.int32) * steps[window.axis]
    sizes = [by_axis[axis].size if axis in by_axis else shape[axis] for axis in range(count)]
    offsets = np.tensordot(steps, np.indices(sizes), 1).astype("int32").reshape(-1)
    flat = tf.reshape(values, [-1, *shape[count:]])
    found = gather_checked(flat, corners[:, tf.newaxis] + offsets, 0, batch_dims=0)
    return tf.reshape(found, [-1, *sizes, *shape[count:]])


def slice_by_strides(call: Call) -> Result:
    if all(call.known(i) is not None for i in (1, 2, 3)):
        masks = {name: call.op.attr(name) << 1 for name in _MASKS}
        masks["begin_mask"] |= 1
        masks["end_mask"] |= 1
        begin, end, strides = (call.constant(i).tolist() for i in (1, 2, 3))
        return call.emit(call.stacked(0), [0, *begin], [0, *end], [1, *strides], **masks)
    indices = [index for index in indices_of(call.op, call.rank(0)) if index.axis is not None]
    windows = [window for index in indices if (window := _window_of(call, index))]
    values = cut_out(call.operands[0], windows, call.size)
    steps = [_step(call, index) for index in indices]
    if any(step != 1 for step in steps):
        values = values[(slice(None), *(slice(None, None, step) for step in steps))]
    return each_reshaped(values, call.result_shape())


def _step(call: Call, index: Index) -> int:
    return 1 if index.position is None or index.shrinks else int(call.constant(3)[index.position])


def _window_of(call: Call, index: Index) -> Window | None:
    """Return the window that an index selects, or None if it takes its axis from end to end."""
    is_whole = index.from_start and index.to_end and not index.shrinks
    if index.axis is None or index.position is None or is_whole:
        return None
    length = call.shape(0)[index.axis]
    begin, end = (call.stacked(i)[:, index.position] for i in (1, 2))
    if index.shrinks:
        require((begin >= -length) & (begin < length), f"slice index of dimension {index.axis} out of bounds")
        return Window(index.axis, begin % length, 1)
    if _step(call, index) != 1:
        raise unbatchable("a slice with a step starts at another place in each example")
    size = call.result_shape()[index.result_axis]
    # Python's rules: negative bounds count from the end, and bounds past an end stop there.
    begin, end = (tf.clip_by_value(tf.where(at < 0, at + length, at), 0, length) for at in (begin, end))
    begin = tf.zeros_like(begin) if index.from_start else begin
    end = tf.fill(tf.shape(end), tf.cast(length, end.dtype)) if index.to_end else end
    message = f"A slice of dimension {index.axis} must have {size} elements"
    require(tf.maximum(end - begin, 0) == size, message)
    return Window(index.axis, begin, size)


RULES = {"Slice": slice_by_size, "StridedSlice": slice_by_strides}
