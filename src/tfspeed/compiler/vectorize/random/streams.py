"""Track where each example's draw starts in the stream of a seeded stateful op."""

from typing import Any

import tensorflow as tf

from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.ir.ops import STREAM, Op, Value

# Each call of a kernel sets this many blocks aside for each number that it draws, and uses the first few.
_BLOCKS_RESERVED = 256


def next_streams(seed: int, seed2: int, numbers: int, calls: tf.Tensor) -> tf.Tensor:
    """Return `philox.keyed_words`'s rows for the next `calls` calls of an op that draws `numbers` a call."""
    calls = tf.cast(calls, tf.int64)
    turns = _count(calls) + tf.range(calls)
    rows = turns[:, tf.newaxis] * tf.constant([0, numbers * _BLOCKS_RESERVED, 0], tf.int64)
    return tf.bitcast(rows + tf.constant([seed, 0, seed2], tf.int64), tf.uint64)


def _count(calls: tf.Tensor) -> tf.Tensor:
    """Add to a count, and give what it was before.

    A table without a name belongs to its kernel, just as a random op's stream does. So the two start
    again together (with each iterator) and carry on together (across a `repeat`). A variable would not.
    """
    zero, types = tf.constant(0, tf.int64), {"Tin": tf.int64, "Tout": tf.int64}
    [table] = _marked("MutableHashTableV2", [], [tf.resource], key_dtype=tf.int64, value_dtype=tf.int64)
    [before] = _marked("LookupTableFindV2", [table, zero, zero], [tf.int64], **types)
    before.set_shape([])
    _marked("LookupTableInsertV2", [table, zero, before + calls], [], **types)
    return before


def _marked(op_type: str, inputs: list[tf.Tensor], results: list[tf.DType], **attrs: Any) -> list[tf.Tensor]:
    outputs = tuple(Value(dtype, tf.TensorShape([])) for dtype in results)
    return emit(Op(op_type, (), outputs).with_attrs(**attrs, **{STREAM: True}), inputs)[1]
