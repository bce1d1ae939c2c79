"""Stand in for a generator that no probe may run: with one of our own, and with files that are made up."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.facts import element_bytes
from tfspeed.compiler.analysis.generators import FETCH, NAMES_FILES, SMALL_ROW_BYTES, next_row_call
from tfspeed.compiler.backend.lower import build
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir import Stage
from tfspeed.compiler.ir.ops import memoized
from tfspeed.internals.data import datasets
from tfspeed.internals.data.datasets import Element

_FOLDER = "ram://tfspeed"  # in TensorFlow's memory
_WORDS = ["The", "quick,", "brown", "fox", "jumps", "over", "13", "lazy", "dogs!"]
_FILES, _SAMPLE_RATE = 5, 16_000


def without_end(barrier: Stage, elements: Sequence[Element]) -> tf.data.Dataset:
    """Return the elements over and over. For a generator, TensorFlow spends on each what it really does."""
    is_small = element_bytes(tuple(map(tf.TensorSpec.from_tensor, elements[0]))) <= SMALL_ROW_BYTES
    if next_row_call(barrier) is None or not is_small:
        return datasets.of_elements(elements, barrier.spec).repeat()
    if not (made := _made_for(barrier)):
        made.append(_generating(barrier, elements))
    return made[0]


@memoized  # Tracing a generator takes longer than a probe's reading.
def _made_for(_: Stage) -> list[tf.data.Dataset]:
    return []


def _generating(barrier: Stage, elements: Sequence[Element]) -> tf.data.Dataset:
    rows = [tuple(part.numpy() for part in element) for element in elements]
    specs = tuple(datasets.flat_specs(barrier.spec))
    own = tf.data.Dataset.from_generator(functools.partial(itertools.cycle, rows), output_signature=specs)
    if FETCH not in barrier.arguments:
        return datasets.with_spec(own, barrier.spec)
    stage = replace(lift(own).root, arguments=barrier.arguments, direct=barrier.direct)
    return datasets.with_spec(build(stage, [stage.source.owner]), barrier.spec, own)


def file_names(barrier: Stage, part: int, shape: tf.TensorShape, example: int) -> tf.Tensor:
    """Return made-up strings for a part of an element: names of files, if any part is one, or else words."""
    if not (kinds := barrier.arguments[NAMES_FILES]):
        texts = [" ".join(_WORDS[: 1 + (example + n) % len(_WORDS)]) for n in range(shape.num_elements())]
        return tf.constant(texts, tf.string, shape)
    decoder, sizes = kinds.get(part) or next(iter(kinds.values()))
    names = [
        _made_up_file(decoder, sizes, (example + part + n) % _FILES) for n in range(shape.num_elements())
    ]
    return tf.constant(names, shape=shape)


@functools.cache
def _made_up_file(decoder: str, sizes: tuple[int, ...], number: int) -> str:
    random = np.random.default_rng(number)
    if decoder == "DecodeWav":
        ending, contents = "wav", tf.audio.encode_wav(random.random(sizes, "float32") - 0.5, _SAMPLE_RATE)
    else:
        # Smooth with a little noise, it takes as long to decode as a photograph.
        smooth = tf.image.resize(random.random((12, 12, sizes[2]), "float32") * 240, sizes[:2])
        pixels = tf.cast(smooth + random.random(sizes, "float32") * 15, tf.uint8)
        is_png = decoder == "DecodePng" or sizes[2] not in (1, 3)
        ending, contents = (
            ("png", tf.io.encode_png(pixels, 1)) if is_png else ("jpg", tf.io.encode_jpeg(pixels))
        )
    # The names of a file and of its folder are often read as numbers.
    name = f"{_FOLDER}/{'-'.join(map(str, sizes))}/0/{number}.{ending}"
    tf.raw_ops.WriteFile(filename=name, contents=contents)
    return name
