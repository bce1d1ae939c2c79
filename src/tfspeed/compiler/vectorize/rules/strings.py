"""Batch the ops on strings, with those that split them into parts or join them again."""

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.compiler.vectorize.call import Call, RaggedBatch, Result, each_reshaped, require, unbatchable
from tfspeed.compiler.vectorize.ragged import layout
from tfspeed.compiler.vectorize.ragged.elementwise import on_values
from tfspeed.compiler.vectorize.rules.elementwise import same_op
from tfspeed.compiler.vectorize.rules.reductions import along_axes_of_each_example


def zip_strings(call: Call) -> Result:
    """Batch an op whose operands are scalars or have the result's shape, and do not broadcast otherwise."""
    shape = call.result_shape()
    if any(call.shape(i) not in ([], shape) for i in range(len(call.operands))):
        raise unbatchable("its operands have different shapes")
    if call.op.type == "Substr" and (call.shape(1) != call.shape(2) or call.shape(0) != shape):
        raise unbatchable("its operands have different shapes")
    scalars = _kept_scalar(call)

    def spread(index: int) -> tf.Tensor:
        if not call.is_shared(index) and call.shape(index) == shape:
            return call.stacked(index)
        return tf.broadcast_to(call.aligned(index, len(shape)), [call.size, *shape])

    operands = [call.shared(i) if scalar else spread(i) for i, scalar in enumerate(scalars)]
    if call.op.type == "Substr" and shape and not scalars[1]:
        # The kernel pairs up the elements of few axes only.
        return tf.reshape(call.emit(*(tf.reshape(t, [-1]) for t in operands))[0], [call.size, *shape])
    return call.emit(*operands)


def zip_ragged_strings(call: Call) -> Result:
    varying = [operand for operand in call.operands if isinstance(operand, RaggedBatch)]
    if any(call.rank(i) and not isinstance(o, RaggedBatch) for i, o in enumerate(call.operands)):
        raise unbatchable("it pairs values of varying length with values of a fixed one")
    has_vector_bounds = call.op.type == "Substr" and call.rank(1) + call.rank(2)
    if any(rows.shape.rank != 1 for rows in varying) or has_vector_bounds:
        raise unbatchable("it works on a table of strings of varying length")
    lengths = varying[0].lengths
    for other in varying[1:]:
        require(other.lengths == lengths, "Input shapes do not match")

    def operand(index: int, is_scalar: bool) -> tf.Tensor:
        if isinstance(rows := call.operands[index], RaggedBatch):
            return rows.values
        return call.shared(index) if is_scalar else layout.repeated(call.stacked(index), lengths)

    return RaggedBatch(call.emit(*(operand(*each) for each in enumerate(_kept_scalar(call))))[0], lengths)


def _kept_scalar(call: Call) -> list[bool]:
    """Say which operands stay scalars. A Substr's position and length both do, or neither does."""
    scalars = [call.is_shared(i) and not call.rank(i) for i in range(len(call.operands))]
    return [False, *[all(scalars[1:])] * 2] if call.op.type == "Substr" else scalars


def join_row(call: Call) -> Result:
    is_one_row = isinstance(call.operands[0], RaggedBatch) and call.rank(0) == 1
    if not is_one_row or call.constant(1).reshape(-1).tolist() not in ([0], [-1]):
        raise unbatchable("it joins a table of strings of varying length")
    rows = layout.first_operand(call)
    # The kernel drops the separators after empty strings at the start, so each part brings its own.
    separator = call.op.attr("separator")
    parts = tf.strings.join([separator, rows.values]) if separator else rows.values
    joined = tf.strings.unsorted_segment_join(parts, layout.row_ids(rows.lengths), call.size)
    joined.set_shape([None])
    if separator:
        first = tf.minimum(rows.lengths, 1) * len(separator)
        joined = tf.strings.substr(joined, first, -tf.ones_like(first))
    return each_reshaped(joined, call.result_shape())


def split_strings(call: Call) -> Result:
    if call.rank(0) != 1 or not (count := call.shape(0)[0]):
        raise unbatchable("it does not split a vector of strings")
    indices, parts, _ = call.emit(tf.reshape(call.stacked(0), [-1]), call.shared(1))
    lengths = layout.row_lengths(indices[:, 0], call.size * count if count > 1 else call.size)
    longest = lengths
    if count > 1:
        each = tf.reshape(lengths, [-1, count])
        lengths, longest = tf.reduce_sum(each, axis=1), tf.reduce_max(each, axis=1)
    shape = tf.pad(tf.cast(longest, tf.int64)[:, None], [[0, 0], [1, 0]], constant_values=count)
    indices = indices % np.array([count, tf.int64.max])
    return [RaggedBatch(indices, lengths), RaggedBatch(parts, lengths), shape]


def decode_unicode(call: Call) -> Result:
    if int(np.prod(call.shape(0))) != 1:
        raise unbatchable("it decodes several strings at once")
    splits, *decoded = call.emit(tf.reshape(call.stacked(0), [-1]))
    lengths = layout.from_splits(decoded[0], splits).lengths
    return [_own_splits(lengths, splits.dtype), *(RaggedBatch(values, lengths) for values in decoded)]


def _own_splits(lengths: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Return [0, length] for each example: the row splits of a ragged tensor that has one row."""
    return tf.pad(tf.cast(lengths, dtype)[:, None], [[0, 0], [1, 0]])


def encode_unicode(call: Call) -> Result:
    """Encode all rows at once, with each example's splits moved to where its characters lie in the batch."""
    characters, splits = (layout.as_rows(operand, call.size) for operand in call.operands)
    dtype = splits.values.dtype
    require(splits.lengths > 0, "Input_splits should contain elements")
    starts, sizes = layout.starts(splits.lengths), tf.cast(characters.lengths, dtype)
    last = tf.gather(splits.values, starts + splits.lengths - 1)
    message = "input_splits must run from zero to the number of characters"
    require((tf.gather(splits.values, starts) == 0) & (last == sizes), message)
    ends = layout.slices(splits, 1, splits.lengths - 1)
    moved = ends.values + layout.repeated(layout.starts(sizes), ends.lengths)
    return RaggedBatch(call.emit(characters.values, tf.pad(moved, [[1, 0]]))[0], ends.lengths)


def make_ngrams(call: Call) -> Result:
    if call.shape(1) != [2]:
        raise unbatchable("it works on several rows of words at once")
    words, dtype = layout.as_rows(call.operands[0], call.size), call.op.inputs[1].dtype
    require(call.stacked(1) == _own_splits(words.lengths, dtype), "Splits must run from 0 to the data size")
    ngrams = layout.from_splits(*call.emit(words.values, tf.cast(layout.splits(words.lengths), dtype)))
    if call.op.attr("pad_width"):
        # The kernel makes n-grams of padding for an empty row, unless that is its only row.
        ngrams = layout.slices(ngrams, 0, ngrams.lengths * tf.minimum(words.lengths, 1))
    return [ngrams, _own_splits(ngrams.lengths, dtype)]


_ON_ROWS_TOO = {"StringNGrams": make_ngrams, "UnicodeEncode": encode_unicode}
RULES = {
    **dict.fromkeys(families.STRING_UNARY, same_op),
    **dict.fromkeys(("StringJoin", "Substr"), zip_strings),
    **dict.fromkeys(("StringSplit", "StringSplitV2"), split_strings),
    **dict.fromkeys(("UnicodeDecode", "UnicodeDecodeWithOffsets"), decode_unicode),
    "ReduceJoin": along_axes_of_each_example,
    **_ON_ROWS_TOO,
}
ROW_RULES = {
    **dict.fromkeys(families.STRING_UNARY | {"DecodeCSV"}, on_values),
    **dict.fromkeys(("StringJoin", "Substr"), zip_ragged_strings),
    "ReduceJoin": join_row,
    **_ON_ROWS_TOO,
}
