"""Pipelines of the image ops that have faster forms, some of them in branches. They give each number's bits.

A form is compiled for each shape, so the seeds share a few.
"""

import functools
import random

import numpy as np
import tensorflow as tf

from support.oracle import as_written, noise
from support.pipelines import slices
from tfspeed.compiler.vectorize.pixels.form import odd_numbers

ROWS, SIZE = 7, (128, 130)
# The later examples go round the wheel, meet a horizon, and are left to the kernels.
AMOUNTS = np.float32([0.3, -0.7, 0, 1, -1e-9, -2.5, 40])


def hue(x, amount, dice):
    return tf.raw_ops.AdjustHue(images=x, delta=amount)


def saturation(x, amount, dice):
    return tf.raw_ops.AdjustSaturation(images=x, scale=amount + 1)


def through_hsv(x, amount, dice):
    return tf.image.hsv_to_rgb(tf.image.rgb_to_hsv(x) * amount)


def grey(x, amount, dice):
    return tf.tile(tf.image.rgb_to_grayscale(x), [1, 1, 3])


def blur(x, amount, dice):
    weights = tf.tile(noise(*dice.choice([(1, 33), (6, 6)]), 1, 1) / amount, [1, 1, 3, 1])
    return tf.nn.depthwise_conv2d(x[None], weights, [1] * 4, "SAME")[0]


def warp(x, amount, dice):
    change = noise(1, 8, seed=dice.randrange(99)) * np.float32([1, 1, 90, 1, 1, 90, 0.002, 0.002])
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=x[None],
        transforms=change * amount + [1, 0, 0, 0, 1, 0, 0, 0],
        output_shape=SIZE,
        fill_value=dice.choice([0.0, 0.5, np.nan]),
        interpolation=dice.choice(["NEAREST", "BILINEAR"]),
        fill_mode=dice.choice(["CONSTANT", "NEAREST", "REFLECT", "WRAP"]),
    )[0]


def cropped_and_resized(x, amount, dice):
    crop = x[tf.cast(amount * 3, tf.int32) :, : dice.randint(1, SIZE[1])]
    if dice.random() < 0.3:
        return tf.tile(tf.image.resize(crop[..., :1], SIZE, "nearest"), [1, 1, 3])
    return tf.image.resize(crop, SIZE, dice.choice(["bilinear", "bicubic", "lanczos3"]), antialias=True)


CHANGES = (hue, warp, saturation, blur, cropped_and_resized, through_hsv, grey)


def changed(x, number, amount, change, dice):
    """Apply the change to every example, or in one of the usual ways to some of them."""
    change = functools.partial(change, amount=amount, dice=dice)
    way = dice.choice(["always", "always", "where", "draw", "policy"])
    if way == "where":
        return tf.where(number % 3 > 0, change(x), x)
    if way == "draw":
        return tf.cond(tf.random.uniform([], seed=dice.randint(1, 2)) < 0.7, lambda: change(x), lambda: x)
    if way == "policy":
        for choice, branch in enumerate((change, tf.image.flip_up_down)):
            x = tf.cond(tf.equal(number % 2, choice), functools.partial(branch, x), lambda x=x: x)
        return x
    return change(x)


def pictures(rng, is_whole):
    """Noise, a flat picture, ties between channels, and then zeros, extremes and NaN if the type has them."""
    found = rng.integers(0, 256, (ROWS, *SIZE, 3), "uint8")
    found[1], found[3] = 255, found[3] // 86 * 86
    if is_whole:
        return found
    return np.concatenate([found[:4] / np.float32(255), odd_numbers(rng, found[4:].shape, 0.002)])


def pipeline(seed):
    dice = random.Random(seed)
    changes = [CHANGES[seed % len(CHANGES)], *dice.choices(CHANGES, k=dice.randint(0, 1))]
    rows = slices(pictures(np.random.default_rng(0), dice.random() < 0.4), np.arange(ROWS), AMOUNTS)

    @as_written
    def body(x, number, amount):
        x, own_dice = tf.cast(x, tf.float32), random.Random(seed)
        for change in changes:
            x = changed(x, number, amount, change, own_dice)
        return tf.bitcast(tf.where(tf.math.is_nan(x), np.nan, x), tf.int32)

    return rows.map(body).batch(3) if dice.random() < 0.6 else rows.map(body)
