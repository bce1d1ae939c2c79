"""Batch the parsing of Examples, CSV rows and raw bytes, whose kernels also take a vector of records."""

import math
import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.vectorize.call import Batched, Call, RaggedBatch, Result, Stacked, unbatchable
from tfspeed.compiler.vectorize.prepare.pinned_shapes import PINNED
from tfspeed.compiler.vectorize.ragged import layout
from tfspeed.compiler.vectorize.rules.elementwise import same_op
from tfspeed.internals.graph import graphs


def parse_examples(call: Call) -> Result:
    """Parse a batch, with all features of varying length as ragged: the one form that does not pad."""
    op = call.op
    groups = graphs.operand_groups(op.type, op.attrs)
    sparse_keys, dense_keys, ragged_keys = (_keys(call, kind) for kind in ("sparse", "dense", "ragged"))
    defaults = [call.shared(i) for i in range(len(op.inputs))[groups["dense_defaults"]]]
    shapes, dense_types = op.attr("dense_shapes"), op.attr("Tdense")
    if any(shape.rank is None or 0 in shape[1:] for shape in shapes):
        raise unbatchable("a feature has no shape, or an empty one")
    fixed = [i for i, shape in enumerate(shapes) if shape.is_fully_defined()]
    sequences = [i for i in range(len(shapes)) if i not in fixed]
    varying = [*sparse_keys, *(dense_keys[i] for i in sequences), *ragged_keys]
    if call.rank(0) > (0 if varying else 1):
        raise unbatchable("it parses several examples at once into values of varying length")
    parsed = tf.raw_ops.ParseExampleV2(
        serialized=tf.reshape(call.stacked(0), [-1]) if call.rank(0) else call.stacked(0),
        names=_strings([]),
        sparse_keys=_strings([]),
        dense_keys=_strings([dense_keys[i] for i in fixed]),
        ragged_keys=_strings(varying),
        dense_defaults=[defaults[i] for i in fixed],
        num_sparse=0,
        sparse_types=[],
        ragged_value_types=[
            *op.attr("sparse_types"),
            *(dense_types[i] for i in sequences),
            *op.attr("ragged_value_types", []),
        ],
        ragged_split_types=[tf.int32] * len(varying),
        dense_shapes=[shapes[i] for i in fixed],
    )
    # The op gives the indices, values and shapes of its sparse features, then the dense and the ragged ones.
    count = len(sparse_keys)
    positions = [*range(count, 2 * count), *(3 * count + i for i in sequences)]
    positions += [3 * count + len(shapes) + i for i in range(len(ragged_keys))]
    in_batch = list(map(layout.from_splits, parsed.ragged_values, parsed.ragged_row_splits))
    found = iter(_as_parsed_singly(call, varying, positions, in_batch) if varying else ())
    sparse = [next(found) for _ in sparse_keys]
    dense: dict[int, Batched] = {i: _in_steps(next(found), shapes[i], dense_keys[i]) for i in sequences}
    for i, values in zip(fixed, parsed.dense_values, strict=True):
        shape = [call.size, *call.shape(0), *shapes[i]]
        dense[i] = Stacked(tf.reshape(values, shape) if call.rank(0) else values)
    ragged = list(found)
    return [
        *(RaggedBatch(tf.cast(layout.positions(r.lengths), tf.int64)[:, None], r.lengths) for r in sparse),
        *sparse,
        *(tf.cast(rows.lengths, tf.int64)[:, None] for rows in sparse),
        *(dense[i] for i in range(len(shapes))),
        *ragged,
        # One example has no rows to split, and gets an empty vector.
        *(tf.zeros([call.size, 0], dtype) for dtype in op.attr("ragged_split_types", [])),
    ]


def _keys(call: Call, kind: str) -> list[bytes]:
    if call.op.type == "ParseSingleExample":
        return list(call.op.attr(f"{kind}_keys", []))
    position = graphs.operand_groups(call.op.type, call.op.attrs)[f"{kind}_keys"].start
    return list(call.constant(position).reshape(-1))


def _strings(items: list[bytes]) -> tf.Tensor:
    return tf.constant(np.array(items, object), tf.string)


def _in_steps(rows: RaggedBatch, shape: tf.TensorShape, key: bytes) -> RaggedBatch:
    """Reshape the values of a FixedLenSequenceFeature into steps, of which it must hold a whole number."""
    if shape.rank == 1:
        return rows
    step = math.prod(shape[1:])
    message = f"Key: {key.decode(errors='replace')}. Number of values is not a multiple of stride {step}"
    lengths = layout.checked(rows.lengths // step, rows.lengths % step == 0, message)
    return RaggedBatch(tf.reshape(rows.values, [-1, *shape[1:]]), lengths)


def decode_raw(call: Call) -> Result:
    records, result = call.stacked(0), call.op.outputs[0]
    if (length := call.op.attr(PINNED, result.shape[-1] if result.static else None)) is not None:
        return tf.ensure_shape(call.emit(records)[0], [None, *call.shape(0), length])
    if call.rank(0):
        raise unbatchable("it decodes several strings of unknown length at once")
    # The kernel wants strings of one length, so the batch is decoded as one string.
    sizes, width = tf.strings.length(records), result.dtype.size
    if width > 1:
        message = f"Input to DecodeRaw has a length that is not a multiple of {width}"
        sizes = layout.checked(sizes // width, sizes % width == 0, message)
    return RaggedBatch(call.emit(tf.strings.reduce_join(records))[0], sizes)


def _as_parsed_singly(
    call: Call, keys: Sequence[bytes], positions: Sequence[int], found: Sequence[RaggedBatch]
) -> list[RaggedBatch]:
    """Correct `found`, the values for the keys of varying length, which the op gives at `positions`.

    An Example may hold a key twice, as when two are joined. If its last feature of that name has no kind,
    the parser for batches gives no values and the one for single examples takes the earlier feature. A batch
    with such an Example is therefore parsed one by one.
    """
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

    empty = [tf.zeros([0], dtype) for at in positions for dtype in (call.op.outputs[at].dtype, tf.int32)]
    shapes = (tf.TensorShape([]), [tf.TensorShape([None])] * len(empty))
    return list(tf.while_loop(lambda index, _: index < call.size, parse_next, (0, empty), shapes)[1])


RULES = {
    **dict.fromkeys(("ParseExampleV2", "ParseSingleExample"), parse_examples),
    **dict.fromkeys(("DecodeCSV", "DecodePaddedRaw"), same_op),
    "DecodeRaw": decode_raw,
}
