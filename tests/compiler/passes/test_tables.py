"""Tables that Keras's and tf.data's own helpers read or encode again in each epoch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.oracle import as_written, noise
from support.pipelines import apply, assert_rewrites, slices

from tfspeed.compiler.passes.caching import cache_rows

COLUMNS = {"cut": [["fair", "good", "ideal"][n % 3] for n in range(23)], "size": noise(23)}
LOOK_UP = keras.layers.StringLookup(vocabulary=["fair", "good"], output_mode="one_hot")


@pytest.fixture(autouse=True)
def free_look_ups(monkeypatch):
    monkeypatch.setattr(cache_rows, "_LOOK_UP_OPS", 0)


def batches():
    return slices(COLUMNS).shuffle(23, seed=1).batch(5)


def test_a_feature_space_encodes_each_row_once():
    features = {"cut": "string_categorical", "size": keras.utils.FeatureSpace.float_discretized(4)}
    space = keras.utils.FeatureSpace(features, crosses=[("cut", "size")], crossing_dim=8)
    space.adapt(slices(COLUMNS).batch(23))
    shape = "range | shuffle(23) | batch(5) | map(cache)"
    rewritten = assert_rewrites("gather-rows cache-rows", lambda: batches().map(as_written(space)), shape)
    assert [storage.held() for storage in rewritten.storages] == [23]


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x - tf.reduce_mean(x, 0), lambda x: x * tf.cast(tf.shape(x)[0], x.dtype), lambda x: x[::-1]],
    ids=["a mean", "the size", "the order"],
)
def test_an_encoding_that_depends_on_the_batch_is_not_kept(spoil):
    encoded = batches().map(as_written(lambda rows: spoil(tf.cast(LOOK_UP(rows["cut"]), tf.float32))))
    assert not apply("gather-rows cache-rows", encoded, verify=False).storages


@pytest.mark.parametrize(("readers", "is_in_line"), [(1, True), (2, False)])
def test_csv_files_that_are_read_one_by_one_need_no_thread(readers, is_in_line, tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.csv").write_text(
            "a,b\n" + "".join(f"{number},{n}\n" for n in range(number + 2))
        )

    def build():
        return tf.data.experimental.make_csv_dataset(
            str(tmp_path / "*.csv"), 2, num_epochs=2, shuffle_seed=1, num_parallel_reads=readers
        )

    rewritten = apply("read-in-line", build())
    assert bool(rewritten.compilation.root is not rewritten.compilation.lifted.root) == is_in_line
    for ours, theirs in zip(rewritten, build(), strict=True):
        np.testing.assert_equal(
            tf.nest.map_structure(np.asarray, ours), tf.nest.map_structure(np.asarray, theirs)
        )
