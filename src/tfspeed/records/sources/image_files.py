"""Recognize image files with Pillow alone, so that a source is listed without waiting for TensorFlow."""

import collections
import contextlib
import io
import itertools
import struct
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from PIL import Image, ImageFile

NOT_AN_IMAGE = "is not a JPEG, PNG, GIF, BMP, TIFF, WebP, AVIF or PPM image"
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM")
_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".pbm"),
)
# What Pillow raises for a file that is damaged or too large.
DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, struct.error, Image.DecompressionBombError)
_MASKS_SAMPLED = 25


def has_image_extension(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def mode_of(path: str | Path) -> str | None:
    """Return Pillow's mode of the image, such as "RGB", or None if the file is not an image."""
    try:
        with open_image(path) as image:
            return image.mode
    except DECODING_ERRORS:
        return None


def mask_channels(paths: Iterable[Path]) -> int:
    """Return 3 if most masks give their classes as colours, and otherwise 1."""
    modes = map(mode_of, itertools.islice(paths, _MASKS_SAMPLED))
    coloured = collections.Counter(mode in ("RGB", "RGBA") for mode in modes if mode)
    return 3 if coloured[True] > coloured[False] else 1


@contextlib.contextmanager
def refusing_truncated_files() -> Iterator[None]:
    """Make Pillow refuse truncated files, even if the script has told it to fill them in with grey."""
    before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before


def open_image(file: str | Path | io.BytesIO) -> Image.Image:
    return Image.open(file, formats=_known_formats())


@cache
def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]
