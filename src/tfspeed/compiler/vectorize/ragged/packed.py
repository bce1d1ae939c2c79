"""Move rows through stages and loops, which stack only what has one shape.

A row is *packed* into a scalar variant, as tf.data does with a ragged tensor. That copies and pads nothing.
"""

import math
from collections.abc import Sequence

import tensorflow as tf

from tfspeed.compiler.backend.emit import emit, in_turn
from tfspeed.compiler.ir import Function, Op, Value
from tfspeed.compiler.vectorize.call import Batched, Call, RaggedBatch, Result, stack, unbatchable
from tfspeed.compiler.vectorize.ragged import layout

_WIDEST_LIGHT = 16  # numbers in one element of a row
_LIGHT_TYPES = (tf.int32, tf.int64, tf.bool, tf.string)


def is_light(value: Value) -> bool:
    """Return whether it is a row like those of tokens or boxes, on which an op costs little but its call.

    A row of single floats or of bytes may be a sound, and is better left where it is.
    """
    if not layout.is_row(value) or not 0 < (width := math.prod(value.shape[1:])) <= _WIDEST_LIGHT:
        return False
    return value.dtype in _LIGHT_TYPES or (value.dtype in (tf.float32, tf.float64) and width > 1)


def packing(row: Value) -> Op:
    return Op("RaggedTensorToVariant", (row,), (Value(tf.variant, tf.TensorShape([])),)).with_attrs(
        RAGGED_RANK=0, Tvalues=row.dtype, Tsplits=tf.int32, batched_input=False
    )


def unpacking(packed: Value, row: Value) -> Op:
    return Op("RaggedTensorFromVariant", (packed,), (row,)).with_attrs(
        input_ragged_rank=0, output_ragged_rank=0, Tvalues=row.dtype, Tsplits=tf.int32
    )


def packing_of(parts: Sequence[Value | tf.TensorSpec]) -> tuple[Function, Function]:
    """Return the function that packs the rows among an element's parts, and the one that unpacks them."""
    given, again = ([Value(part.dtype, part.shape) for part in parts] for _ in range(2))
    packs = {value: packing(value) for value in given if not value.static}
    results = tuple(packs[value].outputs[0] if value in packs else value for value in given)
    arguments = tuple(value if value.static else packing(value).outputs[0] for value in again)
    unpacks = tuple(unpacking(*pair) for pair in zip(arguments, again, strict=True) if pair[0] is not pair[1])
    return Function(tuple(given), tuple(packs.values()), results), Function(arguments, unpacks, tuple(again))


def unpacks_a_row(op: Op) -> bool:
    if op.type != "RaggedTensorFromVariant" or op.attr("output_ragged_rank"):
        return False
    return not op.inputs[0].shape.rank and not op.inputs[0].given and layout.is_row(op.outputs[0])


def packed(rows: RaggedBatch) -> tf.Tensor:
    """Return one variant for each row."""
    splits = [layout.splits(rows.lengths)]
    return tf.raw_ops.RaggedTensorToVariant(
        rt_nested_splits=splits, rt_dense_values=rows.values, batched_input=True
    )


def as_batch(result: Batched, shape: tf.TensorShape, size: tf.Tensor) -> tf.Tensor:
    """Return a batch of values of this shape, which are packed if it varies."""
    if not shape.is_fully_defined():
        return packed(layout.as_rows(result, size))
    return layout.to_stacked(result, shape) if isinstance(result, RaggedBatch) else stack(result, size)


def unpacked(variants: tf.Tensor, row: Value) -> RaggedBatch:
    [splits], values = tf.raw_ops.RaggedTensorFromVariant(
        encoded_ragged=variants,
        input_ragged_rank=0,
        output_ragged_rank=1,
        Tvalues=row.dtype,
        Tsplits=tf.int32,
    )
    splits.set_shape([None])
    if row.shape.rank > 1:
        # From no rows at all, as where a filter has dropped a whole chunk, the kernel makes a vector.
        values = tf.reshape(values, [tf.shape(values)[0], *row.shape[1:]])
    values.set_shape(tf.TensorShape([None]).concatenate(row.shape[1:]))
    return layout.from_splits(values, splits)


def unpack_each(call: Call) -> Result:
    if not unpacks_a_row(call.op):
        raise unbatchable("it gives a ragged tensor")
    return unpacked(call.stacked(0), call.op.outputs[0])


def pack_each(call: Call) -> Result:
    if call.op.attr("RAGGED_RANK") or call.op.attr("batched_input") or call.op.attr("Tsplits") != tf.int32:
        raise unbatchable("it packs a ragged tensor")
    return packed(layout.first_operand(call))


def loop_over_rows(call: Call) -> list[RaggedBatch | tf.Tensor]:
    """As the last resort, call an op that reads or gives rows once for each example, in order."""
    op = call.op
    if not op.outputs or not all(layout.is_row(v) or layout.is_dense(v) for v in op.outputs):
        raise unbatchable("its results cannot be stacked")
    bounds = {i: layout.splits(o.lengths) for i, o in enumerate(call.operands) if isinstance(o, RaggedBatch)}

    def of_example(position: int, index: tf.Tensor) -> tf.Tensor:
        operand = call.operands[position]
        if isinstance(operand, RaggedBatch):
            return operand.values[tf.gather(bounds[position], index) : tf.gather(bounds[position], index + 1)]
        return operand.tensor if call.is_shared(position) else tf.gather(operand.tensor, index)

    def one(index: tf.Tensor) -> list[tf.Tensor]:
        results = emit(op, [of_example(position, index) for position in range(len(op.inputs))])[1]
        return [
            t if v.static else emit(packing(v), [t])[1][0] for v, t in zip(op.outputs, results, strict=True)
        ]

    stacked = in_turn(call.size, one, [v if v.static else packing(v).outputs[0] for v in op.outputs])
    return [t if v.static else unpacked(t, v) for v, t in zip(op.outputs, stacked, strict=True)]


RULES = {"RaggedTensorFromVariant": unpack_each}
ROW_RULES = {"RaggedTensorToVariant": pack_each}
