"""Filter images of a few channels as sums of shifted rows. The kernels fill their registers with channels.

A kernel adds up its taps in order. oneDNN's round each product together with its sum, and Eigen's do not.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.vectorize.pixels import form
from tfspeed.compiler.vectorize.pixels.form import Form, Rounded, Use

_MOST_CHANNELS = 8
_FEWEST_PRODUCTS = 1 << 17  # for each channel
# XLA's time to compile grows with the taps that are written out. With more, it loops over their rows.
_MOST_UNROLLED = 64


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

        def with_row(row: tf.Tensor, total: tf.Tensor, source: tf.Tensor) -> tuple[tf.Tensor, ...]:
            # The rows move up, since a slice at a place that is not known is read number by number.
            return row + 1, with_taps(total, source, shared[row][tf.newaxis]), tf.roll(source, -1, 1)

        shared, total = weights[:, :, 0, 0], rounded(tf.zeros(size))
        if tall * wide > _MOST_UNROLLED:
            total = tf.while_loop(lambda row, *_: row < tall, with_row, (0, total, rows))[1]
        else:
            total = with_taps(total, rows, shared)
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
        0 < window[0] <= height
        and 0 < window[1] <= min(width, _MOST_UNROLLED)
        and window[2:] == (channels, 1)
    ):
        return None
    pixels, fewest = height * width, _FEWEST_PRODUCTS // math.prod(window[:2])
    if not 0 < channels <= _MOST_CHANNELS or not (
        rows := form.rows_in_a_chunk(count or use.batch, pixels, fewest)
    ):
        return None
    for rounds_products in (False, True):
        sums = _ShiftedSums((rows, height, width, channels), window[:2], padding, rounds_products)
        if (compiled := form.checked(sums)) is not None:
            return form.or_else(form.in_chunks(compiled, rows, [images], [weights]), use)
    return None
