"""Parse a batch as single Examples would be where one holds a key twice, as when two are joined.

If its last feature of that name has no kind, the parser for batches gives no values and the one for single
examples takes the earlier feature. A batch with such an Example is therefore parsed one by one.
"""

import re
from collections.abc import Sequence

import tensorflow as tf

from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.vectorize.call import Call, RaggedBatch
from tfspeed.internals.graph import graphs


def as_parsed_singly(
    call: Call, keys: Sequence[bytes], positions: Sequence[int], found: Sequence[RaggedBatch]
) -> list[RaggedBatch]:
    """Correct `found`, the values for the keys of varying length, which the op gives at `positions`."""
    records = call.stacked(0)
    repeats = [
        _holds_twice(tf.gather(records, tf.where(rows.lengths == 0)), key)
        for key, rows in zip(keys, found, strict=True)
    ]
    usual = [tensor for rows in found for tensor in (rows.values, rows.lengths)]
    parts = graphs.rare_branch(~tf.reduce_any(repeats), lambda: usual, lambda: _one_by_one(call, positions))
    return list(map(RaggedBatch, parts[::2], parts[1::2]))


def _holds_twice(records: tf.Tensor, key: bytes) -> tf.Tensor:
    """Return whether a record holds the key twice."""
    # A key follows a tag and its own length. Replacing plain text is far quicker than matching it.
    entry = (b"\n" + bytes([len(key)]) if len(key) < 128 else b"") + key
    without = tf.strings.regex_replace(records, re.escape(entry.decode(errors="replace")), "")
    return tf.reduce_any(tf.strings.length(records) - tf.strings.length(without) > len(entry))


def _one_by_one(call: Call, positions: Sequence[int]) -> list[tf.Tensor]:
    records, parameters = call.stacked(0), call.parameters()

    def parse_next(index: tf.Tensor, parts: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        results = emit(call.op, [records[index], *parameters])[1]
        rows = (tf.reshape(results[position], [-1]) for position in positions)
        new = (tensor for row in rows for tensor in (row, tf.shape(row)))
        return index + 1, [tf.concat(pair, 0) for pair in zip(parts, new, strict=True)]

    empty = [
        tf.zeros([0], dtype)
        for position in positions
        for dtype in (call.op.outputs[position].dtype, tf.int32)
    ]
    shapes = (tf.TensorShape([]), [tf.TensorShape([None])] * len(empty))
    return list(tf.while_loop(lambda index, _: index < call.size, parse_next, (0, empty), shapes)[1])
