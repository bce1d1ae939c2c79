"""DLRM's input (Naumov et al., 2019) from click logs in the layout of Criteo's: tab-separated, with gaps.

A line has a label, 13 counts and 26 hexadecimal categories. Counts are clipped at zero and their logarithm is
taken, each category is hashed into its own table, and most lines without a click are dropped.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks import files

LINES, DAYS, BATCH = 12_000, 8, 512
DENSE = 13
# Of the terabyte set, capped at 40 million rows.
TABLE_SIZES = (
    *(39_884_406, 39_043, 17_289, 7420, 20_263, 3, 7120, 1543, 63, 38_532_951, 2_953_546, 403_346, 10),
    *(2208, 11_938, 155, 4, 976, 14, 39_979_771, 25_641_295, 39_664_984, 585_935, 12_972, 108, 36),
)
SHARE_OF_NEGATIVES = 0.5


def logs() -> Path:
    def fill(folder: Path) -> None:
        rng = np.random.default_rng(0)
        for day in range(DAYS):
            count = LINES // DAYS
            counts = (rng.lognormal(2, 2, (count, DENSE)).astype(int) - 1).astype(str)
            ids = rng.zipf(1.2, (count, len(TABLE_SIZES))) % TABLE_SIZES * 2_654_435_761 % 2**32
            fields = np.hstack([counts, np.char.mod("%08x", ids)])
            fields[rng.random(fields.shape) < 0.12] = ""
            rows = np.hstack([(rng.random((count, 1)) < 0.25).astype(int).astype(str), fields])
            (folder / f"day_{day}").write_text("".join("\t".join(row) + "\n" for row in rows))

    return files.built(f"clicks-{LINES}", fill)


def parse(line):
    defaults = [[0.0]] * (1 + DENSE) + [[""]] * len(TABLE_SIZES)
    label, *fields = tf.io.decode_csv(line, defaults, field_delim="\t", use_quote_delim=False, na_value="-1")
    dense = tf.math.log(tf.maximum(tf.stack(fields[:DENSE]), 0.0) + 1.0)
    sparse = {}
    for number, (field, size) in enumerate(zip(fields[DENSE:], TABLE_SIZES, strict=True)):
        # Row 0 is kept for a missing value.
        hashed = tf.strings.to_hash_bucket_fast(field, size - 1) + 1
        sparse[str(number)] = tf.cast(tf.where(tf.equal(field, ""), tf.zeros_like(hashed), hashed), tf.int32)
    return {"dense_features": dense, "sparse_features": sparse}, tf.reshape(label, [1])


def is_kept(features, label):
    return tf.logical_or(label[0] > 0, tf.random.uniform([]) < SHARE_OF_NEGATIVES)


def weigh(features, label):
    return features, label, tf.where(label[0] > 0, 1.0, 1 / SHARE_OF_NEGATIVES)


def build() -> tf.data.Dataset:
    dataset = tf.data.Dataset.list_files(str(logs() / "day_*"), shuffle=True)
    dataset = dataset.interleave(
        lambda name: tf.data.TextLineDataset(name, buffer_size=1 << 20),
        cycle_length=DAYS,
        num_parallel_calls=tf.data.AUTOTUNE,
    )
    dataset = dataset.shuffle(8 * BATCH).map(parse, num_parallel_calls=tf.data.AUTOTUNE).filter(is_kept)
    dataset = dataset.map(weigh, num_parallel_calls=tf.data.AUTOTUNE).batch(BATCH, drop_remainder=True)
    options = tf.data.Options()
    options.deterministic = False
    options.threading.max_intra_op_parallelism = 1
    return dataset.prefetch(tf.data.AUTOTUNE).with_options(options)
