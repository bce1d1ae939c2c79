"""Weigh each pixel's channels, as for a grey level. A matrix product is slow on such short rows."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import Function, Op
from tfspeed.compiler.vectorize.pixels import form
from tfspeed.compiler.vectorize.pixels.form import Form, Rounded, Use
from tfspeed.internals.graph import graphs

_CHANNELS = 3
_ROWS = (None, _CHANNELS)
_FEWEST_PIXELS, _CHUNK = 1 << 14, 1 << 16


@dataclass(frozen=True)
class _WeightedSum(Form):
    """Takes pixels, and a column of weights."""

    pixels: int

    def compute(self, rounded: Rounded, *operands: tf.Tensor) -> list[tf.Tensor]:
        pixels, weights = operands
        total = rounded(tf.zeros([self.pixels]))
        for channel in range(_CHANNELS):
            total += rounded(pixels[:, channel] * weights[channel, 0])
        return [total[:, tf.newaxis]]

    def kernel(self, *operands: tf.Tensor) -> tf.Tensor:
        pixels, weights = operands
        # A product's size chooses its kernel, so the parts come from small ones and from a very large one.
        *small, rest = tf.split(pixels, [1, 37, self.pixels // 2, -1])
        large = tf.matmul(tf.tile(rest, [(1 << 20) // self.pixels, 1]), weights)
        return tf.concat([*(tf.matmul(part, weights) for part in small), large[-rest.shape[0] :]], 0)

    def samples(self, rng: np.random.Generator) -> Iterator[Sequence[Any]]:
        for share in (0, 0.7):
            yield (
                form.odd_numbers(rng, (self.pixels, _CHANNELS), share),
                form.odd_numbers(rng, (_CHANNELS, 1), 0),
            )


def mixes_pixels(op: Op, function: Function) -> bool:
    """Return whether a matrix product takes an image's pixels in a row, as `tensordot` lays them out."""
    maker = function.producers.get(function.origin(op.inputs[0]))
    return maker is not None and maker.type == "Reshape" and (maker.inputs[0].shape.rank or 0) > 2


def weighted(use: Use, pixels: tf.Tensor, weights: tf.Tensor) -> tf.Tensor | None:
    """Return the result of a matrix product by its form, if it has one."""
    if pixels.dtype != tf.float32 or weights.shape != [_CHANNELS, 1]:
        return None
    if use.op.attr("transpose_a") or use.op.attr("transpose_b") or not pixels.shape.is_compatible_with(_ROWS):
        return None
    if (count := pixels.shape[0]) is not None and count < _FEWEST_PIXELS:
        return None
    if (
        compiled := form.checked(_WeightedSum(size := count if count and count < 4 * _CHUNK else _CHUNK))
    ) is None:
        return None
    # This fails as the kernel does, where the number of channels is not known and turns out wrong.
    pixels = tf.ensure_shape(pixels, [count, _CHANNELS])
    by_form = functools.partial(form.in_chunks, compiled, size, [pixels], [weights])
    return (
        by_form() if count else graphs.rare_branch(tf.shape(pixels)[0] > size // 2, by_form, use.otherwise)
    )[0]
