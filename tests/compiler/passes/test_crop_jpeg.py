import functools
import io
import itertools

import numpy as np
import pytest
import tensorflow as tf
from support.oracle import as_written, whole
from support.pipelines import apply, assert_same_elements, compiled, slices

from tfspeed.compiler.rewriting.jpeg.markers import is_plain_jpeg

Image = pytest.importorskip("PIL.Image")


def encoded(height, width, mode="RGB", kind="JPEG", **settings):
    pixels = whole(256, height, width, len(mode), dtype="uint8")
    file = io.BytesIO()
    Image.frombytes(mode, (width, height), pixels.tobytes()).save(file, kind, **settings)
    return file.getvalue()


def sampled_as(factors, height, width):
    """Pillow writes few subsamplings; any data can be read under the header of another."""
    file = bytearray(encoded(height + 40, width + 40, subsampling=0))
    frame = file.index(b"\xff\xc0")
    file[frame + 5 : frame + 9] = bytes([0, height, 0, width])
    file[frame + 11 : frame + 18 : 3] = factors
    return bytes(file)


PLAIN = [functools.partial(encoded, subsampling=n) for n in (0, 1, 2)] + [
    functools.partial(encoded, mode="L"),
    functools.partial(encoded, mode="CMYK"),
    functools.partial(encoded, restart_marker_blocks=3),
    *(functools.partial(sampled_as, (luma, 0x11, 0x11)) for luma in (0x12, 0x41, 0x42)),
]
OTHERS = [functools.partial(encoded, progressive=True)] + [
    functools.partial(encoded, kind=kind) for kind in ("PNG", "BMP", "GIF")
]
FILES = [encoded(40 + n, 50 - n) for n in range(4)]


def windows(length):
    starts = {0, 1, 15, 16, length - 1} & set(range(length))
    return [(start, size) for start in sorted(starts) for size in sorted({1, length - start})]


def rewritten(dataset):
    assert compiled("crop-jpeg", dataset).steps
    return apply("crop-jpeg", dataset, verify=False)


def outcomes(dataset):
    """Each element as bytes with its shape, or None where it fails."""
    found, iterator = [], dataset.as_numpy_iterator()
    for _ in range(len(dataset)):
        try:
            element = next(iterator)
            found.append((element.shape, element.tobytes()))
        except tf.errors.InvalidArgumentError:
            found.append(None)
    return found


def sliced(cases, decode=tf.io.decode_jpeg):
    files, begins, sizes = zip(*cases, strict=True)
    rows = slices(list(files), np.int32(begins), np.int32(sizes))
    return rows.map(as_written(lambda file, begin, size: tf.slice(decode(file), begin, size)))


@pytest.mark.parametrize(
    "decode",
    [
        tf.io.decode_jpeg,
        lambda file: tf.io.decode_jpeg(file, 1, dct_method="INTEGER_ACCURATE"),
        lambda file: tf.io.decode_image(file, 3, expand_animations=False),
    ],
    ids=["default", "grey-accurate", "decode-image"],
)
def test_every_window_of_every_kind_of_file_is_the_same_to_the_bit(decode):
    cases = [
        (file, [top, left, 0], [rows, columns, -1])
        for make, (height, width) in itertools.product(PLAIN + OTHERS, [(3, 5), (33, 47)])
        for file in [make(height, width)]
        for (top, rows), (left, columns) in zip(itertools.cycle(windows(height)[::-1]), windows(width) * 2)
    ]
    written = sliced(cases, decode)
    assert outcomes(rewritten(written)) == outcomes(written)


def test_only_plain_files_are_decoded_in_part():
    assert all(is_plain_jpeg(tf.constant(make(33, 47))) for make in PLAIN)
    assert not any(is_plain_jpeg(tf.constant(make(33, 47))) for make in OTHERS)


def test_damage_below_the_window_and_bad_windows_fail_as_before():
    file = encoded(96, 64)
    late = len(file) * 3 // 4
    damaged = [file[:-2], file[:late], file[:late] + file, file[:50], b"", b"text", file + b"more"]
    damaged += [file[:late] + bytes([0xFF, code]) + file[late + 2 :] for code in range(256)]
    cases = [(bad, [2, 2, 0], [8, 8, 3]) for bad in damaged]
    edges = itertools.product([-1, 0, 90, 96, 97], [-2, -1, 0, 7, 2**31 - 1])
    cases += [(file, [top, 3, 1], [rows, 4, 2]) for top, rows in edges if top + rows < 2**31]
    expected = outcomes(sliced(cases))
    assert 100 < expected.count(None) < len(cases) - 10
    assert outcomes(rewritten(sliced(cases))) == expected


def resized_crop(image):
    begin, size, _ = tf.image.sample_distorted_bounding_box(
        tf.shape(image), tf.zeros([1, 0, 4]), seed=1, use_image_if_no_bounding_boxes=True
    )
    return tf.image.resize(tf.ensure_shape(tf.slice(image, begin, size), [None, None, 3]), [8, 8])


@pytest.mark.parametrize(
    "crop",
    [
        resized_crop,
        lambda image: tf.image.random_crop(image, [9, 9, 3], seed=1),
        lambda image: tf.image.crop_to_bounding_box(image, 3, 4, 20, 21),
        lambda image: image[-30:99, 5:-7, 1:],
    ],
    ids=["resized", "random", "bounding-box", "indexing"],
)
def test_the_usual_crops_in_a_later_map(crop):
    def build():
        return slices(FILES).map(lambda file: tf.io.decode_jpeg(file, 3)).map(as_written(crop))

    assert_same_elements(rewritten(build()), build(), tolerance=0)


def test_the_resnet_recipe_is_decoded_in_part_and_finished_on_batches():
    def build():
        load = as_written(lambda file: resized_crop(tf.cast(tf.io.decode_jpeg(file, 3), tf.float32)) / 255)
        return slices(FILES).map(load).batch(3)

    fast = apply("move-crop crop-jpeg batch-map", build())
    assert fast.shape == "slices | map | batch(3) | map"
    assert_same_elements(fast, build())


def test_refusals():
    def codes(body, then=lambda dataset: dataset):
        applied = compiled("crop-jpeg", then(slices(FILES).map(as_written(body))))
        assert not applied.steps
        return [refusal.code for refusal in applied.refusals["crop-jpeg"]]

    assert codes(lambda file: (image := tf.io.decode_jpeg(file), image[:4])) == ["needs-whole"]
    assert codes(lambda file: tf.io.decode_jpeg(file, ratio=2)[:4]) == ["decoder-setting"]
    assert codes(lambda file: tf.io.decode_jpeg(file, fancy_upscaling=False)[:4]) == ["decoder-setting"]
    skipping = tf.data.Dataset.ignore_errors
    assert codes(lambda file: resized_crop(tf.io.decode_jpeg(file, 3)), skipping) == ["ignore-errors"]
