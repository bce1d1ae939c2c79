"""BERT's pretraining input (Devlin et al.) with RoBERTa's dynamic masking, from pairs of tokenized segments.

The pair is trimmed and joined. Then 15% of its tokens are chosen, of which most are masked and some replaced.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.production import data

COUNT, BATCH, LENGTH, PREDICTIONS, RATE = 16_000, 64, 128, 20, 0.15
VOCABULARY, CLS, SEP, MASK = 30_522, 101, 102, 103
FEATURES = {
    "segment_a": tf.io.VarLenFeature(tf.int64),
    "segment_b": tf.io.VarLenFeature(tf.int64),
    "next_sentence_labels": tf.io.FixedLenFeature([1], tf.int64),
}
Example = dict[str, tf.Tensor]


def examples() -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    for _ in range(COUNT):
        a, b = (rng.integers(1000, VOCABULARY, rng.integers(8, 100)) for _ in range(2))
        yield {"segment_a": a, "segment_b": b, "next_sentence_labels": rng.integers(2)}


def decode(record: tf.Tensor) -> Example:
    parsed = tf.io.parse_single_example(record, FEATURES)
    dense = {k: tf.sparse.to_dense(v) if isinstance(v, tf.SparseTensor) else v for k, v in parsed.items()}
    return {key: tf.cast(value, tf.int32) for key, value in dense.items()}


def padded(values: tf.Tensor, length: int) -> tf.Tensor:
    result = tf.pad(values, [[0, length - tf.shape(values)[0]]])
    result.set_shape([length])
    return result


def joined(example: Example) -> Example:
    a, b, room = example["segment_a"], example["segment_b"], LENGTH - 3
    # The longer segment gives way first.
    a = a[: tf.maximum(room - tf.size(b), (room + 1) // 2)]
    b = b[: room - tf.size(a)]
    types = tf.concat([tf.zeros([tf.size(a) + 2], tf.int32), tf.ones([tf.size(b) + 1], tf.int32)], 0)
    tokens = tf.concat([[CLS], a, [SEP], b, [SEP]], 0)
    return {"tokens": tokens, "types": types, "next_sentence_labels": example["next_sentence_labels"]}


def masked(example: Example) -> Example:
    tokens = example["tokens"]
    candidates = tf.cast(tf.where(tf.not_equal(tokens, CLS) & tf.not_equal(tokens, SEP))[:, 0], tf.int32)
    wanted = tf.cast(tf.round(tf.cast(tf.size(tokens), tf.float32) * RATE), tf.int32)
    count = tf.minimum(PREDICTIONS, tf.maximum(1, wanted))
    positions = tf.sort(tf.random.shuffle(candidates)[:count])
    labels = tf.gather(tokens, positions)
    chance = tf.random.uniform(tf.shape(positions))
    others = tf.random.uniform(tf.shape(positions), 0, VOCABULARY, tf.int32)
    shown = tf.where(chance < 0.8, MASK, tf.where(chance < 0.9, others, labels))
    return {
        "input_word_ids": padded(tf.tensor_scatter_nd_update(tokens, positions[:, None], shown), LENGTH),
        "input_mask": padded(tf.ones_like(tokens), LENGTH),
        "input_type_ids": padded(example["types"], LENGTH),
        "masked_lm_positions": padded(positions, PREDICTIONS),
        "masked_lm_ids": padded(labels, PREDICTIONS),
        "masked_lm_weights": padded(tf.ones_like(labels, tf.float32), PREDICTIONS),
        "next_sentence_labels": example["next_sentence_labels"],
    }


def build() -> tf.data.Dataset:
    shards = tf.data.Dataset.from_tensor_slices(data.records(f"segment-pairs-{COUNT}", examples)).shuffle(8)
    records = shards.interleave(tf.data.TFRecordDataset, cycle_length=8, num_parallel_calls=tf.data.AUTOTUNE)
    dataset = records.shuffle(100)
    for step in (decode, joined, masked):
        dataset = dataset.map(step, tf.data.AUTOTUNE)
    return dataset.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
