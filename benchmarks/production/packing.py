"""Sequence packing for translation, as T5 (Raffel et al.) and Flax's examples feed a Transformer.

Sentence pairs are joined until the next would not fit, and get segment numbers and positions. A loop
over each padded batch does that, and collects the full rows in TensorArrays.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.production import data

COUNT, BATCH, LENGTH, END = 24_000, 32, 256, 2
KEYS = ("inputs", "targets")
COLUMNS = (*KEYS, *(f"{key}_position" for key in KEYS))
Example = dict[str, tf.Tensor]


def examples() -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    for length in rng.lognormal(3.2, 0.6, COUNT):
        yield {key: rng.integers(3, 32_000, int(length * rng.uniform(0.8, 1.2)) + 1) for key in KEYS}


def parse(record: tf.Tensor) -> Example:
    parsed = tf.io.parse_single_example(record, dict.fromkeys(KEYS, tf.io.VarLenFeature(tf.int64)))
    return {key: tf.concat([tf.cast(tf.sparse.to_dense(parsed[key]), tf.int32), [END]], 0) for key in KEYS}


def is_short_enough(example: Example) -> tf.Tensor:
    return tf.maximum(tf.shape(example["inputs"])[0], tf.shape(example["targets"])[0]) < LENGTH + 1


def flushed(row: Example, rows: dict[str, tf.TensorArray]) -> tuple[Example, dict[str, tf.TensorArray]]:
    padded = {key: tf.pad(row[key], [[0, LENGTH - tf.size(row[key])]]) for key in COLUMNS}
    written = {key: rows[key].write(rows[key].size(), padded[key]) for key in COLUMNS}
    return {key: tf.zeros([0], tf.int32) for key in COLUMNS}, written


def pack(batch: Example) -> Example:
    def add(index: tf.Tensor, row: Example, rows: dict[str, tf.TensorArray]) -> tuple[Any, ...]:
        pair, fits = {}, True
        for key in KEYS:
            tokens = batch[key][index]
            pair[key] = tokens[: tf.reduce_sum(tf.cast(tf.not_equal(tokens, 0), tf.int32))]
            fits = tf.logical_and(fits, tf.size(row[key]) + tf.size(pair[key]) <= LENGTH)
        before, rows = tf.cond(fits, lambda: (row, rows), lambda: flushed(row, rows))
        after = {}
        for key in KEYS:
            tokens, positions = pair[key][:LENGTH], f"{key}_position"
            after[key] = tf.concat([before[key], tokens], 0)
            after[positions] = tf.concat([before[positions], tf.range(tf.size(tokens))], 0)
        return index + 1, after, rows

    empty = {key: tf.zeros([0], tf.int32) for key in COLUMNS}
    arrays = {key: tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=[LENGTH]) for key in COLUMNS}
    shapes = (tf.TensorShape([]), *(dict.fromkeys(COLUMNS, tf.TensorShape(s)) for s in ([None], None)))
    _, row, rows = tf.while_loop(
        lambda *_: True, add, (0, empty, arrays), shapes, maximum_iterations=tf.shape(batch["inputs"])[0]
    )
    packed = {key: array.stack() for key, array in flushed(row, rows)[1].items()}
    for key in KEYS:
        starts = tf.cast(tf.equal(packed[f"{key}_position"], 0), tf.int32)
        packed[f"{key}_segmentation"] = tf.cumsum(starts, axis=1) * tf.cast(packed[key] != 0, tf.int32)
    return packed


def build() -> tf.data.Dataset:
    shards = tf.data.Dataset.from_tensor_slices(data.records(f"sentence-pairs-{COUNT}", examples))
    records = shards.interleave(tf.data.TFRecordDataset, cycle_length=4, num_parallel_calls=tf.data.AUTOTUNE)
    pairs = records.map(parse, tf.data.AUTOTUNE).filter(is_short_enough).shuffle(1024)
    pairs = pairs.map(lambda pair: {key: pair[key][:LENGTH] for key in KEYS}, tf.data.AUTOTUNE)
    rows = pairs.padded_batch(LENGTH, {key: [-1] for key in KEYS}).map(pack, tf.data.AUTOTUNE).unbatch()
    rows = rows.map(
        lambda row: {key: tf.reshape(part, [LENGTH]) for key, part in row.items()}, tf.data.AUTOTUNE
    )
    return rows.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
