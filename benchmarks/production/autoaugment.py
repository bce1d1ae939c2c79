"""AutoAugment (Cubuk et al., 2018) for CIFAR, in the older manner: a `tf.cond` for each of 25 sub-policies.

A sub-policy is two ops, each applied with a probability of its own. Cutout follows.
"""

import numpy as np
import tensorflow as tf

from benchmarks.production import data
from benchmarks.production.randaugment import MOST_LEVEL, cutout, operations

SIDE, BATCH, EXAMPLES = 32, 128, 8192
MEAN, DEVIATION = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
# The policy that the paper found on reduced CIFAR-10: each op with its probability and its level.
POLICY = """
    Invert 0.1 7 Contrast 0.2 6, Rotate 0.7 2 TranslateX 0.3 9, Sharpness 0.8 1 Sharpness 0.9 3,
    ShearY 0.5 8 TranslateY 0.7 9, AutoContrast 0.5 8 Equalize 0.9 2, ShearY 0.2 7 Posterize 0.3 7,
    Color 0.4 3 Brightness 0.6 7, Sharpness 0.3 9 Brightness 0.7 9, Equalize 0.6 5 Equalize 0.5 1,
    Contrast 0.6 7 Sharpness 0.6 5, Color 0.7 7 TranslateX 0.5 8, Equalize 0.3 7 AutoContrast 0.4 8,
    TranslateY 0.4 3 Sharpness 0.2 6, Brightness 0.9 6 Color 0.2 8, Solarize 0.5 2 Invert 0.0 3,
    Equalize 0.2 0 AutoContrast 0.6 0, Equalize 0.2 8 Equalize 0.6 4, Color 0.9 9 Equalize 0.6 6,
    AutoContrast 0.8 4 Solarize 0.2 8, Brightness 0.1 3 Color 0.7 0, Solarize 0.4 5 AutoContrast 0.9 3,
    TranslateY 0.9 9 TranslateY 0.7 9, AutoContrast 0.9 2 Solarize 0.8 3, Equalize 0.8 8 Invert 0.1 3,
    TranslateY 0.7 9 AutoContrast 0.9 1
"""
OPERATIONS = operations(most_shift=10.0, most_cutout=8)


def records():
    def examples():
        rng = np.random.default_rng(0)
        tiles = [
            np.asarray(picture.resize((SIDE * 8, SIDE * 8))) for picture in data.pictures(EXAMPLES // 64)
        ]
        for tile in tiles:
            for image in tile.reshape(8, SIDE, 8, SIDE, 3).swapaxes(1, 2).reshape(-1, SIDE, SIDE, 3):
                yield {"image": image.transpose(2, 0, 1).tobytes(), "label": rng.integers(10)}

    return data.records(f"cifar-{EXAMPLES}", examples, shards=4)


def with_probability(name, probability, level, image):
    applies = tf.cast(tf.floor(tf.random.uniform([], dtype=tf.float32) + probability), tf.bool)
    return tf.cond(applies, lambda: OPERATIONS[name](image, level / MOST_LEVEL), lambda: image)


def sub_policy(words, image):
    for name, probability, level in zip(words[::3], words[1::3], words[2::3], strict=True):
        image = with_probability(name, float(probability), int(level), image)
    return image


def distort(image):
    policies = [text.split() for text in POLICY.split(",")]
    chosen = tf.random.uniform([], maxval=len(policies), dtype=tf.int32)
    for number, words in enumerate(policies):
        image = tf.cond(
            tf.equal(number, chosen), lambda words=words, x=image: sub_policy(words, x), lambda x=image: x
        )
    return image


def parse(record):
    features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
    example = tf.io.parse_single_example(record, features)
    image = tf.io.decode_raw(example["image"], tf.uint8)
    image = tf.transpose(tf.reshape(image, [3, SIDE, SIDE]), [1, 2, 0])
    image = tf.image.random_crop(tf.image.resize_with_crop_or_pad(image, SIDE + 8, SIDE + 8), [SIDE, SIDE, 3])
    image = cutout(distort(tf.image.random_flip_left_right(image)), 8)
    image = (tf.image.convert_image_dtype(image, tf.float32) - MEAN) / DEVIATION
    return tf.reshape(image, [SIDE, SIDE, 3]), tf.cast(example["label"], tf.int32)


def build():
    examples = tf.data.TFRecordDataset(records(), num_parallel_reads=4).shuffle(4096)
    examples = examples.map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    return examples.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
