"""Find, cut and stack the rows of a batch, which lie end to end."""

from collections.abc import Sequence

import tensorflow as tf

from tfspeed.compiler.ir import Value
from tfspeed.compiler.vectorize.call import (
    Batched,
    Call,
    RaggedBatch,
    Shared,
    Stacked,
    each_reshaped,
    require,
    stack,
    unbatchable,
)

NOT_FIRST = "the axis that varies in length would not be the first"
_USUAL_LENGTH = 32


def is_row(value: Value | tf.TensorSpec) -> bool:
    shape = value.shape
    varies = bool(shape.rank) and shape[0] is None and shape[1:].is_fully_defined()
    return varies and value.dtype not in (tf.variant, tf.resource)


def is_dense(value: Value | tf.TensorSpec) -> bool:
    return bool(value.shape.is_fully_defined()) and value.dtype not in (tf.variant, tf.resource)


def usual_bytes(value: Value) -> int:
    """Return the value's size, a guess for a row, or 0 if nothing can be told."""
    if is_row(value):
        return _USUAL_LENGTH * (Value(value.dtype, value.shape[1:]).nbytes or 0)
    return value.nbytes or 0


def requested(call: Call, index: int) -> tuple[tf.Tensor, list[int]]:
    """Return the lengths and the inner shape of the op's result, of which an operand holds the shape."""
    result = call.op.outputs[0].shape
    if not result.rank or not result[1:].is_fully_defined() or call.shape(index) != [result.rank]:
        raise unbatchable("more than the first axis of its result differs from one example to the next")
    shapes, inner = as_lengths(call.stacked(index)), result[1:].as_list()
    fits = shapes >= 0 if not inner else tf.concat([shapes[:, :1] >= 0, shapes[:, 1:] == inner], axis=1)
    return checked(shapes[:, 0], fits, f"Dimensions must be >= 0, and fit the shape {result}"), inner


def starts(lengths: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(lengths, exclusive=True)


def splits(lengths: tf.Tensor) -> tf.Tensor:
    return tf.pad(tf.cumsum(lengths), [[1, 0]])


def from_splits(values: tf.Tensor, row_splits: tf.Tensor) -> RaggedBatch:
    return RaggedBatch(values, tf.cast(row_splits[1:] - row_splits[:-1], tf.int32))


def checked(lengths: tf.Tensor, condition: tf.Tensor, message: str) -> tf.Tensor:
    """Return lengths that no op sees unless `condition` holds, as they may not add up to the values."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[message])]):
        return tf.identity(lengths)


def row_lengths(numbers: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Return the length of each row, from the number of the row that each element is in."""
    none = tf.constant([], tf.int32)
    counts = tf.raw_ops.DenseBincount(input=numbers, size=tf.cast(size, numbers.dtype), weights=none)
    counts.set_shape([None])
    return counts


def _runs(first: tf.Tensor | int, limits: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.RaggedRange(starts=first, limits=limits, deltas=1).rt_dense_values


def positions(lengths: tf.Tensor) -> tf.Tensor:
    """Return each element's position in its row."""
    return _runs(0, lengths)


def row_ids(lengths: tf.Tensor) -> tf.Tensor:
    """Return the number of each element's row."""
    return spread(tf.range(tf.size(lengths)), lengths)


def spread(places: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Do as `repeated` for lengths and places in a batch, in a quarter of the time of its gather."""
    return _runs(places, places + lengths) - positions(lengths)


def repeated(each: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Repeat each example's value for each element of its row."""
    return tf.gather(each, row_ids(lengths))


def among_all(places: tf.Tensor, counts: tf.Tensor, lengths: tf.Tensor, negative: bool = False) -> tf.Tensor:
    """Turn places in rows of these lengths, so many for each row, into int32 places among all their elements.

    A place outside its row is an error, unless it is `negative`, and then it is kept.
    """
    places, ones = as_lengths(places), [1] * (places.shape.rank - 1)
    first, limits = (each_reshaped(spread(each, counts), ones) for each in (starts(lengths), lengths))
    require(places < limits if negative else (places >= 0) & (places < limits), "An index is not in its row")
    return tf.where(places < 0, places, places + first) if negative else places + first


def slices(rows: RaggedBatch, first: tf.Tensor | int, lengths: tf.Tensor) -> RaggedBatch:
    """Take `lengths` elements of each row from `first` on. They must lie inside the row."""
    begin = starts(rows.lengths) + first
    bounds = tf.reshape(tf.stack([begin, begin + lengths], axis=1), [-1])
    return RaggedBatch(_between(rows.values, bounds, tf.range(0, tf.size(bounds), 2)), lengths)


def stretches(values: tf.Tensor, first: tf.Tensor | int, lengths: tf.Tensor) -> RaggedBatch:
    """Take `lengths` elements from `first` on, for each example, of the one row that they all share."""
    return RaggedBatch(tf.gather(values, _runs(first, first + lengths)), lengths)


def _between(values: tf.Tensor, bounds: tf.Tensor, chosen: tf.Tensor) -> tf.Tensor:
    """Join the stretches that start at the chosen ones of the ascending bounds, and end at the next."""
    # This takes a third of the time of a gather by an index for each element.
    joined = tf.raw_ops.RaggedGather(
        params_nested_splits=[bounds], params_dense_values=values, indices=chosen, OUTPUT_RAGGED_RANK=1
    ).output_dense_values
    joined.set_shape(tf.TensorShape([None]).concatenate(values.shape[1:]))
    return joined


def from_dense(padded: tf.Tensor, lengths: tf.Tensor) -> RaggedBatch:
    """Take so many elements from the start of each example of a padded batch."""
    return slices(uniform(padded), 0, lengths)


def uniform(stacked: tf.Tensor) -> RaggedBatch:
    """Return the examples of a batch as rows. Their one length need not be known."""
    size, length = tf.unstack(tf.shape(stacked)[:2], 2)
    values = tf.reshape(stacked, [size * length, *stacked.shape[2:]])
    return RaggedBatch(values, tf.fill([size], length))


def select_rows(rows: RaggedBatch, examples: tf.Tensor) -> RaggedBatch:
    """Return the rows of some of the examples."""
    return RaggedBatch(
        _between(rows.values, splits(rows.lengths), examples), tf.gather(rows.lengths, examples)
    )


def of_examples(operand: Batched, examples: tf.Tensor) -> Batched:
    if isinstance(operand, RaggedBatch):
        return select_rows(operand, examples)
    return operand if isinstance(operand, Shared) else Stacked(tf.gather(operand.tensor, examples))


def concatenated(parts: Sequence[RaggedBatch]) -> RaggedBatch:
    """Concatenate each example's parts."""
    every = tf.stack([part.lengths for part in parts])
    size = tf.size(parts[0].lengths)
    order = tf.reshape(tf.range(size)[:, None] + size * tf.range(len(parts)), [-1])
    values = tf.concat([part.values for part in parts], axis=0)
    return RaggedBatch(_between(values, splits(tf.reshape(every, [-1])), order), tf.reduce_sum(every, axis=0))


def inner_shape(rows: RaggedBatch) -> list[int]:
    """Return the shape of one element of a row."""
    if rows.values.shape.rank is None or not rows.values.shape[1:].is_fully_defined():
        raise unbatchable("more than its first axis differs from one example to the next")
    return list(rows.values.shape[1:])


def as_rows(operand: Batched, size: tf.Tensor) -> RaggedBatch:
    if isinstance(operand, RaggedBatch):
        return operand
    if not operand.shape.rank:
        raise unbatchable("a scalar has no length")
    stacked = stack(operand, size)
    length, *inner = operand.shape.as_list()
    return RaggedBatch(tf.reshape(stacked, [size * length, *inner]), tf.fill([size], length))


def first_operand(call: Call) -> RaggedBatch:
    """Return the rows of an op whose data may be ragged, but not its parameters."""
    if not isinstance(call.operands[0], RaggedBatch):
        raise unbatchable("a parameter has another length in each example")
    return call.operands[0]


def as_lengths(numbers: tf.Tensor) -> tf.Tensor:
    """Cast to int32, such that a number too large to be a length or an index stays too large."""
    if numbers.dtype == tf.int64:
        numbers = tf.clip_by_value(numbers, -tf.int32.max, tf.int32.max)
    return tf.cast(numbers, tf.int32)


def to_stacked(rows: RaggedBatch, shape: tf.TensorShape) -> tf.Tensor:
    """Stack rows that must all have one length, since their shape is static or `batch` would stack them."""
    if shape.rank is None or shape[0] is None:
        length, message = rows.lengths[0], "Cannot batch tensors with different shapes"
    else:
        length, message = shape[0], f"Expected shape {shape}, but an example has another length"
    require(rows.lengths == length, message)
    return tf.reshape(rows.values, [tf.size(rows.lengths), length, *inner_shape(rows)])


def to_dense(rows: RaggedBatch, shape: Sequence[int], filler: tf.Tensor) -> tf.Tensor:
    """Cut or pad each row to a shape, in which -1 stands for the largest size in the batch."""
    dense = tf.raw_ops.RaggedTensorToTensor(
        shape=tf.constant([-1, *shape], tf.int64),
        values=rows.values,
        default_value=filler,
        row_partition_tensors=[splits(rows.lengths)],
        row_partition_types=["ROW_SPLITS"],
    )
    dense.set_shape([None, *(None if size < 0 else size for size in shape)])
    return dense


def to_padded(rows: RaggedBatch, shape: list[int], padding: tf.Tensor) -> tf.Tensor:
    """Pad the rows as `padded_batch` does. In `shape`, -1 stands for the largest size in the batch."""
    inner = inner_shape(rows)
    if len(shape) != 1 + len(inner) or any(
        0 <= want < have for want, have in zip(shape[1:], inner, strict=True)
    ):
        raise unbatchable("the padded shape does not hold its values")
    if shape[0] >= 0:
        rows = _no_longer_than(rows, shape[0])
    dense = to_dense(rows, [shape[0], *inner], padding)
    extra = [[0, max(want - have, 0)] for want, have in zip(shape[1:], inner, strict=True)]
    return tf.pad(dense, [[0, 0], [0, 0], *extra], constant_values=padding) if any(map(any, extra)) else dense


def _no_longer_than(rows: RaggedBatch, length: int) -> RaggedBatch:
    longest = tf.reduce_max(rows.lengths)

    def fail() -> tf.Tensor:
        # An assertion cannot raise DataLossError, so `padded_batch` is left to raise its own.
        too_long = tf.data.Dataset.from_tensors(tf.zeros([longest], tf.int32))
        return too_long.padded_batch(1, [length]).get_single_element()[0]

    return RaggedBatch(rows.values, tf.cond(longest <= length, lambda: rows.lengths, fail))
