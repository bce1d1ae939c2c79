"""RetinaNet's training input (Lin et al., "Focal Loss for Dense Object Detection"), on COCO-like records.

Each picture is normalized, flipped, scaled by a random factor and padded. Its boxes are matched with the
anchors of five levels, and the targets are handed out level by level.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.production import data

COUNT, BATCH, SIZE = 256, 8, (384, 384)
LEVELS, SCALES, RATIOS, ANCHOR_SIZE = range(3, 8), 3, (0.5, 1.0, 2.0), 4.0
MATCHED, UNMATCHED, EPSILON = 0.5, 0.4, 1e-8
SIDES = ("ymin", "xmin", "ymax", "xmax")
FEATURES = {
    "image/encoded": tf.io.FixedLenFeature((), tf.string),
    "image/object/class/label": tf.io.VarLenFeature(tf.int64),
    "image/object/is_crowd": tf.io.VarLenFeature(tf.int64),
    **{f"image/object/bbox/{side}": tf.io.VarLenFeature(tf.float32) for side in SIDES},
}


def examples() -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    for jpeg, _ in data.jpegs(COUNT):
        # As in COCO: seven objects on average, a long tail, and a few pictures with none.
        count = 0 if rng.random() < 0.02 else rng.geometric(1 / 7)
        yield {
            "image/encoded": jpeg,
            "image/object/class/label": rng.integers(1, 91, count),
            "image/object/is_crowd": (rng.random(count) < 0.02).astype("int64"),
            **data.boxes(rng, count),
        }


def decode(record: tf.Tensor) -> dict[str, tf.Tensor]:
    parsed = tf.io.parse_single_example(record, FEATURES)
    parsed = {k: tf.sparse.to_dense(v) if isinstance(v, tf.SparseTensor) else v for k, v in parsed.items()}
    image = tf.io.decode_image(parsed["image/encoded"], channels=3)
    image.set_shape([None, None, 3])
    classes, crowds = parsed["image/object/class/label"], parsed["image/object/is_crowd"]
    is_crowd = tf.cond(
        tf.shape(crowds)[0] > 0, lambda: tf.cast(crowds, tf.bool), lambda: tf.zeros_like(classes, tf.bool)
    )
    boxes = tf.stack([parsed[f"image/object/bbox/{side}"] for side in SIDES], axis=-1)
    return {"image": image, "boxes": boxes, "classes": classes, "is_crowd": is_crowd}


def normalized(image: tf.Tensor) -> tf.Tensor:
    image = tf.image.convert_image_dtype(image, tf.float32)
    image -= tf.constant([0.485, 0.456, 0.406])[None, None]
    return image / tf.constant([0.229, 0.224, 0.225])[None, None]


def randomly_flipped(image: tf.Tensor, boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    def mirrored() -> tf.Tensor:
        ymin, xmin, ymax, xmax = tf.split(boxes, 4, axis=1)
        return tf.concat([ymin, 1.0 - xmax, ymax, 1.0 - xmin], 1)

    flips = tf.random.uniform([]) > 0.5
    image = tf.cond(flips, lambda: tf.image.flip_left_right(image), lambda: image)
    return image, tf.cond(flips, mirrored, lambda: boxes)


def resized_and_cropped(image: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    size, wanted = tf.cast(tf.shape(image)[0:2], tf.float32), tf.constant(SIZE, tf.float32)
    jittered = tf.round(tf.random.uniform([], 0.8, 1.2) * wanted)
    scale = tf.minimum(jittered[0] / size[0], jittered[1] / size[1])
    scaled = tf.round(size * scale)
    room = tf.where(scaled - wanted < 0, tf.zeros_like(scaled), scaled - wanted)
    offset = tf.cast(room * tf.random.uniform([2], 0, 1), tf.int32)
    image = tf.image.resize(image, tf.cast(scaled, tf.int32))
    image = image[offset[0] : offset[0] + SIZE[0], offset[1] : offset[1] + SIZE[1], :]
    info = tf.stack([size, wanted, scaled / size, tf.cast(offset, tf.float32)])
    return tf.image.pad_to_bounding_box(image, 0, 0, *SIZE), info


def moved_boxes(boxes: tf.Tensor, info: tf.Tensor) -> tf.Tensor:
    boxes *= tf.tile(info[2, :][None], [1, 2])
    boxes -= tf.tile(info[3, :][None], [1, 2])
    height, width = tf.unstack(info[1, :])
    return tf.maximum(tf.minimum(boxes, tf.stack([height, width, height, width])), 0.0)


def anchors_of(level: int) -> tf.Tensor:
    stride, shapes = 2**level, []
    for scale in range(SCALES):
        for ratio in RATIOS:
            side = ANCHOR_SIZE * stride * 2 ** (scale / SCALES)
            half_x, half_y = side * ratio**0.5 / 2, side * ratio**-0.5 / 2
            x, y = tf.meshgrid(tf.range(stride / 2, SIZE[1], stride), tf.range(stride / 2, SIZE[0], stride))
            x, y = tf.reshape(x, [-1]), tf.reshape(y, [-1])
            shapes.append(tf.stack([y - half_y, x - half_x, y + half_y, x + half_x], axis=1))
    return tf.reshape(tf.stack(shapes, axis=1), [-1, 4])


def area(boxes: tf.Tensor) -> tf.Tensor:
    ymin, xmin, ymax, xmax = tf.split(boxes, 4, axis=-1)
    return tf.squeeze((ymax - ymin) * (xmax - xmin), -1)


def overlaps(anchors: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    ymin1, xmin1, ymax1, xmax1 = tf.split(anchors, 4, axis=-1)
    ymin2, xmin2, ymax2, xmax2 = tf.split(boxes, 4, axis=-1)
    heights = tf.minimum(ymax1, tf.transpose(ymax2)) - tf.maximum(ymin1, tf.transpose(ymin2))
    widths = tf.minimum(xmax1, tf.transpose(xmax2)) - tf.maximum(xmin1, tf.transpose(xmin2))
    shared = tf.maximum(tf.zeros_like(heights), heights) * tf.maximum(tf.zeros_like(widths), widths)
    unions = tf.expand_dims(area(anchors), -1) + tf.expand_dims(area(boxes), -2) - shared
    return tf.where(tf.equal(shared, 0.0), tf.zeros_like(shared), tf.truediv(shared, unions))


def matched(similarity: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return each anchor's box, and 1 if that is a match, -1 for background and -2 for neither."""
    anchors, boxes = similarity.shape[0] or tf.shape(similarity)[0], tf.shape(similarity)[1]

    def without_boxes() -> tuple[tf.Tensor, tf.Tensor]:
        return tf.zeros([anchors], tf.int32), -tf.ones([anchors], tf.int32)

    def with_boxes() -> tuple[tf.Tensor, tf.Tensor]:
        columns = tf.argmax(similarity, axis=-1, output_type=tf.int32)
        best, kinds = tf.reduce_max(similarity, axis=-1), tf.zeros([anchors], tf.int32)
        for kind, low, high in ((-1, -np.inf, UNMATCHED), (-2, UNMATCHED, MATCHED), (1, MATCHED, np.inf)):
            inside = tf.cast((best >= low) & (best < high), tf.int32)
            kinds = kinds * (1 - inside) + kind * inside
        # Each box gets its best anchor, however little they overlap.
        forced = tf.one_hot(tf.argmax(similarity, axis=0, output_type=tf.int32), depth=anchors)
        is_forced = tf.cast(tf.reduce_max(forced, axis=0), tf.bool)
        columns = tf.where(is_forced, tf.argmax(forced, axis=0, output_type=tf.int32), columns)
        return columns, tf.where(is_forced, tf.ones([anchors], tf.int32), kinds)

    return tf.cond(boxes > 0, with_boxes, without_boxes)


def gathered(labels: tf.Tensor, matches: tf.Tensor, mask: tf.Tensor, filler: float) -> tf.Tensor:
    def some() -> tf.Tensor:
        targets = tf.gather(labels, matches)
        return tf.where(mask, tf.cast(filler, labels.dtype) * tf.ones_like(mask, labels.dtype), targets)

    def none() -> tf.Tensor:
        return tf.cast(filler, labels.dtype) * tf.ones([matches.shape[0], labels.shape[-1]], labels.dtype)

    return tf.cond(tf.shape(labels)[0] > 0, some, none)


def encoded(boxes: tf.Tensor, anchors: tf.Tensor) -> tf.Tensor:
    def centres_and_sides(corners: tf.Tensor) -> tuple[tf.Tensor, ...]:
        ymin, xmin, ymax, xmax = tf.unstack(tf.transpose(corners))
        height, width = ymax - ymin, xmax - xmin
        return ymin + height / 2.0, xmin + width / 2.0, height + EPSILON, width + EPSILON

    (y, x, h, w), (ya, xa, ha, wa) = centres_and_sides(boxes), centres_and_sides(anchors)
    return tf.transpose(tf.stack([(y - ya) / ha, (x - xa) / wa, tf.math.log(h / ha), tf.math.log(w / wa)]))


def by_level(targets: tf.Tensor) -> dict[str, tf.Tensor]:
    levels, start = {}, 0
    for level in LEVELS:
        height, width = SIZE[0] // 2**level, SIZE[1] // 2**level
        count = height * width * SCALES * len(RATIOS)
        levels[str(level)] = tf.reshape(targets[start : start + count], [height, width, -1])
        start += count
    return levels


def parse(example: dict[str, tf.Tensor]) -> tuple[tf.Tensor, dict[str, Any]]:
    classes, boxes, is_crowd = example["classes"], example["boxes"], example["is_crowd"]
    kept = tf.cond(
        tf.size(is_crowd) > 0,
        lambda: tf.where(~is_crowd)[:, 0],
        lambda: tf.cast(tf.range(tf.shape(classes)[0]), tf.int64),
    )
    classes, boxes = tf.gather(classes, kept), tf.gather(boxes, kept)
    image = normalized(example["image"])
    height, width = tf.split(tf.cast(tf.shape(image)[0:2], tf.float32), 2)
    image, boxes = randomly_flipped(image, boxes)
    ymin, xmin, ymax, xmax = tf.split(boxes, 4, axis=-1)
    boxes = tf.concat([ymin * height, xmin * width, ymax * height, xmax * width], axis=-1)
    image, info = resized_and_cropped(image)
    boxes = moved_boxes(boxes, info)
    kept = tf.where((boxes[:, 2] - boxes[:, 0] > 0) & (boxes[:, 3] - boxes[:, 1] > 0))[:, 0]
    classes, boxes = tf.expand_dims(tf.gather(classes, kept), 1), tf.gather(boxes, kept)

    anchors = tf.concat([anchors_of(level) for level in LEVELS], axis=0)
    matches, kinds = matched(overlaps(anchors, boxes))
    unmatched = tf.expand_dims(kinds < 0, -1)
    class_targets = gathered(classes, matches, unmatched, -1)
    box_targets = encoded(gathered(boxes, matches, tf.tile(unmatched, [1, 4]), 0), anchors)
    weights = tf.ones_like(classes, tf.float32)
    labels = {
        "class_targets": by_level(class_targets),
        "box_targets": by_level(box_targets),
        "anchors": by_level(anchors),
        "class_weights": tf.squeeze(gathered(weights, matches, tf.equal(kinds, -2)[:, None], 0), -1),
        "box_weights": tf.squeeze(gathered(weights, matches, unmatched, 0), -1),
        "image_info": info,
    }
    return image, labels


def build() -> tf.data.Dataset:
    shards = tf.data.Dataset.from_tensor_slices(data.records(f"coco-{COUNT}", examples)).shuffle(8)
    records = shards.interleave(tf.data.TFRecordDataset, cycle_length=4, num_parallel_calls=tf.data.AUTOTUNE)
    parsed = records.shuffle(128).map(decode, tf.data.AUTOTUNE).map(parse, tf.data.AUTOTUNE)
    options = tf.data.Options()
    options.deterministic = False
    return parsed.batch(BATCH, drop_remainder=True).with_options(options).prefetch(tf.data.AUTOTUNE)
