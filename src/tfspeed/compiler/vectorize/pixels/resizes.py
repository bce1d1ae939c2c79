"""Resize one axis after the other, with the op's own kernel. The images may be of any size.

These kernels are slow for each pixel and fast along its channels, so a whole row is given as one pixel.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.vectorize.pixels import form
from tfspeed.compiler.vectorize.pixels.form import Use

_FEWEST_PIXELS, _MOST_CHANNELS = 1 << 12, 4


def _along_rows(images: tf.Tensor, resize: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Apply `resize` to the images as if they were one pixel wide."""
    (count, height, width), channels = tf.unstack(tf.shape(images))[:3], images.shape[3]
    rows = resize(tf.reshape(images, [count, height, 1, width * channels]))
    return tf.reshape(rows, [count, tf.shape(rows)[1], width, channels])


def _along_columns(images: tf.Tensor, resize: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    (count, height, width), channels = tf.unstack(tf.shape(images))[:3], images.shape[3]
    # Matrices are transposed faster than pixels are, and the order within a column makes no difference.
    columns = tf.transpose(tf.reshape(images, [count, height, width * channels]), [0, 2, 1])
    columns = resize(tf.reshape(columns, [count, width, 1, channels * height]))
    width = tf.shape(columns)[1]
    rows = tf.transpose(tf.reshape(columns, [count, width * channels, height]), [0, 2, 1])
    return tf.reshape(rows, [count, height, width, channels])


def _is_worth_it(use: Use, images: tf.Tensor, most_channels: int) -> bool:
    if images.shape.rank != 4 or not 0 < (images.shape[3] or 0) <= most_channels:
        return False
    if any(value.shape != [2] for value in use.op.inputs[1:]):
        return False
    return bool((use.op.outputs[0].shape[1:3].num_elements() or _FEWEST_PIXELS) >= _FEWEST_PIXELS)


def nearest(use: Use, images: tf.Tensor, size: tf.Tensor) -> tf.Tensor | None:
    """Return the result of a nearest-neighbour resize of one channel, such as a mask."""
    if not _is_worth_it(use, images, most_channels=1):
        return None

    def resize(axis: int, rows: tf.Tensor) -> tf.Tensor:
        return emit(use.op, [rows, tf.stack([size[axis], 1])])[1][0]

    return _along_rows(_along_columns(images, functools.partial(resize, 1)), functools.partial(resize, 0))


def antialiased(use: Use, images: tf.Tensor, *placing: tf.Tensor) -> tf.Tensor | None:
    """Return the result of ScaleAndTranslate, which adds up rows first and columns then."""
    if not _is_worth_it(use, images, _MOST_CHANNELS):
        return None
    attrs = {name: use.op.attr(name) for name in ("kernel_type", "antialias") if name in use.op.attrs}
    return _scaled(attrs, images, *placing) if _adds_both_axes_alike(**attrs) else None


def _kernel(attrs: Mapping[str, Any], images: tf.Tensor, *placing: tf.Tensor) -> tf.Tensor:
    size, scale, shift = placing
    return tf.raw_ops.ScaleAndTranslate(images=images, size=size, scale=scale, translation=shift, **attrs)


def _scaled(attrs: Mapping[str, Any], images: tf.Tensor, *placing: tf.Tensor) -> tf.Tensor:
    def resize(axis: int, rows: tf.Tensor) -> tf.Tensor:
        # The other axis keeps its size, at a scale of 1 and without a shift.
        pairs = (tf.stack([pair[axis], same]) for pair, same in zip(placing, (1, 1, 0), strict=True))
        return _kernel(attrs, rows, *pairs)

    return _along_columns(_along_rows(images, functools.partial(resize, 0)), functools.partial(resize, 1))


@functools.cache
def _adds_both_axes_alike(**attrs: Any) -> bool:
    """Return whether this build rounds a column's sum as a row's, and gives a lone pixel a weight of 1."""
    with tf.init_scope(), tf.device("/CPU:0"):
        images = form.odd_numbers(np.random.default_rng(0), (1, 41, 37, 3), 0.001)
        operands = list(map(tf.constant, (images, [19, 23], [0.45, 0.6], [0.3, -1.0])))
        return bool(tf.executing_eagerly()) and form.same_bits(
            _scaled(attrs, *operands), _kernel(attrs, *operands)
        )
