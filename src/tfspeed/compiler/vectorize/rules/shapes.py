"""Batch the ops that rearrange, join, split and pad."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import Value
from tfspeed.compiler.vectorize.call import Call, Result, Shared, Stacked, each_reshaped, require, unbatchable
from tfspeed.compiler.vectorize.rules.elementwise import broadcast_operand
from tfspeed.compiler.vectorize.rules.slicing import Window, cut_out


def reshape(call: Call) -> Result:
    if call.op.type != "Squeeze":
        call.constant(1)  # A shape that is computed could be wrong for one example only.
    return each_reshaped(call.stacked(0), call.result_shape())


def ensure_shape(call: Call) -> Result:
    return call.emit(call.stacked(0), shape=tf.TensorShape([None]).concatenate(call.op.attr("shape")))


_ANSWERS: dict[str, Callable[[list[int]], object]] = {"Rank": len, "Size": math.prod}


def query_shape(call: Call) -> Result:
    answer = _ANSWERS.get(call.op.type, list)
    return [Shared(Value.of(answer(call.shape(i)), out.dtype)) for i, out in enumerate(call.op.outputs)]


def transpose(call: Call) -> Result:
    return call.emit(call.stacked(0), [0, *(call.axes(1) + 1)])


def tile(call: Call) -> Result:
    if not call.is_shared(1) and call.result_shape() == call.shape(0) and 0 not in call.shape(0):
        require(call.stacked(1) == 1, f"Cannot batch an empty tensor with those of shape {call.shape(0)}")
        return call.stacked(0)
    return call.emit(call.stacked(0), [1, *call.constant(1)])


def pad(call: Call) -> Result:
    if call.rank(0) >= (5 if call.op.type == "MirrorPad" else 6):
        raise unbatchable("its kernel has no room for another axis")
    if call.op.type != "MirrorPad" and not call.is_shared(1):
        return _pad_to_fixed_shape(call)
    filler = [call.shared(2)] if call.op.type == "PadV2" else []
    return call.emit(call.stacked(0), [[0, 0], *call.constant(1).tolist()], *filler)


def _pad_to_fixed_shape(call: Call) -> tf.Tensor:
    """Where each example lands at its own offset, pad fully on both sides and cut out its window."""
    shape, paddings = call.result_shape(), call.stacked(1)
    room = np.subtract(shape, call.shape(0)).tolist()
    require(paddings >= 0, "Paddings must be non-negative")
    require(tf.reduce_sum(paddings, axis=2) == room, f"The padded tensor must have shape {shape}")
    filler = [call.shared(2)] if call.op.type == "PadV2" else []
    [values] = call.emit(call.stacked(0), [[0, 0], *([extra, extra] for extra in room)], *filler)
    windows = [Window(axis, paddings[:, axis, 1], shape[axis]) for axis in np.flatnonzero(room).tolist()]
    return cut_out(Stacked(values), windows, call.size)


def broadcast_to(call: Call) -> Result:
    """Batch BroadcastTo, and Fill, which is that of a scalar with the operands the other way round."""
    values, shape = (1, 0) if call.op.type == "Fill" else (0, 1)
    target = call.constant(shape).tolist()
    return broadcast_operand(call, values, target)


def pack(call: Call) -> Result:
    """Batch Pack, Unpack and OneHot, which name their axis in an attribute."""
    axis = call.op.attr("axis")
    shifted = axis + 1 if axis >= 0 else axis
    if call.op.type == "OneHot":
        return call.emit(call.stacked(0), call.shared(1), call.shared(2), call.shared(3), axis=shifted)
    return call.emit(*map(call.stacked, range(len(call.operands))), axis=shifted)


def concatenate(call: Call) -> Result:
    last = len(call.operands) - 1
    return call.emit(*map(call.stacked, range(last)), call.axis(last) + 1)


def split_evenly(call: Call) -> Result:
    return call.emit(call.axis(0, of=1) + 1, call.stacked(1))


def split_by_sizes(call: Call) -> Result:
    return call.emit(call.stacked(0), call.constant(1), call.axis(2) + 1)


def on_merged_first_axis(call: Call) -> Result:
    """Batch an op that takes a batch already: a batch of batches is one longer batch."""
    return unmerged(call, call.emit(merged(call, 0), *call.parameters()))


def merged(call: Call, index: int) -> tf.Tensor:
    """Return an operand with its examples joined along their own first axis."""
    first, *rest = call.shape(index)
    return tf.reshape(call.stacked(index), [call.size * first if 0 in rest else -1, *rest])


def unmerged(call: Call, results: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tf.reshape(result, [call.size, *call.result_shape(i)]) for i, result in enumerate(results)]


RULES = {
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze"), reshape),
    **dict.fromkeys(("Shape", "ShapeN", "Size", "Rank"), query_shape),
    **dict.fromkeys(("Transpose", "ConjugateTranspose"), transpose),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), pad),
    **dict.fromkeys(("BroadcastTo", "Fill"), broadcast_to),
    **dict.fromkeys(("Pack", "Unpack", "OneHot"), pack),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), on_merged_first_axis),
    "EnsureShape": ensure_shape,
    "Tile": tile,
    "ConcatV2": concatenate,
    "Split": split_evenly,
    "SplitV": split_by_sizes,
}
