"""Cut the fields of a binary record out of its string, before they are decoded.

`decode_raw(record)[1:3073]` becomes `decode_raw(substr(record, 1, 3072))`. Records may differ in length
where their fields do not, and a batch of fields is then cut with one copy each, not byte by byte.
"""

import tensorflow as tf

from tfspeed.compiler.ir import Function, Op, indices_of
from tfspeed.compiler.vectorize.prepare.rewriting import Replacement, replaced, written_as
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import SymbolicLengths


def decode_fields(function: Function) -> Function:
    found = {}
    for decode in function.ops:
        if decode.type == "DecodeRaw" and decode.inputs[0].shape.rank == 0 and not decode.outputs[0].static:
            for op in function.consumers.get(decode.outputs[0], ()):
                if (field := _field(op, decode)) is not None:
                    found[op] = field
    return replaced(SymbolicLengths(function), found) if found else function


def _field(op: Op, decode: Op) -> Replacement | None:
    if op.type not in ("Slice", "StridedSlice") or any(value.constant is None for value in op.inputs[1:]):
        return None
    match op.type, *(value.constant.tolist() for value in op.inputs[1:] if value.constant is not None):
        case "Slice", [start], [count] if start >= 0 and count > 0:
            return _decoded(decode, start, count, [count])
        case "StridedSlice", [start], [stop], [1] if len(indices := indices_of(op, 1)) == 1:
            [index] = indices
            if index.shrinks:
                return _decoded(decode, start, 1, []) if start >= 0 and not index.from_start else None
            start = 0 if index.from_start else start
            if start >= 0 and (index.to_end or stop >= start):
                return _decoded(decode, start, None if index.to_end else stop - start, None)
    return None


def _decoded(decode: Op, start: int, count: int | None, shape: list[int] | None) -> Replacement | None:
    """Decode one field. With a `shape`, a record that ends too soon fails; without, the field is shorter."""
    dtype = decode.outputs[0].dtype
    if (start + (count or 0)) * dtype.size > tf.int32.max:
        return None

    def body(record: tf.Tensor) -> tf.Tensor:
        first = start * dtype.size
        if shape is None and start:
            first = tf.minimum(first, tf.strings.length(record))
        part = tf.strings.substr(record, first, -1 if count is None else count * dtype.size)
        values = tf.io.decode_raw(part, dtype, decode.attr("little_endian"))
        return values if shape is None else tf.reshape(values, shape)

    return written_as(body, decode.inputs[0])
