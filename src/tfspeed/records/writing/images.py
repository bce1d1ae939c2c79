"""Make any image file into a JPEG or PNG that TensorFlow decodes to the right pixels."""

import collections
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image, UnidentifiedImageError

from tfspeed.records.format.manifest import Field
from tfspeed.records.sources.image_files import DECODING_ERRORS, NOT_AN_IMAGE, open_image
from tfspeed.records.sources.options import Options, Resize
from tfspeed.refusal import Refusal

_RATIOS = (8, 4, 2, 1)  # by which the decoder itself can shrink, for less work than decoding it all
# Bilinear resizing does not antialias. It is left a factor under 2, or 3 where a 3:2 photo is made square.
_MOST_BILINEAR = 3

_Resizer = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
_JPEGS = ("JPEG", "MPO")  # MPO is a phone's JPEG with a second picture after it
_PNG_DEPTH_OFFSET = 24
# By EXIF orientation. ImageOps.exif_transpose would have to come before shrinking, on many more pixels.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True, eq=False)
class ResizeJob:
    data: bytes
    before: tuple[int, int]  # height and width
    after: tuple[int, int]
    channels: int


@dataclass(frozen=True)
class Prepared:
    """An image as it is to be stored."""

    data: bytes
    size: tuple[int, int]  # height and width
    original_bytes: int
    changes: Mapping[str, str]  # the wording of each conversion, by its code


def read_file(file: Path | bytes) -> bytes:
    return file if isinstance(file, bytes) else file.read_bytes()


def prepare_all(
    files: Sequence[tuple[Path | bytes, Field]], options: Options, turn_upright: bool
) -> Iterator[Prepared | Refusal]:
    """Yield each image as it is to be stored, or why it cannot be. It keeps its bytes if it can."""
    started = [_prepare_file(file, field, options, turn_upright, fast_path=True) for file, field in files]
    resized = resize_jpegs([each for each in started if isinstance(each, ResizeJob)], options.quality)
    for each, (_, field) in zip(started, files, strict=True):
        if isinstance(each, ResizeJob) and each in resized:
            each = Prepared(resized[each], each.after, len(each.data), {})
        elif isinstance(each, ResizeJob):
            each = _prepare_file(each.data, field, options, turn_upright, fast_path=False)
        assert not isinstance(each, ResizeJob)
        yield each


def _prepare_file(
    file: Path | bytes, field: Field, options: Options, turn_upright: bool, *, fast_path: bool
) -> Prepared | ResizeJob | Refusal:
    try:
        data = read_file(file)
    except (OSError, ValueError) as error:
        return Refusal("unreadable", f"cannot be read: {getattr(error, 'strerror', error)}")
    try:
        with open_image(io.BytesIO(data)) as image:
            return _prepare_image(image, data, field, options, turn_upright, fast_path)
    except Refusal as problem:
        return problem.with_traceback(None)
    except UnidentifiedImageError:
        return Refusal("not-an-image", NOT_AN_IMAGE if data else "is empty")
    except Image.DecompressionBombError as error:
        return Refusal("too-large", f"is too large: {error}")
    except DECODING_ERRORS as error:
        return Refusal("damaged", f"cannot be decoded: {error}")


def _prepare_image(
    image: Image.Image, data: bytes, field: Field, options: Options, turn_upright: bool, fast_path: bool
) -> Prepared | ResizeJob:
    """Convert an open image. With `fast_path`, an ordinary JPEG is left for TensorFlow to resize."""
    assert field.shape is not None
    mode = "RGB" if field.shape[-1] == 3 else "L"
    is_jpeg = image.format in _JPEGS
    changes: dict[str, str] = {}
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if turn_upright else 1
    if orientation in _TRANSPOSES:
        changes["exif-rotation"] = "was turned upright, as its EXIF data asks"
    if not is_jpeg and getattr(image, "n_frames", 1) > 1:
        changes["first-frame"] = "has several frames, of which the first was kept"
    if image.format == "TIFF":  # which Pillow turns by itself
        orientation = 1
    sideways = orientation in (5, 6, 7, 8)
    upright = image.size[::-1] if sideways else image.size
    width, height = _target_size(upright, options.resize)

    if fast_path and not changes and _is_ordinary(image, data, field, mode):
        # The decoder that will read the pack has the last word: it refuses some files that Pillow takes.
        if (width, height) == upright and is_decodable(data, len(mode)):
            return Prepared(data, (height, width), len(data), {})
        if (width, height) != upright and is_jpeg and not field.is_mask:
            return ResizeJob(data, upright[::-1], (height, width), len(image.mode))

    # The decoder can shrink a JPEG by 2, 4 or 8 for less work than it takes to decode it whole.
    stored_size = (height, width) if sideways else (width, height)
    drafted = None if field.is_mask else image.draft(None, stored_size)
    image = _as_mask(image, mode) if field.is_mask else _as_photo(image, mode, changes)
    if image.size != stored_size:
        method = Image.Resampling.NEAREST if field.is_mask else Image.Resampling.BILINEAR
        image = image.resize(stored_size, method, drafted[1] if drafted else None, reducing_gap=1.0)
    if orientation in _TRANSPOSES:
        image = image.transpose(_TRANSPOSES[orientation])

    image.load()
    image.info.clear()  # a profile or an orientation no longer describes these pixels
    encoded = io.BytesIO()
    if is_jpeg and not field.is_mask:
        image.save(encoded, "JPEG", quality=options.quality)
    else:
        image.save(encoded, "PNG", compress_level=1)
    return Prepared(encoded.getvalue(), (image.height, image.width), len(data), changes)


def _target_size(size: tuple[int, ...], resize: Resize | None) -> tuple[int, int]:
    """Return the width and height to store, in Pillow's order."""
    if isinstance(resize, tuple):
        return resize[1], resize[0]
    scale = min(resize / min(size), 1) if resize else 1
    return round(size[0] * scale), round(size[1] * scale)


def _is_ordinary(image: Image.Image, data: bytes, field: Field, mode: str) -> bool:
    """Return whether TensorFlow would give the right pixels for the file as it is, unless it is damaged."""
    if image.format not in (*_JPEGS, "PNG") or image.has_transparency_data:
        return False
    if image.mode != mode and (field.is_mask or image.mode != "L"):
        return False
    # TensorFlow would log an error for a file that is cut short, so Pillow gets to refuse the likely ones.
    if (b"IEND" if image.format == "PNG" else b"\xff\xd9") not in data[-64:]:
        image.load()
    # TensorFlow scales the values of a PNG of any other depth.
    return not (field.is_mask and image.format == "PNG" and data[_PNG_DEPTH_OFFSET] != 8)


def _as_photo(image: Image.Image, mode: str, changes: dict[str, str]) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        # Pillow's own conversion clips at 255, which turns nearly everything white.
        changes["16-bit"] = "had 16 bits a pixel, of which the upper 8 were kept"
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise Refusal("unknown-range", "has 32 bits a pixel, and so no known range. Pack it as an array")
    if image.mode == "CMYK":
        changes["cmyk"] = f"was CMYK, and is now {'RGB' if mode == 'RGB' else 'grey'}"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            changes["alpha"] = "had transparent parts, which are now white"
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    # Grey stays grey in the file, which is smaller. The decoder gives it three channels.
    return image if image.mode in (mode, "L") else image.convert(mode)


def _as_mask(image: Image.Image, mode: str) -> Image.Image:
    """Convert a mask without changing its classes, which in a palette image are the indices."""
    if (image.mode in ("RGB", "RGBA")) != (mode == "RGB"):
        others = "colours" if mode == "RGB" else "class numbers"
        raise Refusal("mask-kind", f"is of mode {image.mode}, and the other masks hold {others}")
    if mode == "RGB":
        return image.convert(mode)
    numbers = np.asarray(image.getchannel(0) if image.mode in ("LA", "PA") else image)
    if numbers.ndim != 2 or (numbers != numbers.astype(np.uint8)).any():
        raise Refusal("mask-range", "holds values other than whole numbers from 0 to 255")
    return Image.fromarray(numbers.astype(np.uint8))


def is_decodable(data: bytes, channels: int) -> bool:
    try:
        with tf.device("CPU"):
            tf.io.decode_jpeg(data, channels=channels)
    except tf.errors.InvalidArgumentError:
        return False
    return True


def resize_jpegs(jobs: Sequence[ResizeJob], quality: int) -> dict[ResizeJob, bytes]:
    """Return the resized JPEGs, except for those that are damaged or would shrink too far for these ops.

    TensorFlow's ops outrun Pillow and release the GIL. One call costs half as much as a small photo, so the
    files are resized together.
    """
    groups = collections.defaultdict(list)
    for job in jobs:
        factors = [old / new for old, new in zip(job.before, job.after, strict=True)]
        ratio = next((ratio for ratio in _RATIOS if ratio <= min(factors)), 1)
        if max(factors) / ratio <= _MOST_BILINEAR:
            groups[ratio, job.channels].append(job)
    done: dict[ResizeJob, bytes] = {}
    for (ratio, channels), group in groups.items():
        done |= _run_resizer(_make_resizer(ratio, channels, quality), group)
    return done


def _run_resizer(resizer: _Resizer, jobs: Sequence[ResizeJob]) -> dict[ResizeJob, bytes]:
    try:
        # This executor runs the ops in the calling thread, with no hand-over for each.
        with tf.device("CPU"), tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            files = resizer(tf.constant([job.data for job in jobs]), tf.constant([job.after for job in jobs]))
    except tf.errors.InvalidArgumentError:
        alone = (_run_resizer(resizer, [job]) for job in jobs if len(jobs) > 1)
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
