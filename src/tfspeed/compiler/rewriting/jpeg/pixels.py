"""Write the ops that give the very pixels of `decode_and_crop_jpeg` from a picture that was decoded whole.

Where colour is stored at half the width, libjpeg interpolates each pixel's from two stored columns. To decode
a window it starts at a multiple of 16 columns, stops at the window's right edge, and treats both as edges of
the picture, where only one stored column counts. So a window differs from a slice of the whole picture in
its last column if that is odd, in its first if that is a multiple of 16, and nowhere else. Those columns are
worked out here from the stored components, with libjpeg's own integer arithmetic.
"""

import functools
import io
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from tfspeed.compiler.rewriting.jpeg import markers
from tfspeed.internals.graph import graphs

_GREY, _FULL_COLOUR, _HALF_WIDTH, _HALF_SIZE = 0x11, 0x111111, 0x211111, 0x221111  # as `Header.sampling`
_BLOCK = 16  # columns that libjpeg decodes at a time, where colour has half the width
_NARROWEST = 8  # For the narrowest windows libjpeg changes to another way of interpolating.
# In sixteenths, for each component: the weights of a pixel's own stored row and of the next nearest.
_OWN_ROW, _NEXT_ROW, _ROUNDING = (16, 12, 12), (0, 4, 4), ((8,), (7,))
# From Y, Cb and Cr to red, green and blue, in units of 2**-16.
_TO_RGB = np.array([[65536, 65536, 65536], [0, -22554, 116130], [91881, -46802, 0]], "int32")
_TO_RGB_OFFSET = 32768 - 128 * _TO_RGB[1:].sum(axis=0, dtype="int32")

Settings = Mapping[str, object]  # the attributes that the two decoding ops share


class Picture(NamedTuple):
    """Holds a decoded JPEG. All is empty for a file whose windows must be decoded as written."""

    rows: tf.Tensor  # the pixels, as a matrix
    edges: tf.Tensor  # the stored components of every odd column and then of every 16th, if those differ
    facts: tf.Tensor  # height, width, channels, and 1 or 0 for: the edges differ; colour has half the height


def no_picture() -> Picture:
    return Picture(tf.zeros([0, 0], tf.uint8), tf.zeros([0, 0, 3], tf.uint8), tf.zeros([5], tf.int32))


def picture_of(contents: tf.Tensor, settings: Settings) -> Picture:
    """Decode a file that starts like a JPEG. It fails only where decoding any window of it would."""
    header = markers.header_of(contents)
    is_halved = header.is_ycbcr & ((header.sampling == _HALF_WIDTH) | (header.sampling == _HALF_SIZE))
    is_known = is_halved | (header.sampling == _GREY) | (header.sampling == _FULL_COLOUR)

    def decoded() -> Picture:
        image = tf.raw_ops.DecodeJpeg(contents=contents, **settings)
        shape, differs = tf.shape(image), is_halved & (settings.get("channels") != 1)
        [kept] = graphs.rare_branch(
            differs, lambda: [_edges_of(header, settings)], lambda: [no_picture().edges]
        )
        flags = tf.cast([differs, header.sampling == _HALF_SIZE], tf.int32)
        return Picture(tf.reshape(image, [shape[0], -1]), kept, tf.concat([shape, flags], 0))

    return Picture(*graphs.rare_branch(header.is_whole & is_known, decoded, no_picture))


def _edges_of(header: markers.Header, settings: Settings) -> tf.Tensor:
    stored = {**settings, "channels": 3, "fancy_upscaling": False}
    planes = tf.raw_ops.DecodeJpeg(contents=header.as_planes, **stored)
    width = tf.shape(planes)[1]
    return tf.gather(
        planes, tf.concat([tf.range(1, width + 1, 2) % width, tf.range(0, width, _BLOCK)], 0), axis=1
    )


@functools.cache
def matches_the_decoder() -> bool:
    """Return whether this TensorFlow's libjpeg decodes windows as is assumed here. Nothing promises that."""
    with tf.init_scope(), tf.device("/CPU:0"):
        return tf.executing_eagerly() and all(map(_matches_for, ("4:4:4", "4:2:2", "4:2:0")))


def _matches_for(subsampling: str) -> bool:
    """Compare windows of noise, with and without edges. libjpeg has other code for each subsampling."""
    noise, stream = np.random.default_rng(0).integers(0, 256, (250, 60, 3), dtype="uint8"), io.BytesIO()
    Image.fromarray(noise).save(stream, "JPEG", subsampling=subsampling, quality=95)
    file = tf.constant(stream.getvalue())
    whole = tf.io.decode_jpeg(file).numpy()
    expected = whole[3:, 16:50].copy()
    if subsampling != "4:4:4":
        facts = tf.unstack([*whole.shape, 1, int(subsampling == "4:2:0")])
        columns = _edge_columns(_edges_of(markers.header_of(file), {}), tf.constant([3, 16, 247, 34]), facts)
        expected[:, [0, -1]] = columns.numpy().reshape(-1, 2, 3)
    pairs = (
        ([3, 16, 247, 34], expected),
        ([16, 17, 16, 8], whole[16:32, 17:25]),
        ([31, 24, 9, 36], whole[31:40, 24:]),
    )
    return all(np.array_equal(tf.io.decode_and_crop_jpeg(file, window), crop) for window, crop in pairs)


def window_from(
    picture: Picture, window: tf.Tensor, as_written: Callable[[], Sequence[tf.Tensor]]
) -> tf.Tensor:
    """Return the pixels of a window. `as_written` decodes those that the picture cannot give, or fails."""
    corner, size = tf.split(window, 2)
    is_inside = (corner >= 0) & (size >= [1, _NARROWEST]) & (size <= picture.facts[:2] - corner)

    def from_memory() -> list[tf.Tensor]:
        (top, left, height, width), facts = tf.unstack(window), tf.unstack(picture.facts)
        ends = tf.stack([left, left + width])
        is_edge = (ends % [_BLOCK, 2] == 0) & (ends % facts[1] != 0)
        first, last = tf.unstack(tf.cast(is_edge, tf.int32) * facts[3])
        begin, extent = [top, (left + first) * facts[2]], [height, (width - first - last) * facts[2]]
        inner = tf.slice(picture.rows, begin, extent)

        def with_edges() -> list[tf.Tensor]:
            columns = tf.split(_edge_columns(picture.edges, window, facts), 2, axis=1)
            return [tf.concat([columns[0][:, : 3 * first], inner, columns[1][:, : 3 * last]], axis=1)]

        [rows] = graphs.rare_branch(first + last > 0, with_edges, lambda: [inner])
        return [tf.reshape(rows, [height, width, facts[2]])]

    return graphs.rare_branch(tf.reduce_all(is_inside), from_memory, as_written)[0]


def _edge_columns(edges: tf.Tensor, window: tf.Tensor, facts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Return, in six numbers a row, the window's first and last pixels as they are at an edge."""
    top, left, height, width = tf.unstack(window)
    places = [(facts[1] + 1) // 2 + left // _BLOCK, (left + width - 1) // 2]
    stored, rows = tf.cast(tf.gather(edges, places, axis=1), tf.int32), tf.range(top, top + height)
    nearest = tf.clip_by_value(rows + (rows % 2 * 2 - 1) * facts[4], 0, facts[0] - 1)
    sixteenths = tf.gather(stored, rows) * _OWN_ROW + tf.gather(stored, nearest) * _NEXT_ROW + _ROUNDING
    colours = tf.reshape(tf.bitwise.right_shift(sixteenths, 4), [-1, 3]) @ _TO_RGB + _TO_RGB_OFFSET
    levels = tf.clip_by_value(tf.bitwise.right_shift(colours, 16), 0, 255)
    return tf.reshape(tf.cast(levels, tf.uint8), [-1, 6])
