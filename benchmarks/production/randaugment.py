"""RandAugment (Cubuk et al., 2019) for ImageNet: each picture gets two of sixteen ops, by `switch_case`.

Random erasing follows, and mixup on the batch. The ops work on 8-bit pictures, as Pillow's do.
"""

import math

import tensorflow as tf

from benchmarks.production import data

SIDE, BATCH, CLASSES = 224, 32, 1000
LAYERS, MAGNITUDE, MOST_LEVEL = 2, 9.0, 10.0
CROPS = {"aspect_ratio_range": (3 / 4, 4 / 3), "area_range": (0.08, 1.0), "max_attempts": 10}
GREY = [128] * 3
MEAN, DEVIATION = (0.485 * 255, 0.456 * 255, 0.406 * 255), (0.229 * 255, 0.224 * 255, 0.225 * 255)


def blend(first, second, factor):
    if factor == 0.0:
        return tf.convert_to_tensor(first)
    if factor == 1.0:
        return tf.convert_to_tensor(second)
    first, second = tf.cast(first, tf.float32), tf.cast(second, tf.float32)
    mixed = first + factor * (second - first)
    if 0.0 < factor < 1.0:
        return tf.cast(mixed, tf.uint8)
    return tf.cast(tf.clip_by_value(mixed, 0.0, 255.0), tf.uint8)


def wrap(image):
    """Add a channel of ones, which a transform turns to zero where it has nothing to show."""
    shape = tf.shape(image)
    return tf.concat([image, tf.ones([shape[0], shape[1], 1], image.dtype)], axis=2)


def unwrap(image, filler):
    shape = tf.shape(image)
    pixels = tf.reshape(image, [-1, shape[2]])
    alpha = tf.expand_dims(pixels[:, 3], axis=-1)
    filler = tf.concat([filler, tf.ones([1], image.dtype)], 0)
    pixels = tf.where(tf.equal(alpha, 0), tf.ones_like(pixels, dtype=image.dtype) * filler, pixels)
    return tf.slice(tf.reshape(pixels, shape), [0, 0, 0], [shape[0], shape[1], 3])


def transform(image, matrix):
    images = tf.expand_dims(wrap(image), 0)
    moved = tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=tf.reshape(tf.convert_to_tensor(matrix, tf.float32), [1, 8]),
        output_shape=tf.shape(images)[1:3],
        fill_value=0.0,
        interpolation="NEAREST",
    )
    return unwrap(tf.squeeze(moved, 0), GREY)


def rotate(image, degrees):
    angle = degrees * (math.pi / 180)
    height, width = (tf.cast(tf.shape(image)[axis], tf.float32) for axis in (0, 1))
    cos, sin = tf.cos(angle), tf.sin(angle)
    x = ((width - 1) - (cos * (width - 1) - sin * (height - 1))) / 2.0
    y = ((height - 1) - (sin * (width - 1) + cos * (height - 1))) / 2.0
    return transform(image, [cos, -sin, x, sin, cos, y, 0.0, 0.0])


def autocontrast(image):
    def stretch(channel):
        low, high = tf.cast(tf.reduce_min(channel), tf.float32), tf.cast(tf.reduce_max(channel), tf.float32)

        def scaled():
            scale = 255.0 / (high - low)
            values = tf.cast(channel, tf.float32) * scale + -low * scale
            return tf.cast(tf.clip_by_value(values, 0.0, 255.0), tf.uint8)

        return tf.cond(high > low, scaled, lambda: channel)

    return tf.stack([stretch(image[:, :, c]) for c in range(3)], 2)


def equalize(image):
    def flatten(channel):
        channel = tf.cast(channel, tf.int32)
        counts = tf.histogram_fixed_width(channel, [0, 255], nbins=256)
        present = tf.reshape(tf.gather(counts, tf.where(tf.not_equal(counts, 0))), [-1])
        step = (tf.reduce_sum(present) - present[-1]) // 255

        def table():
            levels = (tf.cumsum(counts) + step // 2) // step
            return tf.clip_by_value(tf.concat([[0], levels[:-1]], 0), 0, 255)

        return tf.cast(
            tf.cond(tf.equal(step, 0), lambda: channel, lambda: tf.gather(table(), channel)), tf.uint8
        )

    return tf.stack([flatten(image[:, :, c]) for c in range(3)], 2)


def posterize(image, bits):
    return tf.bitwise.left_shift(tf.bitwise.right_shift(image, 8 - bits), 8 - bits)


def solarize(image, threshold):
    return tf.where(image < threshold, image, 255 - image)


def solarize_add(image, amount):
    added = tf.cast(tf.clip_by_value(tf.cast(image, tf.int64) + amount, 0, 255), tf.uint8)
    return tf.where(image < 128, added, image)


def colour(image, factor):
    return blend(tf.image.grayscale_to_rgb(tf.image.rgb_to_grayscale(image)), image, factor)


def contrast(image, factor):
    grey = tf.cast(tf.image.rgb_to_grayscale(image), tf.int32)
    counts = tf.histogram_fixed_width(grey, [0, 255], nbins=256)
    mean = tf.reduce_sum(tf.cast(counts, tf.float32)) / 256.0
    flat = tf.clip_by_value(tf.ones_like(grey, dtype=tf.float32) * mean, 0.0, 255.0)
    return blend(tf.image.grayscale_to_rgb(tf.cast(flat, tf.uint8)), image, factor)


def sharpness(image, factor):
    kernel = tf.constant([[1, 1, 1], [1, 5, 1], [1, 1, 1]], tf.float32, [3, 3, 1, 1]) / 13.0
    images = tf.expand_dims(tf.cast(image, tf.float32), 0)
    smooth = tf.nn.depthwise_conv2d(images, tf.tile(kernel, [1, 1, 3, 1]), [1, 1, 1, 1], "VALID")
    smooth = tf.squeeze(tf.cast(tf.clip_by_value(smooth, 0.0, 255.0), tf.uint8), [0])
    border = [[1, 1], [1, 1], [0, 0]]
    inside = tf.pad(tf.ones_like(smooth), border)
    return blend(tf.where(tf.equal(inside, 1), tf.pad(smooth, border), image), image, factor)


def cutout(image, reach):
    height, width = tf.shape(image)[0], tf.shape(image)[1]
    y, x = (tf.random.uniform([], 0, side, tf.int32) for side in (height, width))
    top, bottom = tf.maximum(0, y - reach), tf.maximum(0, height - y - reach)
    left, right = tf.maximum(0, x - reach), tf.maximum(0, width - x - reach)
    hole = tf.zeros([height - (top + bottom), width - (left + right)], image.dtype)
    mask = tf.pad(hole, [[top, bottom], [left, right]], constant_values=1)
    mask = tf.tile(tf.expand_dims(mask, -1), [1, 1, 3])
    return tf.where(tf.equal(mask, 0), tf.ones_like(image, dtype=image.dtype) * GREY, image)


def either_sign(amount):
    keeps = tf.cast(tf.floor(tf.random.uniform([]) + 0.5), tf.bool)
    return tf.cond(keeps, lambda: amount, lambda: -amount)


def operations(most_shift, most_cutout):
    """Return each op by name, as a function of a picture and a level from 0 to 1."""
    return {
        "AutoContrast": lambda x, _: autocontrast(x),
        "Equalize": lambda x, _: equalize(x),
        "Invert": lambda x, _: 255 - x,
        "Rotate": lambda x, level: rotate(x, either_sign(level * 30.0)),
        "Posterize": lambda x, level: posterize(x, max(int(level * 4), 1)),
        "Solarize": lambda x, level: solarize(x, min(int(level * 256), 255)),
        "Color": lambda x, level: colour(x, level * 1.8 + 0.1),
        "Contrast": lambda x, level: contrast(x, level * 1.8 + 0.1),
        "Brightness": lambda x, level: blend(tf.zeros_like(x), x, level * 1.8 + 0.1),
        "Sharpness": lambda x, level: sharpness(x, level * 1.8 + 0.1),
        "ShearX": lambda x, level: transform(x, [1, either_sign(level * 0.3), 0, 0, 1, 0, 0, 0]),
        "ShearY": lambda x, level: transform(x, [1, 0, 0, either_sign(level * 0.3), 1, 0, 0, 0]),
        "TranslateX": lambda x, level: transform(x, [1, 0, either_sign(level * most_shift), 0, 1, 0, 0, 0]),
        "TranslateY": lambda x, level: transform(x, [1, 0, 0, 0, 1, either_sign(level * most_shift), 0, 0]),
        "Cutout": lambda x, level: cutout(x, int(level * most_cutout)),
        "SolarizeAdd": lambda x, level: solarize_add(x, int(level * 110)),
    }


def distort(image):
    kind = image.dtype
    image = tf.cast(tf.clip_by_value(image, 0.0, 255.0), tf.uint8)
    choices = list(operations(most_shift=100.0, most_cutout=40).values())
    for _ in range(LAYERS):
        chosen = tf.random.uniform([], maxval=len(choices) + 1, dtype=tf.int32)
        branches = [(n, lambda op=op, x=image: op(x, MAGNITUDE / MOST_LEVEL)) for n, op in enumerate(choices)]
        image = tf.switch_case(chosen, branches, default=lambda x=image: tf.identity(x))
    return tf.cast(image, kind)


def erase(image):
    area = tf.random.uniform([], 0.02, 1 / 3) * SIDE * SIDE
    aspect = tf.exp(tf.random.uniform([], math.log(0.3), math.log(1 / 0.3)))
    height = tf.minimum(tf.cast(tf.round(tf.sqrt(area * aspect)), tf.int32), SIDE - 1)
    width = tf.minimum(tf.cast(tf.round(tf.sqrt(area / aspect)), tf.int32), SIDE - 1)
    top, left = (tf.random.uniform([], 0, SIDE - size, tf.int32) for size in (height, width))
    around = [[top, SIDE - top - height], [left, SIDE - left - width], [0, 0]]
    mask = tf.pad(tf.zeros([height, width, 3], image.dtype), around, constant_values=1)
    return tf.where(tf.equal(mask, 0), tf.random.normal(tf.shape(image), dtype=image.dtype), image)


def parse(record):
    features = {
        "image/encoded": tf.io.FixedLenFeature((), tf.string, ""),
        "image/class/label": tf.io.FixedLenFeature((), tf.int64, -1),
    }
    example = tf.io.parse_single_example(record, features)
    jpeg = example["image/encoded"]
    shape, whole = tf.image.extract_jpeg_shape(jpeg), tf.constant([0.0, 0.0, 1.0, 1.0], shape=[1, 1, 4])
    begin, size, _ = tf.image.sample_distorted_bounding_box(shape, whole, **CROPS)
    window = tf.stack([*tf.unstack(begin)[:2], *tf.unstack(size)[:2]])
    image = tf.image.random_flip_left_right(tf.image.decode_and_crop_jpeg(jpeg, window, channels=3))
    image = tf.image.resize(image, [SIDE, SIDE])
    image.set_shape([SIDE, SIDE, 3])
    image = (distort(image) - tf.constant(MEAN, shape=[1, 1, 3])) / tf.constant(DEVIATION, shape=[1, 1, 3])
    image = tf.cond(tf.random.uniform([]) < 0.25, lambda: erase(image), lambda: image)
    return tf.ensure_shape(image, [SIDE, SIDE, 3]), tf.cast(example["image/class/label"], tf.int32) - 1


def mixup(images, labels):
    first, second = (tf.random.gamma([BATCH], 0.2) for _ in range(2))
    share = first / (first + second)
    labels = tf.one_hot(labels, CLASSES, 0.9 + 0.1 / CLASSES, 0.1 / CLASSES)
    of_images, of_labels = tf.reshape(share, [-1, 1, 1, 1]), tf.reshape(share, [-1, 1])
    images = of_images * images + (1.0 - of_images) * tf.reverse(images, [0])
    return images, of_labels * labels + (1.0 - of_labels) * tf.reverse(labels, [0])


def build():
    files = tf.data.Dataset.from_tensor_slices(data.imagenet_records()).shuffle(8)
    records = files.interleave(tf.data.TFRecordDataset, cycle_length=4, num_parallel_calls=tf.data.AUTOTUNE)
    examples = records.shuffle(512).map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    batches = examples.batch(BATCH, drop_remainder=True).map(mixup, num_parallel_calls=tf.data.AUTOTUNE)
    options = tf.data.Options()
    options.deterministic = False
    return batches.with_options(options).prefetch(tf.data.AUTOTUNE)
