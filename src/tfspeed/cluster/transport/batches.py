"""Cut a batch into rows for the replicas, and turn tensors into bytes and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf


@dataclass(frozen=True)
class OwnRows:
    """Holds the rows of a batch that this worker has made for itself."""

    part: Any
    counts: Sequence[int]  # of each worker's rows, by rank


def rows_of(batch: Any) -> int:
    """Return a batch's number of rows, or 0 if its parts disagree, so that it cannot be cut."""
    lengths = {_length(part) for part in tf.nest.flatten(batch) if _has_rows(part)}
    return lengths.pop() if len(lengths) == 1 else 0


def _has_rows(part: Any) -> bool:
    return part is not None and part.shape.rank > 0


def _length(part: Any) -> int:
    return int(part.dense_shape[0] if isinstance(part, tf.SparseTensor) else part.shape[0])


def bounds(rows: int, parts: int) -> list[int]:
    """Return the row at which each part starts, and that at which the last one ends."""
    return [rows * part // parts for part in range(parts + 1)]


def cut(batch: Any, start: int, stop: int) -> Any:
    def of_part(part: Any) -> Any:
        if not _has_rows(part):
            return part
        if isinstance(part, tf.RaggedTensor):
            return part[start:stop]
        begin = [start] + [0] * (part.shape.rank - 1)
        if isinstance(part, tf.SparseTensor):
            return tf.sparse.slice(part, begin, [stop - start, *part.dense_shape.numpy()[1:]])
        return tf.slice(part, begin, [stop - start] + [-1] * (part.shape.rank - 1))

    return tf.nest.map_structure(of_part, batch)


def joined(pieces: Sequence[Any]) -> Any:
    """Return dense pieces of a batch as one."""
    if len(pieces) == 1:
        return pieces[0]
    return tf.nest.map_structure(lambda *parts: None if parts[0] is None else tf.concat(parts, 0), *pieces)


def fits(spec: Any, batch: Any) -> bool:
    return all(
        part is None if kind is None else kind.is_compatible_with(part)
        for kind, part in zip(tf.nest.flatten(spec), tf.nest.flatten(batch), strict=True)
    )


def widened(spec: Any, batch: Any) -> Any:
    """Return a spec for any number of rows like the batch's, and for all that `spec` stood for."""

    def of_part(part: Any) -> Any:
        if not _has_rows(part):
            return None if part is None else tf.type_spec_from_value(part)
        kind, shape = tf.type_spec_from_value(part), [None, *part.shape[1:]]
        if isinstance(kind, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, kind.dtype, kind.ragged_rank, kind.row_splits_dtype)
        return type(kind)(shape, kind.dtype)

    new = tf.nest.map_structure(of_part, batch)
    if spec is None or not same_layout(spec, new):
        return new
    return tf.nest.map_structure(lambda a, b: b and (b.most_specific_common_supertype([a]) or b), spec, new)


def same_layout(first: Any, second: Any) -> bool:
    def layout(structure: Any) -> Any:
        return keras.tree.map_structure(lambda part: part is None, structure)

    return bool(layout(first) == layout(second))


def encode(value: Any) -> list[bytes]:
    parts = tf.nest.flatten(value, expand_composites=True)
    return [tf.io.serialize_tensor(part).numpy() for part in parts if part is not None]


def decode(spec: Any, blobs: Sequence[bytes]) -> Any:
    waiting = iter(blobs)
    parts = [
        None if kind is None else tf.io.parse_tensor(next(waiting), kind.dtype)
        for kind in tf.nest.flatten(spec, expand_composites=True)
    ]
    return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)
