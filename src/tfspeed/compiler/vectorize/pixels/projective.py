"""Warp images by projective transforms. The kernel works out each place again for each channel."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.vectorize.pixels import form
from tfspeed.compiler.vectorize.pixels.form import Form, Rounded, Use

_TYPES = (tf.uint8, tf.int32, tf.float32)
_MOST_CHANNELS, _FEWEST_PIXELS = 8, 1 << 12
# Within these, every place is finite, and whole numbers up to twice its size are exact in a float32.
_LEAST_DIVISOR, _LARGEST_DIVIDEND = 2.0**-4, 2.0**18
_MOST_INDICES = 1 << 24  # that a float32 can count
_MARGIN = 2  # of the filler around an image, so that all four neighbours of a place can lie in it


def _reflected(place: tf.Tensor, length: int, hidden: Callable[[int], tf.Tensor]) -> tf.Tensor:
    period = 2 * length
    whole = period * tf.floor(tf.abs(place) / hidden(period))
    below, above = place + whole, place - whole
    below = tf.where(below < -length, below + period, -below - 1)
    above = tf.where(above >= length, (period - above) - 1, above)
    return tf.where(place < 0, below, tf.where(place > length - 1, above, place))


def _wrapped(place: tf.Tensor, length: int, hidden: Callable[[int], tf.Tensor]) -> tf.Tensor:
    times = tf.floor(tf.abs(place) / hidden(length - 1))
    below, above = place + length * (times + 1), place - length * times
    return tf.where(place < 0, below, tf.where(place > length - 1, above, place))


_INTO_THE_IMAGE: Mapping[bytes, Callable[..., tf.Tensor]] = {
    b"REFLECT": _reflected,
    b"WRAP": _wrapped,
    b"NEAREST": lambda place, *_: place,
}


@dataclass(frozen=True)
class _Warp(Form):
    """Takes images, a transform for each, and the filler as a float."""

    shape: tuple[int, ...]
    dtype: tf.DType
    size: tuple[int, ...]  # of a result
    interpolation: bytes
    fill_mode: bytes

    def compute(self, rounded: Rounded, *operands: tf.Tensor) -> list[tf.Tensor]:
        images, transforms, filler = operands
        count, height, width, channels = self.shape
        x, y, ones = self._places(rounded, transforms)
        margins = [[0, 0], [_MARGIN] * 2, [_MARGIN] * 2, [0, 0]]
        framed = tf.pad(images, margins, constant_values=tf.cast(filler, self.dtype))
        pixels, (_, rows, columns, _) = tf.reshape(framed, [-1, channels]), framed.shape

        # XLA fills a plane in vector registers, but what it fuses into a gather it does number by number.
        # It keeps a quotient in a plane of its own if that has a second use, as the flag gives these.
        left, top = (_nearest(p) if self.interpolation == b"NEAREST" else tf.floor(p) for p in (x, y))
        column, row = (
            tf.clip_by_value(p, -_MARGIN, end) + _MARGIN for p, end in ((left, width), (top, height))
        )
        index = ((row + np.arange(count, dtype="float32")[:, None, None] * rows) * columns + column) / ones
        holds = self._is_moderate(transforms, filler) & (index[0, 0, 0] >= 0)

        def read(offset: int) -> tf.Tensor:
            return tf.gather(pixels, tf.cast(index, tf.int32) + offset)

        if self.interpolation == b"NEAREST":
            result = read(0)
        else:
            x, y = (x, y) if self.fill_mode == b"CONSTANT" else (x / ones, y / ones)

            def between(first: tf.Tensor, second: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
                start = tf.floor(place := place[..., tf.newaxis])
                return rounded(((start + 1) - place) * first) + rounded((place - start) * second)

            corners = [tf.cast(read(offset), tf.float32) for offset in (0, 1, columns, columns + 1)]
            upper, lower = (between(corners[first], corners[first + 1], x) for first in (0, 2))
            result = between(upper, lower, y)
        return [tf.cast(result, self.dtype), holds]

    def _places(self, rounded: Rounded, transforms: tf.Tensor) -> Iterator[tf.Tensor]:
        """Yield the column and the row that each pixel of the results is read from, and a plane of ones."""
        entries = [transforms[:, number, tf.newaxis, tf.newaxis] for number in range(8)]
        ys, xs = np.arange(self.size[0], dtype="float32")[:, None], np.arange(self.size[1], dtype="float32")

        def linear(across: tf.Tensor, down: tf.Tensor, offset: Any) -> tf.Tensor:
            return rounded(rounded(across * xs) + rounded(down * ys)) + offset

        divisor = linear(entries[6], entries[7], 1.0)

        def hidden(number: int) -> tf.Tensor:
            # XLA would multiply by the reciprocal of a divisor that it knows to be the same throughout.
            return tf.where(divisor > 0, float(number), divisor)

        for first, length in ((0, self.shape[2]), (3, self.shape[1])):
            place = linear(*entries[first : first + 3]) / divisor
            if self.fill_mode in _INTO_THE_IMAGE:
                place = _INTO_THE_IMAGE[self.fill_mode](place, length, hidden)
                place = tf.where(place < 0, 0.0, tf.where(place > length - 1, length - 1.0, place))
            yield place
        yield hidden(1)

    def _is_moderate(self, transforms: tf.Tensor, filler: tf.Tensor) -> tf.Tensor:
        reach = np.array([self.size[1], self.size[0], 1], "float32")
        dividends = tf.reduce_sum(tf.abs(tf.reshape(transforms[:, :6], [-1, 2, 3])) * reach, -1)
        tilts = transforms[:, 6:] * reach[:2]
        divisors = 1 + tf.reduce_sum(tf.where(tilts > 0, 0.0, tilts), -1)
        moderate = (dividends < _LARGEST_DIVIDEND) & (tf.abs(tilts) < _LARGEST_DIVIDEND)
        holds = tf.reduce_all(moderate) & tf.reduce_all(divisors > _LEAST_DIVISOR)
        # Processors differ on a float that does not fit an integer type.
        return (
            holds
            if self.dtype.is_floating
            else holds & (filler >= self.dtype.min) & (filler < self.dtype.max + 1.0)
        )

    def kernel(self, *operands: tf.Tensor) -> tf.Tensor:
        images, transforms, filler = operands
        return tf.raw_ops.ImageProjectiveTransformV3(
            images=images,
            transforms=transforms,
            output_shape=self.size,
            fill_value=filler,
            interpolation=self.interpolation,
            fill_mode=self.fill_mode,
        )

    def samples(self, rng: np.random.Generator) -> Iterator[Sequence[Any]]:
        count, side = self.shape[0], max(self.size)
        if self.dtype.is_floating:
            images = form.odd_numbers(rng, self.shape, 0.02)
        else:
            images = rng.integers(0, 256, self.shape, self.dtype.name)
        spread = np.array([1, 1, side, 1, 1, side, 0.2 / side, 0.2 / side])
        ties = np.tile([0.5, 0, -side / 4 // 1, 0, 1, -2.5, 0, 0], (count, 1))
        for transforms in (*(rng.uniform(-1, 1, (count, 8)) * spread * times for times in (0.7, 2)), ties):
            yield images, np.float32(transforms), np.float32(7.5)


def _nearest(place: tf.Tensor) -> tf.Tensor:
    """Round halves away from zero."""
    size = tf.abs(place)
    whole = tf.floor(size) + tf.cast(size - tf.floor(size) >= 0.5, tf.float32)
    return tf.where(place < 0, -whole, whole)


def warped(use: Use, *operands: tf.Tensor) -> tf.Tensor | None:
    """Return the result of a projective transform by its form, if it has one."""
    op, (images, transforms) = use.op, operands[:2]
    size, filler = op.inputs[2].constant, operands[3] if len(operands) > 3 else tf.constant(0.0)
    if images.shape.rank != 4 or not images.shape[1:].is_fully_defined() or images.dtype not in _TYPES:
        return None
    if size is None or size.shape != (2,) or transforms.shape[1:] != [8] or filler.shape != []:
        return None
    (count, height, width, channels), interpolation = images.shape, op.attr("interpolation")
    if min(height, width, *size) < 2 or not 0 < channels <= _MOST_CHANNELS:
        return None
    # A blend of large integers may not fit their type.
    if interpolation != b"NEAREST" and (interpolation != b"BILINEAR" or images.dtype == tf.int32):
        return None
    # The form copies the whole image, which a small result would not repay.
    if (pixels := math.prod(size.tolist())) * 16 < height * width:
        return None
    rows, fill_mode = (
        form.rows_in_a_chunk(count or use.batch, pixels, _FEWEST_PIXELS),
        op.attr("fill_mode", b"CONSTANT"),
    )
    if not 0 < rows * (height + 2 * _MARGIN) * (width + 2 * _MARGIN) < _MOST_INDICES:
        return None
    if count is not None and transforms.shape[0] not in (None, 1, count):
        return None
    shape = (rows, height, width, channels)
    compiled = form.checked(_Warp(shape, images.dtype, tuple(size.tolist()), interpolation, fill_mode))
    if compiled is None:
        return None
    # This fails as the kernel does, unless there is one transform or one for each image.
    each = tf.broadcast_to(transforms, [count or tf.shape(images)[0], 8])
    return form.or_else(form.in_chunks(compiled, rows, [images, each], [filler]), use)
