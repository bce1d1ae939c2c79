"""Batch the ops that treat each element alone."""

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.compiler.vectorize.call import Call, Result, each_reshaped, unbatchable


def same_op(call: Call) -> Result:
    """Batch an op that ignores the leading axes of its first operand, and whose others are parameters."""
    return call.emit(call.stacked(0), *call.parameters())


def all_stacked(call: Call) -> Result:
    """Batch an op that ignores leading axes, as long as every operand has the same ones."""
    return call.emit(*map(call.stacked, range(len(call.operands))))


def broadcast_within_examples(call: Call) -> Result:
    """Line examples up by their last axes, so that no operand broadcasts against the batch axis."""
    positions = range(len(call.operands))
    rank = max(map(call.rank, positions))
    if call.op.attr("incompatible_shape_error") is False and call.op.outputs[0].shape.rank != rank:
        raise unbatchable("it compares values whose shapes may not fit")
    if rank < families.MOST_BROADCAST_AXES:
        return call.emit(*(call.aligned(i, rank) for i in positions))
    shape = call.result_shape()
    [flat] = call.emit(*(tf.reshape(broadcast_operand(call, i, shape), [-1]) for i in positions))
    return tf.reshape(flat, [call.size, *shape])


def broadcast_operand(call: Call, index: int, shape: list[int]) -> tf.Tensor:
    """Broadcast an operand to this shape in each example."""
    if len(shape) < families.MOST_BROADCAST_AXES:
        return tf.broadcast_to(call.aligned(index, len(shape)), [call.size, *shape])
    own = [1] * (len(shape) - call.rank(index)) + call.shape(index)
    repeats = [wanted if length == 1 else 1 for length, wanted in zip(own, shape, strict=True)]
    return tf.tile(each_reshaped(call.stacked(index), own), [1, *repeats])


def select_rows(call: Call) -> Result:
    """Batch Select, which lines its condition up with the first axis, where SelectV2 takes the last."""
    condition = call.stacked(0)
    condition = each_reshaped(condition, call.shape(0) + [1] * (call.rank(1) - call.rank(0)))
    return tf.where(condition, call.stacked(1), call.stacked(2))


def clip(call: Call) -> Result:
    if call.op.inputs[0].dtype.is_complex or any(call.shape(i) not in ([], call.shape(0)) for i in (1, 2)):
        raise unbatchable("its limits are not real numbers, one for all values or one for each")
    values, low, high = (call.aligned(i, call.rank(0)) for i in range(3))
    if values.dtype.is_floating and not (_is_number(call.known(1)) and _is_number(call.known(2))):
        # The kernel passes over a limit that is NaN, where Minimum and Maximum would spread it.
        below = tf.where(high < values, high, values)
        return tf.where(below < low, low, below)
    return tf.maximum(tf.minimum(values, high), low)


def _is_number(limit: np.ndarray | None) -> bool:
    return limit is not None and not np.isnan(limit).any()


def add_bias(call: Call) -> Result:
    bias = call.aligned(1, call.rank(0))
    if call.op.attr("data_format") == b"NCHW" and call.rank(0) > 2:
        bias = each_reshaped(call.stacked(1), call.shape(1) + [1] * (call.rank(0) - 2))
        bias = bias[:, tf.newaxis]
    return call.aligned(0, call.rank(0)) + bias


RULES = {
    **dict.fromkeys(families.UNARY - {"Cast"} | {"Bitcast", "Softmax", "LogSoftmax"}, same_op),
    **dict.fromkeys(families.BROADCASTING, broadcast_within_examples),
    **dict.fromkeys(("AddN", "Cross", "ApproximateEqual"), all_stacked),
    "Select": select_rows,
    "ClipByValue": clip,
    "BiasAdd": add_bias,
}
