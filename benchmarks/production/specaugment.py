"""A speech recognizer's input with SpecAugment (Park et al.), as Conformer models are trained.

Utterances of varying length become normalized log-mel spectrograms, in which bands of frequencies and
stretches of time are masked. They are batched with others of about their length.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.production import data

COUNT, RATE, BINS = 512, 16_000, 80
FREQUENCY_MASKS, WIDEST_BAND, TIME_MASKS, LONGEST_SHARE = 2, 27, 10, 0.05
BOUNDARIES, BATCHES = [300, 450, 600, 750], [32, 24, 16, 12, 8]
FEATURES = {"audio": tf.io.FixedLenFeature([], tf.string), "labels": tf.io.VarLenFeature(tf.int64)}
Example = dict[str, tf.Tensor]


def examples() -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    for seconds in rng.triangular(1.5, 5, 9, COUNT):
        # A hum in noise: a spectrogram costs the same whatever it shows.
        time = np.arange(int(seconds * RATE), dtype="float32") / RATE
        sound = 0.3 * np.sin(time * rng.uniform(900, 1600)) + rng.normal(0, 0.02, len(time))
        wav = tf.audio.encode_wav(sound.astype("float32")[:, None], RATE).numpy()
        yield {"audio": wav, "labels": rng.integers(1, 1024, int(seconds * 4))}


def log_mel(signal: tf.Tensor) -> tf.Tensor:
    signal /= tf.reduce_max(tf.abs(signal)) + 1e-9
    signal = tf.concat([signal[:1], signal[1:] - 0.97 * signal[:-1]], 0)
    power = tf.square(tf.abs(tf.signal.stft(signal, 400, 160, 512, pad_end=True)))
    weights = tf.signal.linear_to_mel_weight_matrix(BINS, power.shape[-1], RATE, 0.0, RATE / 2)
    features = tf.math.log(tf.tensordot(power, weights, 1) + 1e-6)
    return (features - tf.reduce_mean(features, 0)) / tf.sqrt(tf.math.reduce_variance(features, 0) + 1e-9)


def featurize(record: tf.Tensor) -> Example:
    parsed = tf.io.parse_single_example(record, FEATURES)
    signal = tf.reshape(tf.audio.decode_wav(parsed["audio"], desired_channels=1).audio, [-1])
    return {"features": log_mel(signal), "labels": tf.cast(tf.sparse.to_dense(parsed["labels"]), tf.int32)}


def masked(features: tf.Tensor, axis: int, widest: tf.Tensor | int) -> tf.Tensor:
    frames, bins = tf.unstack(tf.shape(features))
    length = (frames, bins)[axis]
    width = tf.minimum(tf.random.uniform([], 0, widest, tf.int32), length)
    start = tf.random.uniform([], 0, length - width + 1, tf.int32)
    shapes = [
        [size, bins] if axis == 0 else [frames, size] for size in (start, width, length - start - width)
    ]
    return features * tf.concat([tf.ones(shapes[0]), tf.zeros(shapes[1]), tf.ones(shapes[2])], axis)


def augment(example: Example) -> Example:
    features, labels = example["features"], example["labels"]
    frames = tf.shape(features)[0]
    for _ in range(FREQUENCY_MASKS):
        features = masked(features, 1, WIDEST_BAND)
    for _ in range(TIME_MASKS):
        features = masked(features, 0, tf.cast(tf.cast(frames, tf.float32) * LONGEST_SHARE, tf.int32) + 1)
    return {
        "features": tf.expand_dims(features, -1),
        "frames": frames,
        "labels": labels,
        "label_count": tf.size(labels),
        "predictions": tf.concat([[0], labels], 0),
    }


def build() -> tf.data.Dataset:
    shards = tf.data.Dataset.from_tensor_slices(data.records(f"utterances-{COUNT}", examples)).shuffle(8)
    records = shards.interleave(tf.data.TFRecordDataset, cycle_length=8, num_parallel_calls=tf.data.AUTOTUNE)
    dataset = records.shuffle(100).map(featurize, tf.data.AUTOTUNE).map(augment, tf.data.AUTOTUNE)
    batches = dataset.bucket_by_sequence_length(lambda example: example["frames"], BOUNDARIES, BATCHES)
    return batches.prefetch(tf.data.AUTOTUNE)
