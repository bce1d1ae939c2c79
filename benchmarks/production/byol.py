"""BYOL's two views (Grill et al., "Bootstrap Your Own Latent"), with stateless seeds, at STL-10's size.

The pictures are decoded and in memory. The first view is always blurred; the second seldom is, and may be
solarized. Both are normalized by ImageNet's statistics.
"""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from benchmarks import files

COUNT, BATCH, SIDE, TAPS = 2048, 128, 96, 9
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Change = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


@functools.cache
def pictures() -> np.ndarray:
    return np.resize([np.asarray(p) for _, p in files.views(256, (SIDE, SIDE))], (COUNT, SIDE, SIDE, 3))


def maybe(change: Change, chance: float, image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    coin, seed = tf.unstack(tf.random.split(seed, 2))
    return tf.cond(tf.random.stateless_uniform([], coin) < chance, lambda: change(image, seed), lambda: image)


def resized_crop(image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    begin, size, _ = tf.image.stateless_sample_distorted_bounding_box(
        tf.shape(image),
        tf.zeros([0, 0, 4]),
        seed,
        min_object_covered=0,
        area_range=(0.08, 1.0),
        use_image_if_no_bounding_boxes=True,
    )
    crop = tf.slice(image, begin, size)
    crop.set_shape([None, None, 3])
    return tf.clip_by_value(tf.image.resize(crop, [SIDE, SIDE], "bicubic") / 255.0, 0.0, 1.0)


def jitter(image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    seeds = tf.random.split(seed, 4)
    image = tf.image.stateless_random_brightness(image, 0.4, seeds[0])
    image = tf.clip_by_value(tf.image.stateless_random_contrast(image, 0.6, 1.4, seeds[1]), 0.0, 1.0)
    image = tf.image.stateless_random_saturation(image, 0.8, 1.2, seeds[2])
    return tf.clip_by_value(tf.image.stateless_random_hue(image, 0.1, seeds[3]), 0.0, 1.0)


def grey(image: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    return tf.image.grayscale_to_rgb(tf.image.rgb_to_grayscale(image))


def blur(image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    sigma = tf.random.stateless_uniform([], seed, 0.1, 2.0)
    weights = tf.nn.softmax(-tf.square(tf.range(TAPS, dtype=tf.float32) - TAPS // 2) / (2 * sigma**2))
    kernel = tf.tile(tf.tensordot(weights, weights, 0)[:, :, None, None], [1, 1, 3, 1])
    padded = tf.pad(image, [[TAPS // 2] * 2, [TAPS // 2] * 2, [0, 0]], "REFLECT")
    return tf.nn.depthwise_conv2d(padded[None], kernel, [1, 1, 1, 1], "VALID")[0]


def solarize(image: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    return tf.where(image < 0.5, image, 1.0 - image)


def view(image: tf.Tensor, seed: tf.Tensor, blurred: float, solarized: float) -> tf.Tensor:
    seeds = tf.random.split(seed, 6)
    image = tf.image.stateless_random_flip_left_right(resized_crop(image, seeds[0]), seeds[1])
    steps = ((jitter, 0.8), (grey, 0.2), (blur, blurred), (solarize, solarized))
    for number, (change, chance) in enumerate(steps, start=2):
        image = maybe(change, chance, image, seeds[number]) if chance else image
    return (tf.clip_by_value(image, 0.0, 1.0) - MEAN) / DEVIATION


def two_views(example: dict[str, tf.Tensor], seed: tf.Tensor) -> dict[str, tf.Tensor]:
    first, second = tf.unstack(tf.random.split(seed, 2))
    return {
        "view1": view(example["image"], first, blurred=1.0, solarized=0.0),
        "view2": view(example["image"], second, blurred=0.1, solarized=0.2),
        "labels": tf.cast(example["label"], tf.int32),
    }


def build() -> tf.data.Dataset:
    examples = tf.data.Dataset.from_tensor_slices({"image": pictures(), "label": np.arange(COUNT) % 10})
    seeds = tf.data.Dataset.random(seed=1337, rerandomize_each_iteration=True).batch(2, drop_remainder=True)
    dataset = tf.data.Dataset.zip(examples.shuffle(10 * BATCH, seed=0), seeds)
    dataset = dataset.map(two_views, tf.data.AUTOTUNE)
    return dataset.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
