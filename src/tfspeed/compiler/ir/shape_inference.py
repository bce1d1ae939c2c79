"""Ask TensorFlow for the shapes of an op's results."""

import functools
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir.ops import Op, Value
from tfspeed.internals.graph import graphs

_MOST_SIZES = 64  # a constant with more elements than this says nothing of a shape
# A type, the sizes if the rank is known, and the bytes of a constant.
Operand = tuple[tf.DType, tuple[int | None, ...] | None, bytes | None]


def with_inferred_shapes(op: Op) -> Op:
    """Return the op with its shapes inferred again, as new constants may settle some that were open."""
    if all(value.static for value in op.outputs) or op.functions or op.type.startswith("tfspeed."):
        return op
    attrs = tuple(
        (name, value.SerializeToString()) for name, value in sorted(op.attrs.items()) if name[0] != "_"
    )
    try:
        inferred = _shapes(op.type, attrs, tuple(map(_operand, op.inputs)))
        shapes = [value.shape.merge_with(shape) for value, shape in zip(op.outputs, inferred, strict=True)]
    except ValueError:
        return op  # It fails when it runs, and is left to do so.
    return replace(op, outputs=tuple(replace(v, shape=s) for v, s in zip(op.outputs, shapes, strict=True)))


def _operand(value: Value) -> Operand:
    known = value.constant if value.dtype != tf.string else None
    telling = known is not None and known.size <= _MOST_SIZES and (value.dtype.is_integer or not known.ndim)
    sizes = None if value.shape.rank is None else tuple(value.shape)
    return value.dtype, sizes, known.tobytes() if known is not None and telling else None


# Building the op takes a millisecond, and a search asks about the same ones again and again.
@functools.lru_cache(maxsize=4096)
def _shapes(
    op_type: str, attrs: tuple[tuple[str, bytes], ...], operands: tuple[Operand, ...]
) -> list[tf.TensorShape]:
    with tf.Graph().as_default() as graph:
        inputs = [
            tf.raw_ops.Placeholder(dtype=dtype, shape=sizes)
            if data is None
            else tf.constant(np.frombuffer(data, dtype.as_numpy_dtype), dtype, sizes)
            for dtype, sizes, data in operands
        ]
        parsed = {name: graphs.AttrValue.FromString(value) for name, value in attrs}
        return [result.shape for result in graph.create_op(op_type, inputs, name="op", attrs=parsed).outputs]
