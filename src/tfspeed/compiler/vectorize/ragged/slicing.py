"""Batch slices and gathers inside each row. An index out of range fails, and never reaches a neighbour."""

import tensorflow as tf

from tfspeed.compiler.ir.indexing import Index, indices_of
from tfspeed.compiler.vectorize.call import Call, RaggedBatch, Result, unbatchable
from tfspeed.compiler.vectorize.ragged import layout


def slice_by_strides(call: Call) -> Result:
    strides = call.constant(3).tolist()
    first, *others = indices_of(call.op, call.rank(0))
    # One long row, such as a whole text, is not repeated for each example that takes a stretch of it.
    is_shared = (
        call.is_shared(0)
        and first.position is not None
        and strides[first.position] == 1
        and not first.shrinks
    )
    if is_shared:
        rows = RaggedBatch(call.shared(0), tf.fill([call.size], tf.shape(call.shared(0))[0]))
    else:
        rows = layout.as_rows(call.operands[0], call.size)
    if first.axis is None:
        raise unbatchable(layout.NOT_FIRST)
    if any(index.axis is None or index.position is not None for index in others):
        inner = tuple(_as_python_index(call, index) for index in others)
        rows = RaggedBatch(rows.values[(slice(None), *inner)], rows.lengths)
    if first.position is None:
        return rows
    stride, lengths = strides[first.position], rows.lengths
    if first.shrinks:
        if first.from_start or stride != 1:
            raise unbatchable("its index is not a plain one")
        return _element(rows, _bound(call, 1, first.position))
    if not stride:
        raise unbatchable("its step is zero")
    # Python's rules: negative bounds count from the end, and bounds past an end stop there.
    low, high = (0, lengths) if stride > 0 else (-1, lengths - 1)
    begin, end = (low, high) if stride > 0 else (high, low)
    if not first.from_start:
        begin = _clipped(_bound(call, 1, first.position), lengths, low, high)
    if not first.to_end:
        end = _clipped(_bound(call, 2, first.position), lengths, low, high)
    if is_shared:
        return layout.stretches(rows.values, begin, tf.maximum(end - begin, 0))
    if stride == 1:
        whole = first.from_start and first.to_end
        return rows if whole else layout.slices(rows, begin, tf.maximum(end - begin, 0))
    stride = max(min(stride, tf.int32.max), -tf.int32.max)
    counts = tf.maximum(-((begin - end) // stride), 0)
    places = layout.spread(layout.starts(lengths) + begin, counts) + layout.positions(counts) * stride
    return RaggedBatch(tf.gather(rows.values, places), counts)


def _element(rows: RaggedBatch, place: tf.Tensor | int) -> tf.Tensor:
    message = "slice index of dimension 0 out of bounds"
    if isinstance(place, int):
        lengths = layout.checked(rows.lengths, rows.lengths > (~place if place < 0 else place), message)
        return tf.gather(rows.values, tf.cumsum(lengths, exclusive=place >= 0) + place)
    lengths = layout.checked(rows.lengths, (place >= -rows.lengths) & (place < rows.lengths), message)
    return tf.gather(rows.values, layout.starts(lengths) + place % lengths)


def _as_python_index(call: Call, index: Index) -> slice | int | None:
    if index.axis is None:
        return None
    if index.position is None:
        return slice(None)
    begin, end, stride = (int(call.constant(i)[index.position]) for i in (1, 2, 3))
    if index.shrinks:
        return begin
    return slice(None if index.from_start else begin, None if index.to_end else end, stride)


def _bound(call: Call, operand: int, position: int) -> tf.Tensor | int:
    if (known := call.known(operand)) is not None:
        return max(min(int(known[position]), tf.int32.max), -tf.int32.max)
    return layout.as_lengths(call.stacked(operand)[:, position])


def _clipped(at: tf.Tensor | int, lengths: tf.Tensor, low: int, high: tf.Tensor) -> tf.Tensor:
    if isinstance(at, int):
        return tf.maximum(lengths + at, low) if at < 0 else tf.minimum(at, high)
    return tf.where(at < 0, tf.maximum(lengths + at, low), tf.minimum(at, high))


def slice_by_size(call: Call) -> Result:
    rows = layout.as_rows(call.operands[0], call.size)
    if call.rank(0) > 1:
        inner = [[0, *call.constant(1)[1:]], [-1, *call.constant(2)[1:]]]
        rows = RaggedBatch(call.emit(rows.values, *inner)[0], rows.lengths)
    begin, size = (layout.as_lengths(call.stacked(i)[:, 0]) for i in (1, 2))
    room = rows.lengths - begin
    size = tf.where(size == -1, room, size)
    inside = (begin >= 0) & (size >= 0) & (size <= room)
    size = layout.checked(size, inside, "Expected begin and size of a slice to lie within its row")
    return layout.slices(rows, begin, size)


def reverse(call: Call) -> Result:
    rows = layout.first_operand(call)
    axes = (call.constant(1) % call.rank(0)).tolist()
    [values] = call.emit(rows.values, call.constant(1))
    if 0 not in axes:
        return RaggedBatch(values, rows.lengths)
    # That reversed the order of the rows too.
    turned = layout.select_rows(RaggedBatch(values, rows.lengths[::-1]), tf.range(call.size)[::-1])
    return RaggedBatch(turned.values, rows.lengths)


def gather(call: Call) -> Result:
    source, indices = call.operands[:2]
    if call.op.attr("batch_dims"):
        raise unbatchable("it has batch dimensions of its own")
    axis = call.axis(2) if call.op.type == "GatherV2" else 0
    if axis:
        rows = layout.first_operand(call)
        return RaggedBatch(call.emit(rows.values, call.shared(1), axis)[0], rows.lengths)
    if call.is_shared(0) and call.rank(1) == 0 and layout.is_row(call.op.outputs[0]):
        # One row of a padded batch, as a loop over that batch takes.
        [found] = call.emit(call.shared(0), call.stacked(1), *call.parameters(2))
        found.set_shape([None, *call.op.outputs[0].shape])
        return layout.uniform(found)
    if call.is_shared(0) and isinstance(indices, RaggedBatch):
        return RaggedBatch(call.emit(call.shared(0), indices.values, *call.parameters(2))[0], indices.lengths)
    rows = layout.as_rows(source, call.size)
    if isinstance(indices, RaggedBatch):
        return RaggedBatch(_gather_in_rows(rows, indices.values, indices.lengths), indices.lengths)
    return _gather_in_rows(rows, call.stacked(1), tf.ones_like(rows.lengths))


def _gather_in_rows(rows: RaggedBatch, indices: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """Gather from each row by so many entries along the first axis of `indices`."""
    return tf.gather(rows.values, layout.among_all(indices, counts, rows.lengths))


def gather_nd(call: Call) -> Result:
    source, indices = call.operands
    if not isinstance(indices, RaggedBatch) or call.rank(1) != 2:
        raise unbatchable("its indices are not a list of tuples of varying length")
    if call.is_shared(0):
        return RaggedBatch(call.emit(call.shared(0), indices.values)[0], indices.lengths)
    if not isinstance(source, RaggedBatch):
        row_ids = layout.row_ids(indices.lengths)
        numbered = tf.concat([tf.cast(row_ids, indices.values.dtype)[:, None], indices.values], axis=1)
        return RaggedBatch(call.emit(call.stacked(0), numbered)[0], indices.lengths)
    if layout.inner_shape(indices) != [1]:
        raise unbatchable("it indexes more than the axis that varies in length")
    if call.op.attr("bad_indices_policy") == b"IGNORE":
        raise unbatchable("it gives zeros for an index that is not in its row")
    return RaggedBatch(_gather_in_rows(source, indices.values[:, 0], indices.lengths), indices.lengths)


def where_true(call: Call) -> Result:
    rows = layout.as_rows(call.operands[0], call.size)
    [found] = call.emit(rows.values)
    places = tf.reshape(found, [-1]) if call.rank(0) == 1 else found[:, 0]
    bounds = tf.searchsorted(places, tf.cast(layout.splits(rows.lengths), tf.int64))
    counts = bounds[1:] - bounds[:-1]
    first = tf.cast(layout.spread(layout.starts(rows.lengths), counts), tf.int64)[:, None]
    return RaggedBatch(
        found - (first if call.rank(0) == 1 else first * [1, *[0] * (call.rank(0) - 1)]), counts
    )


RULES = {
    "StridedSlice": slice_by_strides,
    "Slice": slice_by_size,
    "ReverseV2": reverse,
    **dict.fromkeys(("GatherV2", "ResourceGather"), gather),
    "GatherNd": gather_nd,
    "Where": where_true,
}
