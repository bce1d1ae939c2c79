"""The records that the production pipelines read, laid out as public datasets of their kinds are."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from benchmarks import files

# As in ImageNet, most pictures have a longer side of 500 pixels, and a few are much smaller or larger.
SIZES = (
    *[(500, 375)] * 4,
    (500, 333),
    (500, 334),
    (375, 500),
    (333, 500),
    (640, 480),
    (401, 303),
    (213, 160),
)


def records(name: str, examples: Callable[[], Iterable[Mapping[str, Any]]], shards: int = 8) -> list[str]:
    """Return TFRecord files that hold the examples. A value is bytes, or one or more numbers."""

    def fill(folder: Path) -> None:
        writers = [tf.io.TFRecordWriter(str(folder / f"train-{n:05}-of-{shards:05}")) for n in range(shards)]
        for writer, example in zip(itertools.cycle(writers), examples()):
            features = tf.train.Features(feature={key: _feature(value) for key, value in example.items()})
            writer.write(tf.train.Example(features=features).SerializeToString())
        for writer in writers:
            writer.close()

    return sorted(map(str, files.built(name, fill).iterdir()))


def _feature(value: Any) -> tf.train.Feature:
    if isinstance(value, bytes):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))
    numbers = np.ravel(value)
    if numbers.dtype.kind == "f":
        return tf.train.Feature(float_list=tf.train.FloatList(value=numbers))
    return tf.train.Feature(int64_list=tf.train.Int64List(value=numbers))


def pictures(count: int) -> Iterator[Image.Image]:
    """Yield different views of the photographs, in differing sizes."""
    views = [files.views(count, size, seed) for seed, size in enumerate(SIZES)]
    for _, picture in map(next, itertools.islice(itertools.cycle(views), count)):
        picture.info.clear()
        yield picture


def encoded(picture: Image.Image, kind: str = "JPEG", **options: Any) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def jpegs(count: int) -> Iterator[tuple[bytes, tuple[int, int]]]:
    """Yield JPEGs with their width and height. Half have subsampled colour, and one in fifty is grey."""
    for i, picture in enumerate(pictures(count)):
        shown = picture.convert("L") if i % 50 == 49 else picture
        yield encoded(shown, quality=90, subsampling=2 * (i % 2)), picture.size


def boxes(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    """Return the features of so many boxes, in fractions of the picture's sides."""
    low = rng.uniform(0, 0.6, (2, count))
    high = low + rng.uniform(0.1, 0.4, (2, count))
    sides = {"ymin": low[0], "xmin": low[1], "ymax": high[0], "xmax": high[1]}
    return {f"image/object/bbox/{side}": values for side, values in sides.items()}


def imagenet_records(count: int = 1024) -> list[str]:
    """Return shards of labelled JPEGs, each with up to two boxes."""

    def examples() -> Iterator[dict[str, Any]]:
        rng = np.random.default_rng(0)
        for jpeg, (width, height) in jpegs(count):
            yield {
                "image/encoded": jpeg,
                "image/height": height,
                "image/width": width,
                "image/class/label": rng.integers(1, 1001),
                **boxes(rng, rng.integers(3)),
            }

    return records(f"imagenet-{count}", examples)
