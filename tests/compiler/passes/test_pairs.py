"""Each pass as a pair of texts in pairs.txt: the IR before it, and after it. No pipeline is run."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import Dataset, slices

from tfspeed.autotune.loaders.permission import Permission
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.analysis.target import Cut, Survey, TargetMachine
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.compile import CompiledPipeline, compile
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.printer import print_pipeline
from tfspeed.compiler.pass_list import CLEANUP_PASSES, PASSES
from tfspeed.experiment.budget import Budget

ACCESS = AccessPattern(direct=True, epochs=10, allow=frozenset({"reorder", "pure-python"}))
ROWS, PICTURES = np.zeros((8, 3), "float32"), np.zeros((8, 128, 128), "uint8")
NAMES = ["a", "b"]


def noisy(x):
    return x + tf.random.uniform([3])


def widened(picture):
    return tf.cast(picture, tf.int32)


def records(name):
    return tf.data.TFRecordDataset(name, "GZIP", 1024)


def lines_of(name):
    return tf.data.TextLineDataset(name, buffer_size=1024).map(tf.strings.length)


def one_of_two(x, n):
    y = tf.cond(n == 0, lambda: -x, lambda: x)
    return tf.cond(n == 1, lambda: tf.abs(y), lambda: y)


def table(name):
    return tf.data.experimental.CsvDataset(name, [0.0], buffer_size=1024)


def hashed(rows):
    return tf.strings.to_hash_bucket_fast(
        tf.as_string(tf.strings.to_hash_bucket_fast(tf.as_string(rows), 9)), 5
    )


def counting():
    yield from range(4)


# By the pass that the pair is about. A cleanup pass comes with the pass that calls for it.
PIPELINES = {
    "hoist-map": lambda: slices(NAMES).flat_map(lines_of),
    "gather-windows": lambda: slices(ROWS).window(2, 1, drop_remainder=True).flat_map(lambda w: w.batch(2)),
    "gather-slices": lambda: Dataset.range(6).map(lambda i: tf.constant(ROWS)[i : i + 2]),
    "fold-filter": lambda: slices(range(8)).filter(lambda n: n > 2),
    "read-in-line": lambda: slices(NAMES).apply(tf.data.experimental.parallel_interleave(table, 1)),
    "count-up": lambda: Dataset.counter(5),
    "hoist-filter": lambda: (
        slices(PICTURES, range(8)).map(lambda x, y: (widened(x), y)).filter(lambda _, y: y > 2)
    ),
    "merge-branches": lambda: Dataset.choose_from_datasets(
        [Dataset.range(n).map(tf.negative) for n in (2, 3)], Dataset.range(2)
    ),
    "drop-unused": lambda: slices(PICTURES).map(lambda x: (x, widened(x))).map(lambda x, _: x // 2),
    "move-crop": lambda: slices(PICTURES).map(lambda x: widened(x)[:32]),
    "unbatch-map": lambda: (
        slices(np.zeros((8, 8, 8, 1), "float32"))
        .batch(4)
        .map(lambda x: tf.image.resize(x, [2, 2], "nearest"))
    ),
    "skip-branches": lambda: slices(ROWS, range(8)).map(one_of_two),
    "cache": lambda: slices(NAMES).map(lambda name: tf.io.decode_png(tf.io.read_file(name), 3)),
    "parallel-decode": lambda: slices(NAMES).map(lambda name: (tf.io.read_file(name), tf.random.uniform([]))),
    "crop-jpeg": lambda: slices(NAMES).map(
        lambda jpeg: tf.slice(tf.io.decode_jpeg(jpeg, 3), [0, 0, 0], [8, 8, 3])
    ),
    "cache-generator": lambda: Dataset.from_generator(counting, output_signature=tf.TensorSpec([], tf.int32)),
    "shuffle-small": lambda: slices(PICTURES).repeat(500).map(widened).shuffle(4000),
    "tile-channels": lambda: Dataset.range(8).map(lambda n: tf.ones([n, n, 3]) / [1.0, 2.0, 3.0]),
    "fuse-pairs": lambda: Dataset.range(8).map(
        lambda n: tf.reduce_min(tf.range(n)[:, None] - np.arange(2048), 0)
    ),
    "batch-loop": lambda: slices(ROWS).map(lambda x: tf.map_fn(tf.negative, tf.tile(x, [8]))),
    "chunk-map": lambda: slices(range(8)).filter(lambda n: n > 2),
    "batch-map": lambda: slices(ROWS).map(tf.reduce_max).shuffle(8).batch(4),
    "join-rows": lambda: Dataset.range(8).map(tf.range).unbatch().batch(4),
    "gather-rows": lambda: slices(ROWS).shuffle(8).batch(4),
    "cache-rows": lambda: Dataset.range(8).batch(4096).map(hashed),
    "chunk-choices": lambda: Dataset.sample_from_datasets([Dataset.range(2), Dataset.range(3)], seed=1),
    "fetch-rows": lambda: (
        Dataset.from_generator(counting, output_signature=tf.TensorSpec([], tf.int32)).shuffle(3).batch(2)
    ),
    "merge-maps": lambda: slices(range(8)).map(lambda n: n + 1).map(lambda m: m * 2),
    "fuse": lambda: slices(PICTURES).map(lambda x: widened(x) * 2 + 1),
    "parallel-map": lambda: slices(ROWS).map(lambda x: tf.sign(x + tf.random.uniform([3], seed=1))),
    "python-workers": lambda: slices(ROWS).map(lambda x: tf.numpy_function(np.sign, [x], tf.float32)),
    "parallel-read": lambda: slices(NAMES).flat_map(records),
    "reorder": lambda: slices(NAMES).map(tf.io.read_file, 2),
    "read-ahead": lambda: slices(ROWS).batch(4).map(noisy),
    "prefetch": lambda: slices(ROWS),
    "chunk-map rebatch": lambda: slices(range(8)).filter(lambda n: n > 2).batch(4),
    "prefetch fit-buffers": lambda: slices(PICTURES).batch(4),
    "batch-map direct-calls": lambda: slices(range(8)).map(tf.negative).batch(4),
}
_, *SECTIONS = re.split(r"^=== (.*)\n", (Path(__file__).parent / "pairs.txt").read_text(), flags=re.M)
PAIRS = dict(zip(SECTIONS[::2], SECTIONS[1::2], strict=True))


def whole_site(site):
    return Survey([Cut([site.chain.function.ops.index(op) for op in site.ops], 1000, 0.01, 100)], 2, True)


def pair_of(title):
    # There is room for three batches of pictures.
    target = TargetMachine(
        free_bytes=200_000 if "fit-buffers" in title else 1 << 30, has_direct_calls="direct" in title
    )
    permission = Permission(Allocator())
    access = AccessPattern() if title == "fetch-rows" else ACCESS
    lifted, _ = permission.apply(lift(PIPELINES[title]()), access, Budget(600))
    permission.close()
    after = compile(
        CompiledPipeline.as_written(lifted), title.split()[:1], ACCESS, target, whole_site, check=True
    )
    return "--- becomes\n".join(
        print_pipeline(root, source_lines=False) for root in (lifted.root, after.root)
    )


@pytest.mark.parametrize("title", PIPELINES)
def test_a_pass_turns_one_text_into_the_other(title, monkeypatch):
    monkeypatch.setattr("tfspeed.compiler.passes.batching.chunk_choices._CHOICES", 2)
    pair = pair_of(title)
    assert pair.strip() == PAIRS[title].strip()
    for text in pair.split("--- becomes\n"):
        ast.parse(text)


def test_every_pass_has_a_pair():
    assert [title.split()[-1] for title in PAIRS] == [entry.name for entry in (*PASSES, *CLEANUP_PASSES)]


def test_the_text_quotes_the_lines_that_the_ops_came_from():
    text = str(compile(slices(ROWS).map(noisy).batch(4), ["batch-map"]))
    line = noisy.__code__.co_firstlineno + 1
    assert f"    # test_pairs.py:{line}: return x + tf.random.uniform([3])\n" in text
