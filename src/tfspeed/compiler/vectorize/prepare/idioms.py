"""Collapse the long idioms that TensorFlow and Keras trace for one string or one ragged row.

`tf.strings.split(line)` is one op that splits, and 27 that find the only row of the result.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.ir import Function, Op, Value, indices_of
from tfspeed.compiler.vectorize.prepare.rewriting import Replacement, replaced, written_as
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import (
    SPLITS,
    Dimension,
    Size,
    SymbolicLengths,
    minus,
    product,
    remainder,
)

# Marks a RaggedTensorToTensor whose values are all in one row, which it cuts or pads to a fixed length.
ONE_ROW = "_tfspeed_one_row"


def collapse_idioms(function: Function) -> Function:
    is_static = all(value.static for op in function.ops for value in op.outputs)
    if is_static and not any(op.type == "DenseBincount" for op in function.ops):
        return function
    lengths = SymbolicLengths(function)
    found = {}
    for op in function.ops:
        for idiom in (_constant, *_IDIOMS.get(op.type, ()), _static_shape):
            if (replacement := idiom(op, lengths)) is not None:
                found[op] = replacement
                break
    return replaced(lengths, found)


def _constant(op: Op, lengths: SymbolicLengths) -> Replacement | None:
    """Replace the known dimensions of a partly known shape by constants."""
    if len(op.outputs) != 1 or op.outputs[0] not in lengths.worked_out:
        return None
    entries = lengths.entries(op.outputs[0])
    if entries is None or any(size is None or size.scale for size in entries.flat):
        return None
    numbers = np.reshape([size.offset for size in entries.flat], entries.shape)
    return (), [Value.of(numbers, op.outputs[0].dtype)]


def _static_shape(op: Op, lengths: SymbolicLengths) -> Replacement | None:
    """Give a result the static shape that follows for it: `pad(x, [[0, 20 - size(x)]])` has 20 elements."""
    if len(op.outputs) != 1 or op.outputs[0].static or op.outputs[0].shape.rank is None:
        return None
    shape = tf.TensorShape([size.constant for size in lengths.shape(op.outputs[0])])
    if not shape.is_fully_defined() or op.outputs[0] in lengths.worked_out:
        return None
    result = Value(op.outputs[0].dtype, shape)
    return [replace(op, outputs=(result,))], [result]


def _whole_slice(op: Op, lengths: SymbolicLengths) -> Replacement | None:
    source = op.inputs[0]
    if source.shape.rank is None or not op.inputs[1].static:
        return None
    shape = lengths.shape(source)
    whole = (
        index.axis is not None
        and not index.shrinks
        and lengths.bounds_of(op, index) == (Size(0), shape[index.axis])
        for index in indices_of(op, len(shape))
    )
    return ((), [source]) if all(whole) else None


def _only_row(op: Op, lengths: SymbolicLengths) -> Replacement | None:
    """Replace `x[None][0]` by x."""
    wrapped = lengths.producer(op.inputs[0], "ExpandDims")
    if wrapped is None or lengths.listed(wrapped.inputs[1]) != [Size(0)] or not op.inputs[0].shape.rank:
        return None
    if op.type == "Squeeze":
        return ((), wrapped.inputs[:1]) if op.attr("squeeze_dims") == [0] else None
    if not op.inputs[1].static:
        return None
    first, *others = indices_of(op, op.inputs[0].shape.rank)
    if not first.shrinks or any(index.axis is None or index.position is not None for index in others):
        return None
    return ((), wrapped.inputs[:1]) if lengths.bounds_of(op, first)[0] in (Size(0), Size(-1)) else None


def _computed_reshape(op: Op, lengths: SymbolicLengths) -> Replacement | None:
    """Replace the one computed dimension of a reshape's target by -1."""
    source, target = op.inputs[0], lengths.listed(op.inputs[1])
    if target is None or op.inputs[1].constant is not None or source.shape.rank is None:
        return None
    total = product(target)
    if total is None or not total.scale or total != product(lengths.shape(source)):
        return None
    sizes = [-1 if size.scale else size.offset for size in target if size]
    if sum(size < 0 for size in sizes) != 1:
        return None
    return written_as(lambda x: tf.reshape(x, sizes), source)


def _count_of_one_row(op: Op, lengths: SymbolicLengths) -> Replacement | None:
    if op.outputs[0] not in lengths.worked_out:
        return None
    [length] = lengths.shape(op.inputs[0])
    # The parts are as many as their row numbers, which then need not be computed.
    parts = length.symbol.value if isinstance(length.symbol, Dimension) else op.inputs[0]
    measured = parts if lengths.shape(parts) == [length] else op.inputs[0]
    return written_as(lambda x: tf.shape(x, op.outputs[0].dtype), measured)


def _is_one_row(splits: Value, values: Value, lengths: SymbolicLengths) -> bool:
    return values.shape.rank == 1 and lengths.listed(splits) == [Size(0), *lengths.shape(values)]


def _ragged_bincount(op: Op, lengths: SymbolicLengths) -> Replacement | None:
    if not _is_one_row(op.inputs[0], op.inputs[1], lengths) or op.inputs[3].shape != [0]:
        return None

    def count(values: tf.Tensor, size: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        binary = op.attr("binary_output")
        counts = tf.raw_ops.DenseBincount(input=values, size=size, weights=weights, binary_output=binary)
        return tf.expand_dims(counts, 0)

    return written_as(count, *op.inputs[1:])


def _fitted(values: tf.Tensor, filler: tf.Tensor, length: int) -> tf.Tensor:
    """Cut or pad a vector to a length, by an op that can do that for a whole batch too."""
    op = Op("RaggedTensorToTensor", (), (Value(values.dtype, tf.TensorShape([1, length])),)).with_attrs(
        T=values.dtype,
        Tindex=tf.int32,
        Tshape=tf.int64,
        num_row_partition_tensors=1,
        row_partition_types=["ROW_SPLITS"],
        **{ONE_ROW: True},
    )
    shape = tf.constant([1, length], tf.int64)
    [row] = emit(op, [shape, values, filler, tf.stack([0, tf.size(values)])])[1]
    return tf.reshape(row, [length])


def _dense_row(op: Op, lengths: SymbolicLengths) -> Replacement | None:
    """Simplify the `to_tensor` of a ragged tensor that has one row."""
    shape, values, filler, *partition = op.inputs
    kinds = op.attr("row_partition_types")
    if kinds == [b"FIRST_DIM_SIZE", b"VALUE_ROWIDS"]:
        single = lengths.listed(partition[0]) == [Size(1)] and partition[1] in lengths.zeros
        single = single and lengths.shape(partition[1]) == lengths.shape(values)
    else:
        single = kinds == [b"ROW_SPLITS"] and _is_one_row(partition[0], values, lengths)
    if not single or values.shape.rank != 1 or filler.shape.rank != 0 or shape.constant is None:
        return None
    match shape.constant.tolist():
        case -1 | [-1 | 1, -1]:
            return written_as(lambda x: tf.expand_dims(x, 0), values)
        case [-1 | 1, length] if ONE_ROW not in op.attrs:
            return written_as(lambda x, fill: _fitted(x, fill, length)[tf.newaxis], values, filler)
    return None


def _cut_and_padded(op: Op, lengths: SymbolicLengths) -> Replacement | None:
    """Replace `x[:n]`, padded at its end to n elements, by one op."""
    cut = lengths.producer(op.inputs[0], "StridedSlice")
    if cut is None or cut.inputs[0].shape.rank != 1 or cut.outputs[0].shape.rank != 1:
        return None
    [kept] = lengths.shape(cut.outputs[0])
    if not isinstance(kept.symbol, Dimension) or kept.symbol.value is not cut.outputs[0]:
        return None
    if not (length := kept.symbol.at_most):
        return None
    full, dtype = Size(length), op.inputs[0].dtype
    filler = op.inputs[2] if op.type == "PadV2" else Value.of(b"" if dtype == tf.string else 0, dtype)
    amounts = lengths.listed(op.inputs[1])
    if amounts == [Size(0), minus(full, kept)]:
        return written_as(lambda x, fill: _fitted(x, fill, length), cut.inputs[0], filler)
    if amounts != [Size(0), remainder(minus(full, remainder(kept, full)), full)]:
        return None

    def to_a_multiple(values: tf.Tensor, fill: tf.Tensor) -> tf.Tensor:
        """TextVectorization pads to a multiple of the length, which leaves a text without words empty."""
        padded = tf.tile(_fitted(values, fill, length), [tf.minimum(tf.size(values), 1)])
        padded.set_shape(op.outputs[0].shape)
        return padded

    return written_as(to_a_multiple, cut.inputs[0], filler)


def _no_padding(op: Op, lengths: SymbolicLengths) -> Replacement | None:
    amounts = lengths.listed(op.inputs[1])
    return ((), op.inputs[:1]) if amounts and set(amounts) == {Size(0)} else None


def _dense_feature(op: Op, lengths: SymbolicLengths) -> Replacement | None:
    """Drop the `to_dense` of one example's VarLenFeature, which has no gaps to fill."""
    indices, shape, values, filler = op.inputs
    parse = lengths.producer(indices, "ParseExampleV2")
    if parse is None or parse.inputs[0].shape.rank != 0 or indices.shape.rank != 2 or filler.shape.rank != 0:
        return None
    whole = lengths.shape(indices)[:1] == lengths.shape(values) == lengths.listed(shape)
    return ((), [values]) if whole and parse.outputs.index(indices) < parse.attr("num_sparse") else None


def _masked_empty_word(op: Op, lengths: SymbolicLengths) -> Replacement | None:
    """Drop TextVectorization's search for its mask, the empty string, among words that cannot be empty."""
    condition, masked, other = op.inputs
    test = lengths.producer(condition, "Equal")
    split = lengths.producer(test.inputs[0], *SPLITS) if test is not None else None
    if test is None or split is None or split.type != "StringSplitV2" or split.attr("maxsplit") > 0:
        return None
    empty = (v.constant is not None and v.constant.tolist() == b"" for v in (split.inputs[1], test.inputs[1]))
    if all(empty) and masked.shape.rank == 0 and lengths.shape(other) == lengths.shape(condition):
        return (), [other]
    return None


def _formatted_message(op: Op, lengths: SymbolicLengths) -> Replacement | None:
    """Let an assertion show the values themselves, which spares formatting them for every example."""
    if op.attr("summarize") == 0 or not any(lengths.producer(v, "StringFormat") for v in op.inputs):
        return None
    shown: list[Value] = []
    for value in op.inputs[1:]:
        text = lengths.producer(value, "StringFormat")
        shown.extend([Value.of(text.attr("template"), tf.string), *text.inputs] if text else [value])
    return [replace(op, inputs=(op.inputs[0], *shown)).with_attrs(T=[value.dtype for value in shown])], ()


_IDIOMS: Mapping[str, tuple[Callable[[Op, SymbolicLengths], Replacement | None], ...]] = {
    "StridedSlice": (_whole_slice, _only_row),
    "Squeeze": (_only_row,),
    "Reshape": (_computed_reshape,),
    "DenseBincount": (_count_of_one_row,),
    "RaggedBincount": (_ragged_bincount,),
    "RaggedTensorToTensor": (_dense_row,),
    **dict.fromkeys(("Pad", "PadV2"), (_no_padding, _cut_and_padded)),
    "SparseToDense": (_dense_feature,),
    "SelectV2": (_masked_empty_word,),
    "Assert": (_formatted_message,),
}
