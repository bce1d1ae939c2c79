"""T5's pretraining input (Raffel et al.): spans of a text are replaced by sentinels, and become the targets.

A random chunk of each document is taken. The chunks are joined and split again into equal pieces, whose noise
comes from stateless draws, with seeds from a dataset of random numbers.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.production import data

COUNT, BATCH, VOCABULARY, END = 6000, 32, 32_100, 1
DENSITY, MEAN_SPAN, LONGEST_CHUNK = 0.15, 3.0, 65_536
# A piece of so many tokens gives inputs and targets that just fill their lengths.
PIECE, LENGTHS = 568, {"inputs": 512, "targets": 114}
Example = dict[str, tf.Tensor]


def examples() -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    return ({"targets": rng.integers(3, 32_000, int(length))} for length in rng.lognormal(5.8, 0.9, COUNT))


def parse(record: tf.Tensor) -> Example:
    feature = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
    return {"targets": tf.cast(tf.io.parse_single_example(record, {"targets": feature})["targets"], tf.int32)}


def with_seeds(
    dataset: tf.data.Dataset, step: Callable[..., Example], count: int, seed: int
) -> tf.data.Dataset:
    seeds = tf.data.Dataset.random(seed).batch(2).batch(count)
    return tf.data.Dataset.zip(dataset, seeds).map(step, tf.data.AUTOTUNE)


def random_chunk(example: Example, seeds: tf.Tensor) -> Example:
    tokens = example["targets"]
    length = tf.shape(tokens)[0]
    chunks = tf.cast(tf.math.ceil(tf.cast(length, tf.float32) / LONGEST_CHUNK), tf.int32)
    start = LONGEST_CHUNK * tf.random.stateless_uniform([], seeds[0], 0, chunks, tf.int32)
    return {"targets": tokens[start : tf.minimum(start + LONGEST_CHUNK, length)]}


def without_padding(batch: Example) -> Example:
    tokens = tf.reshape(batch["targets"], [-1])
    return {"targets": tf.boolean_mask(tokens, tf.cast(tokens, tf.bool))}


def pieces(example: Example) -> tuple[Example, tf.Tensor]:
    tokens = example["targets"]
    count = tf.cast(tf.math.ceil(tf.cast(tf.size(tokens), tf.float32) / PIECE), tf.int32)
    padding = count * PIECE - tf.size(tokens)
    lengths = tf.concat([tf.repeat(PIECE, count - 1), [PIECE - padding]], axis=0)
    return {"targets": tf.reshape(tf.pad(tokens, [[0, padding]]), [-1, PIECE])}, lengths


def segment_lengths(items: tf.Tensor, segments: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Return the lengths of so many segments, none of them empty, into which the items fall at random."""
    starts = tf.cast(tf.range(items - 1) < segments - 1, tf.int32)
    order = tf.argsort(tf.random.stateless_uniform(tf.shape(starts), seed))
    numbers = tf.cumsum(tf.pad(tf.gather(starts, order), [[1, 0]]))
    return tf.math.segment_sum(tf.ones_like(numbers), numbers)


def noise_mask(length: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
    whole = tf.maximum(length, 2)
    noisy = tf.cast(tf.round(tf.cast(whole, tf.float32) * DENSITY), tf.int32)
    noisy = tf.minimum(tf.maximum(noisy, 1), whole - 1)
    spans = tf.maximum(tf.cast(tf.round(tf.cast(noisy, tf.float32) / MEAN_SPAN), tf.int32), 1)
    clean_and_noisy = [
        segment_lengths(whole - noisy, spans, seeds[1]),
        segment_lengths(noisy, spans, seeds[0]),
    ]
    starts = tf.cumsum(tf.reshape(tf.stack(clean_and_noisy, axis=1), [spans * 2]))[:-1]
    numbers = tf.cumsum(tf.math.unsorted_segment_sum(tf.ones_like(starts), starts, whole))
    return tf.equal(numbers % 2, 1)[:length]


def with_sentinels(tokens: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    follows_noise = tf.pad(noise[:-1], [[1, 0]])
    first = noise & ~follows_noise
    sentinels = VOCABULARY - tf.cumsum(tf.cast(first, tokens.dtype))
    return tf.boolean_mask(tf.where(first, sentinels, tokens), ~(noise & follows_noise))


def denoise(example: Example, seeds: tf.Tensor) -> Example:
    tokens = example["targets"]
    noise = noise_mask(tf.size(tokens), seeds[:2])
    return {"inputs": with_sentinels(tokens, noise), "targets": with_sentinels(tokens, ~noise)}


def ended(example: Example) -> Example:
    return {key: tf.concat([tokens[: LENGTHS[key] - 1], [END]], 0) for key, tokens in example.items()}


def padded(example: Example) -> Example:
    result = {}
    for key, tokens in example.items():
        tokens = tokens[: LENGTHS[key]]
        result[key] = tf.pad(tokens, [[0, LENGTHS[key] - tf.shape(tokens)[0]]])
        result[key].set_shape([LENGTHS[key]])
    return result


def for_the_model(example: Example) -> Example:
    targets = example["targets"]
    return {
        "encoder_input_tokens": example["inputs"],
        "decoder_target_tokens": targets,
        "decoder_input_tokens": tf.roll(targets, 1, 0) * tf.one_hot(0, LENGTHS["targets"], 0, 1),
        "decoder_loss_weights": tf.cast(targets > 0, tf.int32),
    }


def build() -> tf.data.Dataset:
    shards = tf.data.Dataset.from_tensor_slices(data.records(f"documents-{COUNT}", examples))
    records = shards.interleave(tf.data.TFRecordDataset, cycle_length=8, num_parallel_calls=tf.data.AUTOTUNE)
    texts = records.shuffle(1000).map(parse, tf.data.AUTOTUNE).filter(lambda x: tf.size(x["targets"]) > 0)
    texts = with_seeds(texts, random_chunk, 1, seed=1)
    texts = texts.padded_batch(128, {"targets": [-1]}).map(without_padding, tf.data.AUTOTUNE)
    texts = texts.filter(lambda x: tf.size(x["targets"]) > 0).map(pieces, tf.data.AUTOTUNE).unbatch()
    texts = texts.map(lambda x, length: {"targets": x["targets"][:length]}, tf.data.AUTOTUNE)
    dataset = with_seeds(texts, denoise, 6, seed=2)
    for step in (ended, padded, for_the_model):
        dataset = dataset.map(step, tf.data.AUTOTUNE)
    return dataset.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
