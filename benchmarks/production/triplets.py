"""Triplets for metric learning, in the manner of FaceNet (Schroff et al., 2015) with random negatives.

Each anchor gets another picture of its identity and one of any other, drawn anew in each epoch from stateless
seeds. All three are read from their files, resized, cropped, flipped and whitened.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks import files
from benchmarks.production import data

IDENTITIES, EACH, BATCH = 48, 8, 32
RESIZED, SIDE = 182, 160


def pictures() -> list[list[str]]:
    def fill(folder: Path) -> None:
        for number, (jpeg, _) in enumerate(data.jpegs(IDENTITIES * EACH)):
            (folder / f"id{number // EACH:03}").mkdir(exist_ok=True)
            (folder / f"id{number // EACH:03}" / f"{number % EACH}.jpg").write_bytes(jpeg)

    folder = files.built(f"identities-{IDENTITIES}", fill)
    return [sorted(map(str, identity.iterdir())) for identity in sorted(folder.iterdir())]


def load(path, seed):
    crop_seed, flip_seed, light_seed = tf.unstack(tf.random.split(seed, 3))
    image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
    image = tf.image.resize(image, [RESIZED, RESIZED], antialias=True)
    image = tf.image.stateless_random_crop(image, [SIDE, SIDE, 3], crop_seed)
    image = tf.image.stateless_random_flip_left_right(image, flip_seed)
    image = tf.image.stateless_random_brightness(image, 32.0, light_seed)
    return tf.image.per_image_standardization(image)


def build() -> tf.data.Dataset:
    groups = pictures()
    paths = tf.constant([path for group in groups for path in group])
    sizes = tf.constant([len(group) for group in groups])
    firsts = tf.cumsum(sizes, exclusive=True)

    def other_than(own, count, seed):
        return (own + tf.random.stateless_uniform([], seed, 1, count, tf.int32)) % count

    def sample(anchor, seed):
        row, identity = anchor
        seeds = tf.random.split(seed, 4)
        positive = firsts[identity] + other_than(row - firsts[identity], sizes[identity], seeds[0])
        stranger = other_than(identity, len(groups), seeds[1])
        negative = firsts[stranger] + tf.random.stateless_uniform([], seeds[2], 0, sizes[stranger], tf.int32)
        return {"anchor": paths[row], "positive": paths[positive], "negative": paths[negative]}, seeds[3]

    def load_triplet(names, seed):
        seeds = tf.unstack(tf.random.split(seed, len(names)))
        return {role: load(names[role], each) for role, each in zip(sorted(names), seeds, strict=True)}

    identities = np.repeat(np.arange(len(groups), dtype="int32"), sizes)
    anchors = tf.data.Dataset.from_tensor_slices((tf.range(len(identities)), identities))
    seeds = tf.data.Dataset.random(rerandomize_each_iteration=True).batch(2, drop_remainder=True)
    dataset = tf.data.Dataset.zip(anchors.shuffle(len(identities)), seeds).map(sample)
    dataset = dataset.map(load_triplet, num_parallel_calls=tf.data.AUTOTUNE)
    return dataset.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
