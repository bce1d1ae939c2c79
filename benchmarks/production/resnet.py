"""ResNet-50's ImageNet input (He et al., 2016), with the random area and aspect of Szegedy et al., 2015.

As in the reference implementations, only the window that was drawn from a record's boxes is decoded.
"""

import tensorflow as tf

from benchmarks.production import data

SIDE, BATCH = 224, 128
CHANNEL_MEANS = (123.68, 116.78, 103.94)
BOX_SIDES = ("ymin", "xmin", "ymax", "xmax")


def parse(record):
    schema = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string, default_value=""),
        "image/class/label": tf.io.FixedLenFeature([], tf.int64, default_value=-1),
        "image/class/text": tf.io.FixedLenFeature([], tf.string, default_value=""),
        **{f"image/object/bbox/{side}": tf.io.VarLenFeature(tf.float32) for side in BOX_SIDES},
    }
    features = tf.io.parse_single_example(record, schema)
    sides = [tf.expand_dims(features[f"image/object/bbox/{side}"].values, 0) for side in BOX_SIDES]
    boxes = tf.transpose(tf.expand_dims(tf.concat(sides, 0), 0), [0, 2, 1])
    return features["image/encoded"], tf.cast(features["image/class/label"], tf.int32), boxes


def decode_crop_and_flip(jpeg, boxes):
    begin, size, _ = tf.image.sample_distorted_bounding_box(
        tf.image.extract_jpeg_shape(jpeg),
        bounding_boxes=boxes,
        min_object_covered=0.1,
        aspect_ratio_range=[0.75, 1.33],
        area_range=[0.05, 1.0],
        max_attempts=100,
        use_image_if_no_bounding_boxes=True,
    )
    top, left, _ = tf.unstack(begin)
    height, width, _ = tf.unstack(size)
    crop = tf.image.decode_and_crop_jpeg(jpeg, tf.stack([top, left, height, width]), channels=3)
    return tf.image.random_flip_left_right(crop)


def example(record):
    jpeg, label, boxes = parse(record)
    image = decode_crop_and_flip(jpeg, boxes)
    image = tf.compat.v1.image.resize(image, [SIDE, SIDE], align_corners=False)
    image.set_shape([SIDE, SIDE, 3])
    image = image - tf.broadcast_to(CHANNEL_MEANS, tf.shape(image))
    return tf.cast(image, tf.float32), tf.cast(tf.reshape(label, [1]) - 1, tf.float32)


def build() -> tf.data.Dataset:
    shards = data.imagenet_records(2048)
    dataset = tf.data.Dataset.from_tensor_slices(shards).shuffle(len(shards))
    dataset = dataset.interleave(
        tf.data.TFRecordDataset, cycle_length=10, num_parallel_calls=tf.data.AUTOTUNE
    )
    dataset = dataset.shuffle(10_000).map(example, num_parallel_calls=tf.data.AUTOTUNE)
    dataset = dataset.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
    options = tf.data.Options()
    options.experimental_slack = True
    options.deterministic = False
    options.threading.max_intra_op_parallelism = 1
    return dataset.with_options(options)
