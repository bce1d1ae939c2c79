"""parallel-read and reorder."""

from dataclasses import replace

import pytest
import tensorflow as tf
from support.pipelines import DIRECT, apply, assert_same_elements, compiled, slices

from tfspeed.autotune.probe import Prober
from tfspeed.autotune.verify import Verifier
from tfspeed.compiler.compile import CompiledPipeline
from tfspeed.compiler.frontend.lift import lift
from tfspeed.experiment.budget import Budget
from tfspeed.refusal import Refusal

ANY_ORDER = replace(DIRECT, allow=frozenset({"reorder"}))


@pytest.fixture
def files(tmp_path):
    paths = [str(tmp_path / f"{n}.tfrecord.gz") for n in range(6)]
    for path, length in zip(paths, [5, 0, 9, 1, 4, 7], strict=True):
        with tf.io.TFRecordWriter(path, "GZIP") as writer:
            for n in range(length):
                writer.write(f"{path} {n}")
    return paths


def read(path):
    return tf.data.TFRecordDataset(path, "GZIP")


def proposals(name, dataset, access=ANY_ORDER):
    applied = compiled(name, dataset, access)
    return ["rewrite" for step in applied.steps for _ in step.rewrites] + [
        refusal.code for refusal in applied.refusals[name]
    ]


@pytest.mark.parametrize("cycle", [None, (3, 1), (2, 4)])
def test_compressed_files_are_read_ahead_in_the_same_order(files, cycle):
    written = slices(files).interleave(read, *cycle) if cycle else read(files)
    assert proposals("parallel-read", written) == ["rewrite"]
    assert_same_elements(apply("parallel-read", written), written)


def test_what_parallel_read_declines(files):
    assert proposals("parallel-read", tf.data.TFRecordDataset(files)) == []
    assert proposals("parallel-read", slices(files).interleave(tf.data.TFRecordDataset, 2)) == []
    assert proposals("parallel-read", slices(files).interleave(read)) == ["cycle-length"]
    assert proposals("parallel-read", read(files).ignore_errors()) == ["ignore-errors"]
    assert proposals("parallel-read", slices(files).flat_map(lambda path: read(path).shuffle(3))) == [
        "not-pure"
    ]
    repeated = slices(files).shuffle(6, seed=1).repeat().flat_map(read).take(9)
    assert proposals("parallel-read", repeated) == ["read-ahead"]


@pytest.mark.parametrize("names", ["reorder", "parallel-read reorder"])
def test_interleaved_files_give_the_same_examples(files, names):
    written = read(files).batch(4)
    assert proposals("reorder", written, DIRECT) == []
    assert proposals("reorder", written) == ["rewrite"]
    got, expected = (
        sorted(d.unbatch().as_numpy_iterator()) for d in (apply(names, written, ANY_ORDER), written)
    )
    assert got == expected


def test_the_verifier_notices_other_examples(files):
    root = (lifted := lift(read(files))).root
    other = replace(
        compiled("reorder", CompiledPipeline(lifted, root), ANY_ORDER).root,
        functions=lift(slices(files).flat_map(lambda path: read(path).skip(1))).root.functions,
    )
    with pytest.raises(Refusal, match="other examples"):
        Verifier(root, Prober(Budget(60))).check(other)


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        (lambda d: d.shuffle(4, seed=1).batch(2, drop_remainder=True).repeat(), "rewrite"),
        (lambda d: d.take(3), "selects"),
        (lambda d: d.skip(3), "selects"),
        (lambda d: d.shard(2, 0), "selects"),
        (lambda d: d.enumerate(), "selects"),
        (lambda d: d.batch(4, drop_remainder=True), "selects"),
        (lambda d: d.batch(4).map(lambda batch: batch[0]), "selects"),
        (lambda d: d.batch(4).ignore_errors(), "selects"),
        (lambda d: d.map(lambda x: (x, tf.random.uniform([], seed=1))), "order"),
    ],
)
def test_a_map_gives_up_its_order_only_where_the_examples_stay(files, then, expected):
    assert proposals("reorder", then(slices(files).map(tf.io.read_file, 2))) == [expected]


def test_examples_stay_in_their_epoch(files):
    assert proposals("reorder", slices(files).repeat(2).map(tf.io.read_file, 2)) == ["epochs"]
    assert proposals("reorder", read(files), replace(ANY_ORDER, may_stop=True)) == ["selects"]
