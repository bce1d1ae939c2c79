"""Give a static shape to the mask of Cutout and of random erasing, so that it can be batched or compiled.

`pad(zeros([224 - top - bottom]), [[top, bottom]], 1)` has 224 elements whatever is drawn, and becomes
`where(top <= range(224) < 224 - bottom, 0, 1)`.
"""

import collections
import functools

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import Function, Op, Value
from tfspeed.compiler.vectorize.call import require
from tfspeed.compiler.vectorize.prepare.rewriting import Replacement, replaced, written_as
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import SymbolicLengths

# A whole number, as the factor of each value that it is a sum of. None stands for the number 1.
Sum = collections.Counter[tuple[Value, int] | None]
_SIGNS = {"Identity": (1,), "Neg": (-1,), "Add": (1, 1), "AddV2": (1, 1), "Sub": (1, -1)}
_MOST_DEPTH = 8


def mask_holes(function: Function) -> Function:
    found, fills = {}, set[Value]()
    for pad in function.ops:
        fill = function.producers.get(pad.inputs[0]) if pad.type in ("Pad", "PadV2") else None
        if (
            fill is None
            or fill.type != "Fill"
            or fill.outputs[0].static
            or fill.outputs[0] in function.results
        ):
            continue
        is_alone = len(function.consumers[fill.outputs[0]]) == 1 and fill.inputs[1].shape.rank == 0
        if is_alone and fill.inputs[1].dtype.is_numeric and (shape := _padded_shape(fill, pad, function)):
            found[pad] = _as_a_mask(fill, pad, shape)
            fills.update(fill.outputs)
    if not found:
        return function
    lengths = SymbolicLengths(function)
    lengths.worked_out.update(fills)  # What replaces a pad raises its fill's errors too.
    return replaced(lengths, found)


def _padded_shape(fill: Op, pad: Op, function: Function) -> list[int] | None:
    sizes, amounts = fill.inputs[0], pad.inputs[1]
    if not (sizes.static and sizes.shape.rank == 1 and amounts.shape == [sizes.shape[0], 2]):
        return None
    shape = []
    for axis in range(sizes.shape[0]):
        total = Sum()
        for value, position in ((sizes, axis), (amounts, 2 * axis), (amounts, 2 * axis + 1)):
            _add(total, value, position, 1, function, _MOST_DEPTH)
        length = total.pop(None, 0)
        if length < 1 or any(total.values()):
            return None
        shape.append(length)
    return shape


def _add(total: Sum, value: Value, position: int, sign: int, function: Function, depth: int) -> None:
    """Add one element of a small tensor of integers to the sum."""
    op = function.producers.get(value) if depth else None
    if value.constant is not None:
        total[None] += sign * int(value.constant.flat[position])
    elif op is not None and op.type == "Pack" and not op.attr("axis") and value.static:
        part, inner = divmod(position, value.shape[1:].num_elements())
        _add(total, op.inputs[part], inner, sign, function, depth - 1)
    elif op is not None and op.type in _SIGNS and all(each.shape == value.shape for each in op.inputs):
        for operand, factor in zip(op.inputs, _SIGNS[op.type], strict=True):
            _add(total, operand, position, sign * factor, function, depth - 1)
    else:
        total[value, position] += sign


def _as_a_mask(fill: Op, pad: Op, shape: list[int]) -> Replacement:
    around = pad.inputs[2] if pad.type == "PadV2" else Value.of(0, pad.inputs[0].dtype)

    def mask(sizes: tf.Tensor, within: tf.Tensor, amounts: tf.Tensor, outside: tf.Tensor) -> tf.Tensor:
        # Each of the three lies within the whole, or their sum has overflowed.
        parts = tf.concat([tf.cast(amounts, tf.int64), tf.cast(sizes, tf.int64)[:, tf.newaxis]], 1)
        require((parts >= 0) & (parts <= np.c_[shape]), "Sizes and paddings must be non-negative")
        inside = []
        for axis, length in enumerate(shape):
            if fill.outputs[0].shape[axis] != length:
                places = np.arange(length).reshape(length, *[1] * (len(shape) - axis - 1)) - parts[axis, 0]
                inside.append((places >= 0) & (places < parts[axis, 2]))
        return tf.broadcast_to(tf.where(functools.reduce(tf.logical_and, inside), within, outside), shape)

    return written_as(mask, *fill.inputs, pad.inputs[1], around)
