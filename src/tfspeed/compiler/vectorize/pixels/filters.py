"""Filter images of a few channels as sums of shifted rows. The kernels fill their registers with channels.

A kernel adds up its taps in order. oneDNN's round each product together with its sum, and Eigen's do not.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.vectorize.pixels import form
from tfspeed.compiler.vectorize.pixels.form import Form, Rounded, Use

_MOST_CHANNELS = 8
# Products for each channel, from which on the form beats a kernel.
_FEWEST_FOR_EIGEN, _FEWEST_FOR_ONEDNN = 1 << 15, 1 << 19
# XLA makes slow code of many taps in one sweep, so a loop takes a few rows of them at a time.
_MOST_UNROLLED, _LONGEST_SIDE = 12, 64


@dataclass(frozen=True)
class _ShiftedSums(Form):
    """Takes images, and the weights of a depthwise convolution that treats all channels alike."""

    shape: tuple[int, ...]
    window: tuple[int, ...]  # rows and columns
    padding: bytes
    rounds_products: bool

    def compute(self, rounded: Rounded, *operands: tf.Tensor) -> list[tf.Tensor]:
        images, weights = operands
        (count, height, width, channels), (tall, wide) = self.shape, self.window
        rows = tf.reshape(images, [count, height, width * channels])
        if self.padding == b"SAME":
            sides = [
                [(taps - 1) // 2 * step, taps // 2 * step] for taps, step in ((tall, 1), (wide, channels))
            ]
            # oneDNN skips the taps beyond the edge, and adding -0 changes nothing.
            rows = tf.pad(rows, [[0, 0], *sides], constant_values=0.0 if self.rounds_products else -0.0)
        else:
            height, width = height - tall + 1, width - wide + 1
        size = [count, height, width * channels]

        def with_taps(total: tf.Tensor, source: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
            for down, across in np.ndindex(*factors.shape):
                product = tf.slice(source, [0, down, across * channels], size) * factors[down, across]
                total += rounded(product) if self.rounds_products else product
            return total

        def with_rows(row: tf.Tensor, total: tf.Tensor, source: tf.Tensor) -> tuple[tf.Tensor, ...]:
            total = with_taps(total, source, tf.slice(shared, [row, 0], [step, wide]))
            # The rows move up, since a slice at a place that is not known is read number by number.
            return row + step, total, tf.pad(source[:, step:], [[0, 0], [0, step], [0, 0]])

        shared, total, step = weights[:, :, 0, 0], rounded(tf.zeros(size)), max(_MOST_UNROLLED // wide, 1)
        looped = tall - tall % step if tall > step else 0
        if looped:
            _, total, rows = tf.while_loop(lambda row, *_: row < looped, with_rows, (0, total, rows))
        total = with_taps(total, rows, shared[looped:])
        holds = tf.math.is_finite(weights) & tf.equal(weights, weights[:, :, :1])
        return [tf.reshape(total, [count, height, width, channels]), tf.reduce_all(holds)]

    def kernel(self, *operands: tf.Tensor) -> tf.Tensor:
        images, weights = operands
        return tf.raw_ops.DepthwiseConv2dNative(
            input=images, filter=weights, strides=[1] * 4, padding=self.padding
        )

    def samples(self, rng: np.random.Generator) -> Iterator[Sequence[Any]]:
        for share in (0, 0.2 / math.prod(self.window)):
            weights = np.tile(form.odd_numbers(rng, (*self.window, 1, 1), 0), (self.shape[3], 1))
            yield form.odd_numbers(rng, self.shape, share), weights


def filtered(use: Use, images: tf.Tensor, weights: tf.Tensor) -> tf.Tensor | None:
    """Return the result of a depthwise convolution by its form, if it has one."""
    if images.dtype != tf.float32 or images.shape.rank != 4 or weights.shape.rank != 4:
        return None
    if not (images.shape[1:].is_fully_defined() and weights.shape.is_fully_defined()):
        return None
    steps, padding = {*use.op.attr("strides"), *use.op.attr("dilations", ())}, use.op.attr("padding")
    if steps != {1} or padding not in (b"SAME", b"VALID") or use.op.attr("data_format", b"NHWC") != b"NHWC":
        return None
    (count, height, width, channels), window = images.shape, tuple(weights.shape)
    if not (
        0 < window[0] <= min(height, _LONGEST_SIDE)
        and 0 < window[1] <= min(width, _LONGEST_SIDE)
        and window[2:] == (channels, 1)
    ):
        return None
    taps, rounds_products = math.prod(window[:2]), _rounds_products()
    fewest = (_FEWEST_FOR_EIGEN if rounds_products else _FEWEST_FOR_ONEDNN) // taps
    rows = form.rows_in_a_chunk(count or use.batch, height * width, fewest)
    if not rows or not 0 < channels <= _MOST_CHANNELS:
        return None
    sums = _ShiftedSums((rows, height, width, channels), window[:2], padding, rounds_products)
    compiled = form.checked(sums)
    return (
        None if compiled is None else form.or_else(form.in_chunks(compiled, rows, [images], [weights]), use)
    )


@functools.cache
def _rounds_products() -> bool:
    """Return whether the kernel that a function runs here rounds a product before it adds it."""
    # The second product is 1 + 2**-11 + 2**-24, and the first takes all but its last bit away.
    images, weights = (
        np.reshape([1, 1 + 2**-12], [1, 1, 2, 1]),
        np.reshape([-1 - 2**-11, 1 + 2**-12], [1, 2, 1, 1]),
    )
    with tf.init_scope(), tf.device("/CPU:0"):
        operands = [
            tf.constant(np.repeat(each, 3, axis), tf.float32) for each, axis in ((images, 3), (weights, 2))
        ]
        kernel = tf.function(_ShiftedSums((), (), b"VALID", False).kernel, autograph=False)
        return not tf.executing_eagerly() or not np.any(kernel.get_concrete_function(*operands)(*operands))
