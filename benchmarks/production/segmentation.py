"""DeepLab's training input (Chen et al., "Rethinking Atrous Convolution"), on records like PASCAL VOC's.

A picture and its mask are scaled by one random factor, padded with the mean pixel and the ignored label,
and then cropped and flipped together.
"""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from benchmarks.production import data

COUNT, BATCH, CROP, IGNORED = 256, 8, 513, 255
MEAN_PIXEL, SCALES = (127.5, 127.5, 127.5), (0.5, 2.0, 7)
FEATURES = {
    "image/encoded": tf.io.FixedLenFeature((), tf.string, ""),
    "image/segmentation/class/encoded": tf.io.FixedLenFeature((), tf.string, ""),
}
Pair = tuple[tf.Tensor, tf.Tensor]


def examples() -> Iterator[dict[str, Any]]:
    for picture in data.pictures(COUNT):
        regions = picture.convert("L").reduce(16).resize(picture.size).point(lambda level: level // 52)
        yield {
            "image/encoded": data.encoded(picture, quality=90),
            "image/segmentation/class/encoded": data.encoded(regions, "PNG"),
        }


def decoded(content: tf.Tensor, channels: int) -> tf.Tensor:
    return tf.cond(
        tf.io.is_jpeg(content),
        lambda: tf.io.decode_jpeg(content, channels),
        lambda: tf.io.decode_png(content, channels),
    )


def parse(record: tf.Tensor) -> Pair:
    parsed = tf.io.parse_single_example(record, FEATURES)
    return decoded(parsed["image/encoded"], 3), decoded(parsed["image/segmentation/class/encoded"], 1)


def scaled(image: tf.Tensor, mask: tf.Tensor) -> Pair:
    scale = tf.random.shuffle(tf.linspace(*SCALES))[0]
    size = tf.cast(tf.cast([tf.shape(image)[0], tf.shape(image)[1]], tf.float32) * scale, tf.int32)
    image = tf.raw_ops.ResizeBilinear(images=tf.expand_dims(image, 0), size=size, align_corners=True)
    mask = tf.raw_ops.ResizeNearestNeighbor(images=tf.expand_dims(mask, 0), size=size, align_corners=True)
    return tf.squeeze(image, [0]), tf.squeeze(mask, [0])


def padded(image: tf.Tensor, height: tf.Tensor, width: tf.Tensor, filler: Any) -> tf.Tensor:
    has_three_axes = tf.Assert(tf.equal(tf.rank(image), 3), ["Wrong rank of an image", tf.rank(image)])
    with tf.control_dependencies([has_three_axes]):
        image -= filler
    below, right = height - tf.shape(image)[0], width - tf.shape(image)[1]
    with tf.control_dependencies([tf.Assert((below >= 0) & (right >= 0), ["The target is too small"])]):
        margins = tf.stack([tf.stack([0, below]), tf.stack([0, right]), tf.stack([0, 0])])
    return tf.pad(image, margins) + filler


def cropped(image: tf.Tensor, top: tf.Tensor, left: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(image)
    size = tf.stack([CROP, CROP, shape[2]])
    with tf.control_dependencies([tf.Assert((shape[0] >= CROP) & (shape[1] >= CROP), ["Too large a crop"])]):
        return tf.reshape(tf.slice(image, tf.stack([top, left, 0]), size), size)


def preprocess(image: tf.Tensor, mask: tf.Tensor) -> dict[str, tf.Tensor]:
    image, mask = scaled(tf.cast(image, tf.float32), tf.cast(mask, tf.int32))
    image.set_shape([None, None, 3])
    height, width = (tf.shape(image)[axis] + tf.maximum(CROP - tf.shape(image)[axis], 0) for axis in (0, 1))
    image = padded(image, height, width, tf.reshape(MEAN_PIXEL, [1, 1, 3]))
    mask = padded(mask, height, width, IGNORED)
    top, left = (tf.random.uniform([], maxval=side - CROP + 1, dtype=tf.int32) for side in (height, width))
    image, mask = cropped(image, top, left), cropped(mask, top, left)
    image.set_shape([CROP, CROP, 3])
    mask.set_shape([CROP, CROP, 1])
    pair = [image, mask]
    image, mask = tf.cond(tf.random.uniform([]) <= 0.5, lambda: [tf.reverse(x, [1]) for x in pair], pair.copy)
    return {"image": image, "label": mask}


def build() -> tf.data.Dataset:
    records = tf.data.TFRecordDataset(data.records(f"masks-{COUNT}", examples), num_parallel_reads=4)
    dataset = records.map(parse, tf.data.AUTOTUNE).map(preprocess, tf.data.AUTOTUNE)
    return dataset.shuffle(100).batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
