"""Compute Philox-4x32-10, the generator behind TensorFlow's CPU draws, for many streams at once.

Philox turns a 64-bit key and a 128-bit counter into a block of four 32-bit words, so any block of any
stream can be computed on its own. It is from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.ir.ops import STREAM, Op, Value
from tfspeed.compiler.vectorize.call import require
from tfspeed.compiler.vectorize.ragged import layout

# Each call of a kernel sets this many blocks aside for each number that it draws, and uses the first few.
_BLOCKS_RESERVED = 256
BLOCK_BYTES = 16
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_SEED_KEY = 0x02461E29_3EC8F720  # under this key the stateless ops scramble their seed
# XLA compiles once for each shape, and short batches and branches bring every size. Rows are padded to these.
_ROW_COUNTS = 512 * 4 ** np.arange(11, dtype="int32")

Words = tuple[tf.Tensor, ...]  # 32-bit words, each held in a uint64 so that products fit


def keyed_words(streams: tf.Tensor, blocks: int | tf.Tensor) -> tf.Tensor:
    """Return uint32 [n, 4 * blocks]. A row of `streams` is a uint64 key and a counter's low and high half.

    If each stream has its own number of `blocks`, the result has a row for each block.
    """
    return _for_each_block(_keyed_block, streams, blocks)


def seeded_words(seeds: tf.Tensor, blocks: int | tf.Tensor) -> tf.Tensor:
    """Return the words of the streams that the stateless ops start from the integer `seeds`, [n, 2]."""
    return _for_each_block(_seeded_block, _unsigned(seeds), blocks)


def key_and_counter(seeds: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Compute StatelessRandomGetKeyCounter for each row of `seeds`."""
    streams = tf.pad(_unsigned(seeds), [[0, 0], [1, 0]], constant_values=_uint64(_SEED_KEY))
    key, high = tf.split(tf.bitcast(tf.reshape(keyed_words(streams, 1), [-1, 2, 2]), tf.uint64), 2, axis=1)
    return key, tf.pad(high, [[0, 0], [1, 0]])


def _unsigned(seeds: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.cast(seeds, tf.int64), tf.uint64)


def _for_each_block(
    block: Callable[[tf.Tensor], tf.Tensor], streams: tf.Tensor, blocks: int | tf.Tensor
) -> tf.Tensor:
    """Call `block` with a row for each block: that of its stream, and then its number in the stream."""
    width = streams.shape[1] + 1
    if isinstance(blocks, int):
        rows = tf.pad(streams, [[0, 0], [0, 1]])
    else:
        places = tf.cast(layout.positions(blocks), tf.uint64)[:, tf.newaxis]
        rows, blocks = tf.concat([layout.repeated(streams, blocks), places], axis=1), 1
    if blocks > 1:
        numbers = np.zeros([blocks, width], "uint64")
        numbers[:, -1] = np.arange(blocks)
        rows = tf.reshape(tf.bitwise.bitwise_or(rows[:, tf.newaxis], numbers), [-1, width])
    count = tf.shape(rows)[0]
    padding = tf.reduce_min(tf.where(count <= _ROW_COUNTS, _ROW_COUNTS, tf.int32.max)) - count
    padded = tf.ensure_shape(tf.pad(rows, padding * tf.constant([[0, 1], [0, 0]])), [None, width])
    return tf.reshape(_compiled(block, width)(padded)[:count], [-1, 4 * blocks])


@functools.cache
def _compiled(block: Callable[[tf.Tensor], tf.Tensor], width: int) -> Callable[[tf.Tensor], tf.Tensor]:
    """Compile with XLA. As 70 plain ops, a block takes twice the time and is optimized for each iterator."""
    with tf.init_scope():
        function = tf.function(block, jit_compile=True, autograph=False)
        return function.get_concrete_function(tf.TensorSpec([None, width], tf.uint64))


def _keyed_block(rows: tf.Tensor) -> tf.Tensor:
    key, low, high, number = tf.unstack(rows, axis=1)
    low += number
    high += tf.cast(low < number, tf.uint64)
    return _as_block(_rounds(_halves(key), _halves(low) + _halves(high)))


def _seeded_block(rows: tf.Tensor) -> tf.Tensor:
    first, second, number = tf.unstack(rows, axis=1)
    mixed = _rounds(_halves(_uint64(_SEED_KEY)), _halves(first) + _halves(second))
    return _as_block(_rounds(mixed[:2], _halves(number) + mixed[2:]))


def _rounds(key: Words, counter: Words) -> Words:
    def one(number: tf.Tensor, words: Words) -> tuple[tf.Tensor, Words]:
        mixed: Words = ()
        for side in range(2):
            low, high = _halves(words[2 - 2 * side] * _uint64(_MULTIPLIERS[1 - side]))
            round_key, _ = _halves(key[side] + tf.cast(number, tf.uint64) * _uint64(_KEY_STEPS[side]))
            mixed += (
                tf.bitwise.bitwise_xor(tf.bitwise.bitwise_xor(high, words[2 * side + 1]), round_key),
                low,
            )
        return number + 1, mixed

    # Unrolled, it runs no faster and takes longer to compile.
    return tuple(tf.while_loop(lambda number, _: number < _ROUNDS, one, (0, counter))[1])


def _halves(value: tf.Tensor) -> Words:
    return tf.bitwise.bitwise_and(value, _uint64(0xFFFFFFFF)), tf.bitwise.right_shift(value, _uint64(32))


def _as_block(words: Words) -> tf.Tensor:
    return tf.cast(tf.stack(words, axis=1), tf.uint32)


def _uint64(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint64)


@dataclass(frozen=True)
class Distribution:
    """Turns random words into numbers, as TensorFlow's CPU kernels do. Each row is one example's draw."""

    # (uint32 words [n, 4 * blocks], dtype, *parameters) -> numbers [n, at least as many as were asked for]
    convert: Callable[..., tf.Tensor]
    dtypes: tuple[tf.DType, ...]
    parameters: int = 0  # how many of the op's last operands it takes

    def blocks(self, count: int, dtype: tf.DType) -> int:
        return math.ceil(count * dtype.size / BLOCK_BYTES)


def _uniform(words: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Take the low bits as the fraction. Scaling by a power of two is exact however Grappler regroups it."""
    if dtype == tf.float32:
        return tf.cast(tf.bitwise.bitwise_and(words, 2**23 - 1), dtype) * 2.0**-23
    fraction = tf.bitwise.bitwise_and(_joined(words, swapped=True), tf.constant(2**52 - 1, tf.uint64))
    return tf.cast(fraction, dtype) * 2.0**-52


def _normal(words: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Apply the Box-Muller transform to each pair of words."""
    height, turn = tf.unstack(_in_pairs(_uniform(words, dtype)), axis=2)
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(height, 1e-7)))
    angle = tf.cast(tf.cast(turn, tf.float64) * (2 * math.pi), dtype)
    return tf.reshape(tf.stack([tf.sin(angle) * radius, tf.cos(angle) * radius], 2), [-1, words.shape[1]])


def _full_integers(words: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.bitcast(words if dtype.size == 4 else _joined(words), dtype)


def _integers(words: tf.Tensor, dtype: tf.DType, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    """Reduce the words to the range, unsigned, because its width may not fit the signed type."""
    if (holds := tf.get_static_value(low < high)) is None or not holds.all():
        require(low < high, "Need minval < maxval")
    bits = words if dtype.size == 4 else _joined(words)
    # An empty range must end in the error above, and not in a division by zero.
    span = tf.bitcast(tf.where(low < high, high - low, tf.ones([], dtype)), bits.dtype)
    return low + tf.bitcast(tf.raw_ops.FloorMod(x=bits, y=span), dtype)


def _in_pairs(words: tf.Tensor) -> tf.Tensor:
    return tf.reshape(words, [-1, words.shape[1] // 2, 2])


def _joined(words: tf.Tensor, swapped: bool = False) -> tf.Tensor:
    pairs = _in_pairs(words)
    return tf.bitcast(tf.reverse(pairs, [2]) if swapped else pairs, tf.uint64)


UNIFORM = Distribution(_uniform, (tf.float32, tf.float64))
NORMAL = Distribution(_normal, (tf.float32,))
INTEGERS = Distribution(_integers, (tf.int32, tf.int64), parameters=2)
FULL_INTEGERS = Distribution(_full_integers, (tf.int32, tf.int64, tf.uint32, tf.uint64))


def next_streams(seed: int, seed2: int, numbers: int | tf.Tensor, calls: tf.Tensor) -> tf.Tensor:
    """Return `keyed_words`'s rows for the next `calls` calls of a seeded op that draws `numbers` a call."""
    each = tf.broadcast_to(tf.cast(numbers, tf.int64), [calls])
    drawn = _count(tf.reduce_sum(each)) + tf.cumsum(each, exclusive=True)
    rows = drawn[:, tf.newaxis] * tf.constant([0, _BLOCKS_RESERVED, 0], tf.int64)
    return tf.bitcast(rows + tf.constant([seed, 0, seed2], tf.int64), tf.uint64)


def _count(more: tf.Tensor) -> tf.Tensor:
    """Add to a count, and give what it was before.

    A table without a name belongs to its kernel, just as a random op's stream does. So the two start
    again together (with each iterator) and carry on together (across a `repeat`). A variable would not.
    """
    zero, types = tf.constant(0, tf.int64), {"Tin": tf.int64, "Tout": tf.int64}
    [table] = _marked("MutableHashTableV2", [], [tf.resource], key_dtype=tf.int64, value_dtype=tf.int64)
    [before] = _marked("LookupTableFindV2", [table, zero, zero], [tf.int64], **types)
    before.set_shape([])
    _marked("LookupTableInsertV2", [table, zero, before + more], [], **types)
    return before


def _marked(op_type: str, inputs: list[tf.Tensor], results: list[tf.DType], **attrs: Any) -> list[tf.Tensor]:
    outputs = tuple(Value(dtype, tf.TensorShape([])) for dtype in results)
    return emit(Op(op_type, (), outputs).with_attrs(**attrs, **{STREAM: True}), inputs)[1]
