"""Decode a window of a JPEG to the very pixels, and with the very errors, that decoding all of it gives.

The decoder stops reading below the window, so it would not notice that a file is damaged there. It
also smooths an incomplete progressive file in another way. Only files whose markers show none of
that are decoded in part; all others, and files in other formats, are decoded whole as before.
"""

from collections.abc import Sequence

import tensorflow as tf

from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.ir.ops import Op

# Colour is interpolated from neighbouring pixels, which are missing at the edge of what is decoded.
_MARGIN = 2
_START_OF_SCAN, _END_OF_IMAGE, _FIRST_RESTART = 0xDA, 0xD9, 0xD0
# The header of a scan with 1, 3 or 4 components that holds all 64 coefficients in full. \C is any byte.
_SEQUENTIAL = r"\C\x00(\x08\x01\C{2}|\x0c\x03\C{6}|\x0e\x04\C{8})\x00\x3f\x00\C*"
_SETTINGS = ("channels", "dct_method", "try_recover_truncated", "acceptable_fraction")


def is_plain_jpeg(contents: tf.Tensor) -> tf.Tensor:
    """Return whether each scan, a thumbnail's too, is sequential and runs unbroken to an end marker."""
    pieces = tf.raw_ops.StringSplit(input=tf.reshape(contents, [1]), delimiter=b"\xff").values
    codes = tf.reshape(tf.io.decode_raw(pieces, tf.uint8, fixed_length=1), [-1])
    # Inside a scan, 0xFF is followed only by 0 or by one of the eight restart codes.
    places = tf.reshape(tf.where((codes != 0) & (codes // 8 != _FIRST_RESTART // 8)), [-1])
    markers = tf.gather(codes, places)
    following = tf.pad(markers, [[0, 1]])[1:]
    sequential = tf.strings.regex_full_match(tf.gather(pieces, places), _SEQUENTIAL)
    unbroken = tf.reduce_all((markers != _START_OF_SCAN) | (sequential & (following == _END_OF_IMAGE)))
    return unbroken & (tf.strings.substr(contents, 0, 3) == b"\xff\xd8\xff")


def opened(decode: Op, contents: tf.Tensor) -> list[tf.Tensor]:
    """Return whether the file is plain, its shape once decoded, and the whole image if it is not plain."""

    def from_header() -> tuple[tf.Tensor, tf.Tensor]:
        height, width, stored = tf.unstack(tf.io.extract_jpeg_shape(contents))
        channels = decode.attr("channels") or tf.minimum(stored, 3)
        return tf.stack([height, width, channels]), tf.zeros([0, 0, 0], tf.uint8)

    def from_pixels() -> tuple[tf.Tensor, tf.Tensor]:
        [image] = emit(decode, [contents])[1]
        return tf.ensure_shape(tf.shape(image), [3]), image

    plain = is_plain_jpeg(contents)
    return [plain, *tf.cond(plain, from_header, from_pixels)]


def window(
    decode: Op, contents: tf.Tensor, state: Sequence[tf.Tensor], begin: tf.Tensor, size: tf.Tensor
) -> tf.Tensor:
    """Return a slice of the decoded image, given the `state` that `opened` returned."""
    plain, shape, whole = state

    def in_part() -> tf.Tensor:
        # What is decoded is never empty nor outside the image. A bad window then fails in the slice.
        limit, start, extent = tf.cast(shape[:2], begin.dtype), begin[:2], size[:2]
        first = tf.minimum(tf.maximum(start - _MARGIN, 0), limit - 1)
        last = tf.where(extent < 0, limit, tf.minimum(start + extent + _MARGIN, limit))
        box = tf.cast(tf.concat([first, tf.maximum(last - first, 1)], 0), tf.int32)
        settings = {name: decode.attr(name) for name in _SETTINGS if name in decode.attrs}
        part = tf.raw_ops.DecodeAndCropJpeg(contents=contents, crop_window=box, **settings)
        return _slice_by_rows(part, begin - tf.pad(first, [[0, 1]]), size)

    return tf.cond(plain, in_part, lambda: tf.slice(whole, begin, size))


def _slice_by_rows(image: tf.Tensor, begin: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Return `tf.slice` of an image by way of a matrix, out of which whole rows are copied at once."""
    height, _, channels = tf.unstack(tf.shape(image, tf.int64))
    (top, left, first), (rows, columns, count) = (tf.unstack(tf.cast(v, tf.int64)) for v in (begin, size))
    width = tf.where(columns < 0, columns, columns * channels)
    flat = tf.slice(tf.reshape(image, [height, -1]), [top, left * channels], [rows, width])
    rows, width = tf.unstack(tf.shape(flat, tf.int64))
    return tf.slice(tf.reshape(flat, [rows, width // channels, channels]), [0, 0, first], [-1, -1, count])
