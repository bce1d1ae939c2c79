"""Check and resize ordinary JPEGs with TensorFlow's ops, which outrun Pillow and release the GIL."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import tensorflow as tf

_RATIOS = (8, 4, 2, 1)  # by which the decoder itself can shrink, for less work than decoding it all
# Bilinear resizing does not antialias. It is left a factor under 2, or 3 where a 3:2 photo is made square.
_MOST_BILINEAR = 3

_Resizer = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


@dataclass(frozen=True, eq=False)
class ResizeJob:
    data: bytes
    before: tuple[int, int]  # height and width
    after: tuple[int, int]
    channels: int


def is_decodable(data: bytes, channels: int) -> bool:
    try:
        with tf.device("CPU"):
            tf.io.decode_jpeg(data, channels=channels)
    except tf.errors.InvalidArgumentError:
        return False
    return True


def resize_jpegs(jobs: Sequence[ResizeJob], quality: int) -> dict[ResizeJob, bytes]:
    """Return the resized JPEGs, except for those that are damaged or would shrink too far for these ops.

    They are resized together because a call into TensorFlow costs half as much as a small photo.
    """
    groups = collections.defaultdict(list)
    for job in jobs:
        factors = [old / new for old, new in zip(job.before, job.after, strict=True)]
        ratio = next((ratio for ratio in _RATIOS if ratio <= min(factors)), 1)
        if max(factors) / ratio <= _MOST_BILINEAR:
            groups[ratio, job.channels].append(job)
    done: dict[ResizeJob, bytes] = {}
    for (ratio, channels), group in groups.items():
        done |= _run(_make_resizer(ratio, channels, quality), group)
    return done


def _run(resizer: _Resizer, jobs: Sequence[ResizeJob]) -> dict[ResizeJob, bytes]:
    try:
        # This executor runs the ops in the calling thread, with no hand-over for each.
        with tf.device("CPU"), tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            files = resizer(tf.constant([job.data for job in jobs]), tf.constant([job.after for job in jobs]))
    except tf.errors.InvalidArgumentError:
        alone = (_run(resizer, [job]) for job in jobs if len(jobs) > 1)
        return {job: data for done in alone for job, data in done.items()}
    return dict(zip(jobs, files.numpy(), strict=True))


@cache
def _make_resizer(ratio: int, channels: int, quality: int) -> _Resizer:
    def resize(job: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        data, size = job
        image = tf.io.decode_jpeg(data, channels, ratio, dct_method="INTEGER_ACCURATE")
        # From bytes to bytes. Rounding the floats of tf.image.resize takes longer than resizing them.
        smaller, _, _ = tf.raw_ops.QuantizedResizeBilinear(
            images=tf.bitcast(image[None], tf.quint8), size=size, min=0.0, max=255.0, half_pixel_centers=True
        )
        return tf.io.encode_jpeg(tf.bitcast(smaller, tf.uint8)[0], quality=quality)

    def resize_all(files: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
        return tf.map_fn(resize, (files, sizes), fn_output_signature=tf.string, parallel_iterations=1)

    specs = tf.TensorSpec([None], tf.string), tf.TensorSpec([None, 2], tf.int32)
    with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        return tf.function(resize_all, autograph=False).get_concrete_function(*specs)
