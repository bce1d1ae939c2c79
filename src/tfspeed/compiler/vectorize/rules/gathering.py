"""Batch the ops that read or write by index. An index out of range fails, and never reaches a neighbour."""

import functools

import numpy as np
import tensorflow as tf

from tfspeed.compiler.vectorize.call import Call, Result, each_reshaped, gather_checked, require, unbatchable


def batch_axis_first(values: tf.Tensor, axis: int) -> tf.Tensor:
    others = [i for i in range(values.shape.rank) if i != axis]
    return tf.transpose(values, [axis, *others]) if axis else values


def gather(call: Call) -> Result:
    axis, batch_dims = call.axis(2), call.op.attr("batch_dims", 0)
    if batch_dims < 0:
        batch_dims += call.rank(1)
    if batch_dims == 0 and call.is_shared(1):
        return call.emit(call.stacked(0), call.shared(1), axis + 1)
    if batch_dims == 0 and call.is_shared(0):
        [found] = call.emit(call.shared(0), call.stacked(1), axis)
        return batch_axis_first(found, axis)
    return call.emit(call.stacked(0), call.stacked(1), axis + 1, batch_dims=batch_dims + 1)


def gather_from_variable(call: Call) -> Result:
    if call.op.attr("batch_dims"):
        raise unbatchable("it has batch dimensions of its own")
    return call.emit(call.shared(0), call.stacked(1))


def _wide_indices(call: Call, index: int) -> tf.Tensor:
    if call.op.inputs[index].dtype not in (tf.int32, tf.int64):
        raise unbatchable("its indices are too narrow to count through a batch")
    return call.stacked(index)


def _with_example_numbers(call: Call, index: int) -> tf.Tensor:
    """Start each index tuple with its example's place in the batch."""
    indices, shape = _wide_indices(call, index), call.shape(index)
    numbers = each_reshaped(tf.range(call.size, dtype=indices.dtype), [1] * len(shape))
    return tf.concat([tf.broadcast_to(numbers, tf.stack([call.size, *shape[:-1], 1])), indices], axis=-1)


def gather_nd(call: Call) -> Result:
    if call.is_shared(0):
        return call.emit(call.shared(0), call.stacked(1))
    return call.emit(call.stacked(0), _with_example_numbers(call, 1))


def _scatter_indices(call: Call, index: int) -> tf.Tensor:
    if call.rank(index) < 2:
        raise unbatchable("its indices are not a list of tuples")
    return _with_example_numbers(call, index)


def scatter_into(call: Call) -> Result:
    if call.rank(2) == 0:
        raise unbatchable("its update is a scalar")
    return call.emit(call.stacked(0), _scatter_indices(call, 1), call.stacked(2))


def scatter_into_zeros(call: Call) -> Result:
    indices = _scatter_indices(call, 0)
    shape = tf.cast(tf.stack([call.size, *call.constant(2).tolist()]), indices.dtype)
    return call.emit(indices, call.stacked(1), shape)


def roll(call: Call) -> Result:
    axes = call.axes(2)
    if call.is_shared(1):
        return call.emit(call.stacked(0), call.shared(1), axes + 1)
    if call.shape(1) != list(axes.shape) or np.unique(axes).size < axes.size:
        raise unbatchable("it does not have one shift for each of its axes")
    values, shifts = call.stacked(0), each_reshaped(call.stacked(1), [axes.size])
    if shifts.dtype == tf.int64 and _roll_narrows_shifts():
        shifts = tf.cast(shifts, tf.int32)
    for position, axis in enumerate(axes.reshape(-1).tolist()):
        if length := call.shape(0)[axis]:
            shift = shifts[:, position, tf.newaxis] % length
            indices = (tf.range(length, dtype=shift.dtype) - shift) % length
            values = gather_checked(values, indices, axis + 1, 1)
    return values


@functools.cache
def _roll_narrows_shifts() -> bool:
    """Return whether the kernel reads only the low 32 bits of a shift, such as one made from a hash."""
    with tf.init_scope(), tf.device("/CPU:0"):
        return bool(tf.roll([0, 1, 2], tf.constant(2**32, tf.int64), 0)[0] == 0)


def count_values(call: Call) -> Result:
    """Batch a bincount of each example as one bincount of a matrix."""
    if call.rank(0) != 1 or call.shape(2) != [0]:
        raise unbatchable("it counts a matrix, or with weights")
    values = call.stacked(0)
    require(values >= 0, "Input arr must be non-negative!")
    return call.emit(values, call.constant(1), call.shared(2))


def sum_segments(call: Call) -> Result:
    """Give each example its own run of segments."""
    count, ids = int(call.constant(2)), _wide_indices(call, 1)
    if 0 not in call.shape(0):  # Without values, the kernel does not look at the ids.
        require(ids < count, f"segment_ids is out of range [0, {count})")
    starts = each_reshaped(tf.range(call.size, dtype=ids.dtype) * count, [1] * call.rank(1))
    # A negative id drops its value.
    ids = tf.where(ids < 0, -tf.ones_like(ids), ids + starts)
    [sums] = call.emit(call.stacked(0), ids, tf.cast(call.size * count, call.op.inputs[2].dtype))
    return tf.reshape(sums, [call.size, count, *np.array(call.shape(0)[call.rank(1) :], int)])


RULES = {
    "GatherV2": gather,
    "ResourceGather": gather_from_variable,
    "GatherNd": gather_nd,
    **{f"TensorScatter{how}": scatter_into for how in ("Update", "Add", "Sub", "Min", "Max")},
    "ScatterNd": scatter_into_zeros,
    "Roll": roll,
    "DenseBincount": count_values,
    **{f"UnsortedSegment{how}": sum_segments for how in ("Sum", "Prod", "Min", "Max")},
}
