"""Measure the decoding that resizing ahead of time spares each epoch."""

import itertools
import statistics
import time

import tensorflow as tf

from tfspeed.experiment.timing import seconds_of
from tfspeed.records.sources.options import Options
from tfspeed.records.sources.source import PackSource, Row
from tfspeed.records.writing import images
from tfspeed.records.writing.examples import encode
from tfspeed.records.writing.workspace import Progress
from tfspeed.report.parts.pack import Savings

_SAMPLE, _LEAST_SAMPLE, _TURNS, _SECONDS = 8, 2, 2, 0.1


def measure_savings(source: PackSource, options: Options, progress: Progress) -> Savings:
    timed, deadline = [], time.monotonic() + _SECONDS
    for row in itertools.islice(next(iter(source.splits.values())).rows(0), _SAMPLE):
        if isinstance(row, Row) and (seconds := _decode_seconds(row, source, options)):
            timed.append(seconds)
        if len(timed) >= _LEAST_SAMPLE and time.monotonic() > deadline:
            break
    before, after = (statistics.fmean(side) for side in zip(*timed, strict=True)) if timed else (None, None)
    return Savings(progress.image_bytes_before, progress.image_bytes_after, len(timed), before, after)


def _decode_seconds(row: Row, source: PackSource, options: Options) -> tuple[float, float] | None:
    """Return the seconds to decode a row before and after packing, or None if TensorFlow cannot read it."""
    pairs = [
        (tf.constant(images.read_file(row.values[name])), tf.constant(image.data), tf.constant(image.size))
        for name, image in encode([row], source, options)[0].images
    ]

    def decode_original() -> None:
        for original, _, size in pairs:
            tf.raw_ops.ResizeBilinear(images=tf.expand_dims(tf.io.decode_jpeg(original, 3), 0), size=size)

    def decode_packed() -> None:
        for _, packed, _ in pairs:
            tf.io.decode_jpeg(packed, 3, dct_method="INTEGER_ACCURATE")

    try:
        with tf.device("CPU"):
            turns = [(seconds_of(decode_original), seconds_of(decode_packed)) for _ in range(_TURNS)]
    except tf.errors.InvalidArgumentError:
        return None
    return (min(turn[0] for turn in turns), min(turn[1] for turn in turns)) if pairs else None
