"""Convert and adjust colours for many pixels at once. The kernels branch at each pixel, and often mispredict.

A minimum or a maximum is written as the kernel's comparison, which settles where NaN and -0 end up.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.vectorize.pixels import form
from tfspeed.compiler.vectorize.pixels.form import Form, Rounded, Use
from tfspeed.internals.graph import graphs

Planes = Sequence[tf.Tensor]
_FEWEST_PIXELS = 1 << 14
_CUT_PIXELS = (
    7 << 13
)  # An image of unknown size is cut into pieces of so many, unless it would fill too little of one.
# Its hue is so little below zero that adding 1 gives 1.
_ALMOST_RED = (1.0, 0.0, 1e-9)


def _larger(first: Any, second: Any) -> tf.Tensor:
    return tf.where(first < second, second, first)


def _smaller(first: Any, second: Any) -> tf.Tensor:
    return tf.where(second < first, second, first)


def _by_sixth(sixths: tf.Tensor, choices: Sequence[Any]) -> tf.Tensor:
    """Return the choice for the whole part of `sixths`. The last one also serves beyond it, and for NaN."""
    chosen = choices[-1]
    for sixth in reversed(range(len(choices) - 1)):
        if choices[sixth] is not choices[sixth + 1]:
            chosen = tf.where(sixths < sixth + 1, choices[sixth], chosen)
    return chosen


def _round_the_wheel(sixths: tf.Tensor, high: Any, middle: Any, low: Any, *beyond: Any) -> Planes:
    red = [high, middle, low, low, middle, high]
    return [_by_sixth(sixths, [*red[-turn:], *red[:-turn], *beyond]) for turn in (0, 2, 4)]


def _hue(rounded: Rounded, planes: Planes, delta: tf.Tensor) -> Planes:
    red, green, blue = planes
    rising = red < green
    lesser, greater = tf.where(rising, red, green), tf.where(rising, green, red)
    below, above = blue < lesser, blue > greater
    low, high = tf.where(below, blue, lesser), tf.where(above, blue, greater)
    middle = tf.where(below, lesser, tf.where(above, greater, blue))
    sixth = tf.where(below, tf.where(rising, 1, 0), tf.where(rising, 2, 5))
    sixth = tf.where(above, tf.where(rising, 3, 4), sixth)
    part = (middle - low) / (high - low)
    hue = tf.cast(sixth, tf.float32) + tf.where(tf.equal(sixth & 1, 0), part, 1 - part)
    hue = tf.where(tf.equal(high, low), 0.0, hue) + rounded(delta * 6)
    hue = tf.where(hue < 0, hue + 6, hue)
    for _ in range(2):
        hue = tf.where(hue >= 6, hue - 6, hue)
    part = hue - tf.floor(hue)
    part = tf.where(tf.equal(tf.cast(hue, tf.int32) & 1, 0), part, 1 - part)
    return _round_the_wheel(hue, high, low + rounded(part * (high - low)), low)


def _saturation(rounded: Rounded, planes: Planes, scale: tf.Tensor) -> Planes:
    red, green, blue = planes
    value = _larger(red, _larger(green, blue))
    spread = value - _smaller(red, _smaller(green, blue))
    is_red, is_green = tf.equal(red, value), tf.equal(green, value)
    difference = tf.where(is_red, green - blue, tf.where(is_green, blue - red, red - green))
    hue = rounded(rounded(1 / rounded(6 * spread)) * difference)
    start = tf.where(is_green, tf.constant(2 / 6, tf.float64), tf.constant(4 / 6, tf.float64))
    hue = tf.where(is_red, hue, tf.cast(tf.cast(hue, tf.float64) + start, tf.float32))
    hue = tf.where(spread <= 0, 0.0, hue)
    hue = tf.where(hue < 0, hue + 1, hue)
    if not _turns_a_full_circle_grey():
        hue = tf.where(hue >= 1, 0.0, hue)
    saturation = _smaller(1.0, _larger(0.0, rounded(tf.where(value > 0, spread / value, 0.0) * scale)))
    chroma, sixths = rounded(saturation * value), rounded(hue * 6)
    within = sixths - 2 * tf.floor(sixths / 2)
    second = rounded(chroma * (1 - tf.abs(within - 1)))
    return [plane + (value - chroma) for plane in _round_the_wheel(sixths, chroma, second, 0.0, 0.0)]


def _turns_a_full_circle_grey() -> bool:
    """Return whether the kernel has that fault, as it has in some versions."""
    with tf.init_scope():
        return bool(tf.raw_ops.AdjustSaturation(images=[[_ALMOST_RED]], scale=1.0)[0, 0, 0] == 0)


def _to_hsv(rounded: Rounded, planes: Planes) -> Planes:
    red, green, blue = planes
    value = _larger(blue, _larger(green, red))
    spread = value - _smaller(blue, _smaller(green, red))
    is_red, is_green = tf.equal(red, value), tf.equal(green, value)
    difference = tf.where(is_red, green - blue, tf.where(is_green, blue - red, red - green))
    hue = rounded(rounded(rounded(1 / spread) * (1 / 6)) * difference)
    hue = tf.where(spread > 0, tf.where(is_red, hue, hue + tf.where(is_green, 2 / 6, 4 / 6)), 0.0)
    return tf.where(hue < 0, hue + 1, hue), tf.where(value > 0, spread / value, 0.0), value


def _to_rgb(rounded: Rounded, planes: Planes) -> Planes:
    hue, saturation, value = planes
    sixths = rounded(hue * 6)
    ramps = (tf.abs(sixths - 3) - 1, 2 - tf.abs(sixths - 2), 2 - tf.abs(sixths - 4))
    shares = (_smaller(_larger(ramp, 0.0), 1.0) for ramp in ramps)
    return [(rounded(1 - saturation) + rounded(saturation * share)) * value for share in shares]


_ARITHMETIC: Mapping[str, Callable[..., Planes]] = {
    "AdjustHue": _hue,
    "AdjustSaturation": _saturation,
    "RGBToHSV": _to_hsv,
    "HSVToRGB": _to_rgb,
}
COLOUR_OPS = frozenset(_ARITHMETIC)


@dataclass(frozen=True)
class _ColourChange(Form):
    """Takes rows of pixels and, for an adjustment, the amount for each row."""

    op_type: str
    rows: int
    pixels: int

    def compute(self, rounded: Rounded, *operands: tf.Tensor) -> list[tf.Tensor]:
        images, *amounts = operands
        planes = [images[:, :, channel : channel + 1] for channel in range(3)]
        each = (tf.reshape(amount, [-1, 1, 1]) for amount in amounts)
        red, green, blue = _ARITHMETIC[self.op_type](rounded, planes, *each)
        # XLA computes such a choice in vector registers, and a stack number by number.
        result = tf.where(tf.range(3) < 1, red, tf.where(tf.range(3) < 2, green, blue))
        # The kernel goes round the wheel as often as it must.
        return [result, tf.reduce_all(tf.abs(amounts[0]) <= 1)] if self.op_type == "AdjustHue" else [result]

    def kernel(self, *operands: tf.Tensor) -> tf.Tensor:
        images, *amounts = operands
        op = getattr(tf.raw_ops, self.op_type)
        if not amounts:
            return op(images=images)
        name = "delta" if self.op_type == "AdjustHue" else "scale"
        parts = ((images[:-1], amounts[0][0]), (images[-1:], amounts[0][-1]))
        return tf.concat([op(images=part, **{name: amount}) for part, amount in parts], 0)

    def samples(self, rng: np.random.Generator) -> Iterator[Sequence[Any]]:
        shape = (self.rows, self.pixels, 3)
        coarse = rng.integers(0, 6, shape).astype("float32") / 5
        coarse[:, 0] = _ALMOST_RED
        # The hue's kernel flushes some subnormal numbers and not others. `numerics` knows of that.
        odd = form.odd_numbers(rng, shape, 0.7, subnormal=self.op_type != "AdjustHue")
        amounts = (-1, 0.37, -0.11, 1) if self.op_type == "AdjustHue" else (0.6, 1.7, -0.3, np.inf)
        for images, amount in zip((coarse, rng.random(shape, "float32"), odd, odd), amounts, strict=True):
            each = np.array([amount / 3] * (self.rows - 1) + [amount], "float32")
            yield (images, each) if self.op_type.startswith("Adjust") else (images,)


def changed_colours(use: Use, images: tf.Tensor, *amount: tf.Tensor) -> tf.Tensor | None:
    """Return the op's result by its form, if it has one. The amount is a scalar, or one for each image."""
    op, shape = use.op, images.shape
    if images.dtype != tf.float32 or (shape.rank or 0) < 3 or shape[-1] != 3:
        return None
    if any(value.dtype != tf.float32 or value.shape != [] for value in op.inputs[1:]):
        return None
    is_batch = shape.rank > 3 and shape[1:].is_fully_defined()
    is_cut = not (is_batch or shape.is_fully_defined())
    count = shape[0] if is_batch else None if is_cut else 1
    pixels = _CUT_PIXELS if is_cut else math.prod(shape[is_batch:-1])
    if not (size := form.rows_in_a_chunk(None if is_cut else count or use.batch, pixels, _FEWEST_PIXELS)):
        return None
    if (compiled := form.checked(_ColourChange(op.type, size, pixels))) is None:
        return None

    def by_form() -> list[tf.Tensor]:
        flat, numbers = tf.reshape(images, [-1]), tf.size(images)
        rows = tf.reshape(tf.pad(flat, [[0, -numbers % (3 * pixels)]]) if is_cut else flat, [-1, pixels, 3])
        amounts = (tf.broadcast_to(each, [count or tf.shape(rows)[0]]) for each in amount)
        result, *flags = form.in_chunks(compiled, size, [rows, *amounts])
        result = tf.reshape(result, [-1])[:numbers] if is_cut else result
        return [form.or_else([tf.reshape(result, tf.shape(images)), *flags], use)]

    if not is_cut:
        return by_form()[0]
    return graphs.rare_branch(tf.size(images) > 2 * pixels, by_form, use.otherwise)[0]
