"""SimCLR's pretraining input for ImageNet (Chen et al., "A Simple Framework for Contrastive Learning").

Each of two views is a distorted crop, resized bicubically and flipped. With some probability each, its
colours are jittered in a random order, it turns grey, and it is blurred with a drawn sigma.
"""

from collections.abc import Callable

import tensorflow as tf

from benchmarks.production import data

COUNT, BATCH, SIDE, STRENGTH, CLASSES = 384, 32, 224, 1.0, 1000
FEATURES = {
    "image/encoded": tf.io.FixedLenFeature((), tf.string),
    "image/class/label": tf.io.FixedLenFeature((), tf.int64),
}


def sometimes(change: Callable[[tf.Tensor], tf.Tensor], chance: float, image: tf.Tensor) -> tf.Tensor:
    drawn = tf.random.uniform([], minval=0, maxval=1, dtype=tf.float32)
    return tf.cond(tf.less(drawn, tf.cast(chance, tf.float32)), lambda: change(image), lambda: image)


def crop_and_resize(image: tf.Tensor) -> tf.Tensor:
    begin, size, _ = tf.image.sample_distorted_bounding_box(
        tf.shape(image),
        tf.constant([0.0, 0.0, 1.0, 1.0], shape=[1, 1, 4]),
        min_object_covered=0.1,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1.0),
        max_attempts=100,
        use_image_if_no_bounding_boxes=True,
    )
    (top, left, _), (height, width, _) = tf.unstack(begin), tf.unstack(size)
    crop = tf.image.crop_to_bounding_box(image, top, left, height, width)
    return tf.image.resize([crop], [SIDE, SIDE], method=tf.image.ResizeMethod.BICUBIC)[0]


def jitter_once(which: tf.Tensor, image: tf.Tensor) -> tf.Tensor:
    low, high = 1 - 0.8 * STRENGTH, 1 + 0.8 * STRENGTH

    def brightness_or_contrast() -> tf.Tensor:
        return tf.cond(
            tf.less(which, 1),
            lambda: image * tf.random.uniform([], tf.maximum(low, 0), high),
            lambda: tf.image.random_contrast(image, low, high),
        )

    def saturation_or_hue() -> tf.Tensor:
        return tf.cond(
            tf.less(which, 3),
            lambda: tf.image.random_saturation(image, low, high),
            lambda: tf.image.random_hue(image, 0.2 * STRENGTH),
        )

    return tf.cond(tf.less(which, 2), brightness_or_contrast, saturation_or_hue)


def jitter(image: tf.Tensor) -> tf.Tensor:
    order = tf.random.shuffle(tf.range(4))
    for step in range(4):
        image = tf.clip_by_value(jitter_once(order[step], image), 0.0, 1.0)
    return image


def grey(image: tf.Tensor) -> tf.Tensor:
    return tf.tile(tf.image.rgb_to_grayscale(image), [1, 1, 3])


def blur(image: tf.Tensor) -> tf.Tensor:
    sigma = tf.random.uniform([], 0.1, 2.0, dtype=tf.float32)
    radius = tf.cast(SIDE // 10 / 2, tf.int32)
    size = radius * 2 + 1
    offsets = tf.cast(tf.range(-radius, radius + 1), tf.float32)
    weights = tf.exp(-tf.pow(offsets, 2.0) / (2.0 * tf.pow(sigma, 2.0)))
    weights /= tf.reduce_sum(weights)
    channels = tf.shape(image)[-1]
    blurred = tf.expand_dims(image, axis=0)
    for shape in ([1, size, 1, 1], [size, 1, 1, 1]):
        kernel = tf.tile(tf.reshape(weights, shape), [1, 1, channels, 1])
        blurred = tf.nn.depthwise_conv2d(blurred, kernel, strides=[1, 1, 1, 1], padding="SAME")
    return tf.squeeze(blurred, axis=0)


def view(image: tf.Tensor) -> tf.Tensor:
    image = tf.image.convert_image_dtype(image, tf.float32)
    image = tf.image.random_flip_left_right(sometimes(crop_and_resize, 1.0, image))
    image = sometimes(lambda x: sometimes(grey, 0.2, sometimes(jitter, 0.8, x)), 1.0, image)
    image = sometimes(blur, 0.5, tf.reshape(image, [SIDE, SIDE, 3]))
    return tf.clip_by_value(image, 0.0, 1.0)


def decode(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    parsed = tf.io.parse_single_example(record, FEATURES)
    image = tf.io.decode_image(parsed["image/encoded"], channels=3, expand_animations=False)
    image.set_shape([None, None, 3])
    return image, parsed["image/class/label"] - 1


def two_views(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.concat([view(image) for _ in range(2)], -1), tf.one_hot(label, CLASSES)


def build() -> tf.data.Dataset:
    shards = tf.data.Dataset.from_tensor_slices(data.imagenet_records(COUNT)).shuffle(8)
    records = shards.interleave(tf.data.TFRecordDataset, cycle_length=8, num_parallel_calls=tf.data.AUTOTUNE)
    options = tf.data.Options()
    options.deterministic, options.experimental_slack = False, True
    dataset = records.map(decode, tf.data.AUTOTUNE).with_options(options).shuffle(BATCH * 4)
    dataset = dataset.map(two_views, tf.data.AUTOTUNE)
    return dataset.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
