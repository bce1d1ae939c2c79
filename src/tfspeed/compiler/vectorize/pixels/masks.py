"""Resize images of one channel, such as masks, a row at a time. The kernel copies each pixel on its own."""

import tensorflow as tf

from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.vectorize.pixels.form import Use

_FEWEST_PIXELS = 1 << 12


def resized_by_rows(use: Use, images: tf.Tensor, size: tf.Tensor) -> tf.Tensor | None:
    """Return the result of a nearest-neighbour resize. The kernel still picks the rows and the columns."""
    if images.shape.rank != 4 or images.shape[3] != 1 or size.shape != [2]:
        return None
    if (use.op.outputs[0].shape[1:].num_elements() or _FEWEST_PIXELS) < _FEWEST_PIXELS:
        return None
    planes = tf.squeeze(images, 3)
    for axis in (1, 0):
        # To the kernel, a whole row is one pixel with many channels.
        rows = tf.expand_dims(tf.transpose(planes, [0, 2, 1]), 2)
        planes = tf.squeeze(emit(use.op, [rows, tf.stack([size[axis], 1])])[1][0], 2)
    return tf.expand_dims(planes, 3)
