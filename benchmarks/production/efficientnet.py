"""EfficientNet's ImageNet input (Tan and Le, 2019), with mixup (Zhang et al., 2018) and stateless draws.

A crop that could not be drawn falls back to the central one, which is also what evaluation uses.
"""

import functools

import tensorflow as tf

from benchmarks.production import data

SIDE, PADDING, BATCH, CLASSES = 224, 32, 64, 1000
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MIXUP_ALPHA, SMOOTHING = 0.2, 0.1
SCHEMA = {
    "image/encoded": tf.io.FixedLenFeature((), tf.string, ""),
    "image/class/label": tf.io.FixedLenFeature([], tf.int64, -1),
}


def decode_window(jpeg, window):
    return tf.image.decode_and_crop_jpeg(jpeg, window, channels=3, dct_method="INTEGER_ACCURATE")


def resize(image):
    return tf.image.resize([image], [SIDE, SIDE], method="bicubic")[0]


def central_crop(jpeg):
    shape = tf.image.extract_jpeg_shape(jpeg)
    height, width = shape[0], shape[1]
    side = tf.cast(SIDE / (SIDE + PADDING) * tf.cast(tf.minimum(height, width), tf.float32), tf.int32)
    window = tf.stack([(height - side + 1) // 2, (width - side + 1) // 2, side, side])
    return resize(decode_window(jpeg, window))


def random_crop(jpeg, seed):
    shape = tf.image.extract_jpeg_shape(jpeg)
    begin, size, _ = tf.image.stateless_sample_distorted_bounding_box(
        shape,
        tf.constant([0.0, 0.0, 1.0, 1.0], shape=[1, 1, 4]),
        seed,
        min_object_covered=0.1,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1.0),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    image = decode_window(jpeg, tf.concat([begin[:2], size[:2]], 0))
    is_whole = tf.reduce_sum(tf.cast(tf.equal(shape, tf.shape(image)), tf.int32)) >= 3
    return tf.cond(is_whole, lambda: central_crop(jpeg), lambda: resize(image))


def example(record, seed=None):
    features = tf.io.parse_single_example(record, SCHEMA)
    jpeg = tf.reshape(features["image/encoded"], [])
    if seed is None:
        image = central_crop(jpeg)
    else:
        crop_seed, flip_seed = tf.unstack(tf.random.experimental.stateless_split(seed, 2))
        image = tf.image.stateless_random_flip_left_right(random_crop(jpeg, crop_seed), flip_seed)
    image = tf.reshape(image, [SIDE, SIDE, 3])
    image -= tf.constant(MEAN, shape=[1, 1, 3]) * 255
    image /= tf.constant(DEVIATION, shape=[1, 1, 3]) * 255
    label = tf.cast(features["image/class/label"], tf.int32) - 1
    return image, tf.one_hot(label, CLASSES) * (1 - SMOOTHING) + SMOOTHING / CLASSES


def mixup(images, labels):
    first, second = (tf.random.gamma([BATCH, 1], MIXUP_ALPHA) for _ in range(2))
    weight = tf.math.divide_no_nan(first, first + second)
    weight = tf.maximum(weight, 1 - weight)
    for_images = tf.reshape(weight, [BATCH, 1, 1, 1])
    return images * for_images + images[::-1] * (1 - for_images), labels * weight + labels[::-1] * (
        1 - weight
    )


def build(is_training: bool = True) -> tf.data.Dataset:
    shards = tf.data.Dataset.list_files(data.imagenet_records(), shuffle=is_training)
    read = functools.partial(tf.data.TFRecordDataset, buffer_size=8 << 20)
    dataset = shards.interleave(read, cycle_length=8, num_parallel_calls=tf.data.AUTOTUNE)
    if is_training:
        seeds = tf.data.Dataset.random(seed=0, rerandomize_each_iteration=True).batch(2)
        dataset = tf.data.Dataset.zip(dataset.shuffle(1024), seeds)
    dataset = dataset.map(example, num_parallel_calls=tf.data.AUTOTUNE).batch(BATCH, drop_remainder=True)
    if is_training:
        dataset = dataset.map(mixup, num_parallel_calls=tf.data.AUTOTUNE)
    options = tf.data.Options()
    options.threading.private_threadpool_size = 48
    options.threading.max_intra_op_parallelism = 1
    return dataset.prefetch(tf.data.AUTOTUNE).with_options(options)
