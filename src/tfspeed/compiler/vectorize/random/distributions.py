"""Turn random words into numbers, as TensorFlow's CPU kernels do. Each row is one example's draw."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from tfspeed.compiler.vectorize.call import require


@dataclass(frozen=True)
class Distribution:
    # (uint32 words [n, 4 * blocks], dtype, *parameters) -> numbers [n, at least as many as were asked for]
    convert: Callable[..., tf.Tensor]
    dtypes: tuple[tf.DType, ...]
    parameters: int = 0  # how many of the op's last operands it takes

    def blocks(self, count: int, dtype: tf.DType) -> int:
        return math.ceil(count * dtype.size / 16)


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
