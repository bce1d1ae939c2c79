"""tf.data fuses and removes stages, counts elements and starts threads by rules of its own."""

import itertools

import keras
import pytest
import tensorflow as tf
from support.oracle import noise
from support.pipelines import Dataset, apply, assert_same_elements, slices

from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.frontend.lift import lift
from tfspeed.optimized import epochs
from tfspeed.refusal import Refusal

ROWS = noise(11, 4)
NUMBERS = [*map(str, range(40)), "n/a", *map(str, range(40))]


def large(x):
    return tf.tile(x, [1 << 19])


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("batch-map", lambda: slices(ROWS).shuffle(5, seed=1).map(tf.tanh).repeat(2).batch(3)),
        ("batch-map", lambda: slices(ROWS).shuffle(5, seed=1).map(tf.tanh).take(-1).repeat(2).batch(3)),
        (
            "batch-map",
            lambda: slices(ROWS).shuffle(5, seed=1).map(lambda x: x).repeat(2).map(tf.tanh).batch(3),
        ),
        ("batch-map", lambda: slices(ROWS).map(tf.tanh).shuffle(5, seed=1).repeat(2).batch(3)),
        ("shuffle-small", lambda: slices(ROWS).map(large).shuffle(11, seed=1).repeat(2).map(lambda x: x[:4])),
        ("prefetch gather-rows", lambda: slices(ROWS).shuffle(5, seed=1).repeat(2).batch(3)),
    ],
)
def test_a_seeded_shuffle_before_a_repeat_keeps_its_later_orders(name, build):
    assert_same_elements(apply(name, build()), build(), epochs=3)


def test_no_length_is_asserted_behind_a_mixture_that_only_seems_endless():
    def build():
        few = slices(NUMBERS[:30])
        mixture = Dataset.sample_from_datasets([few, few.repeat()], seed=1, stop_on_empty_dataset=True)
        return mixture.take(10**6 + 1).map(tf.strings.to_number).batch(8, drop_remainder=True)

    with pytest.raises(Refusal, match="said to be endless"):
        apply("batch-map", build())


def test_the_chooser_of_a_mixture_is_not_its_batch():
    assert batch_size(lift(Dataset.sample_from_datasets([slices(ROWS)] * 2)).root) is None
    assert batch_size(lift(Dataset.sample_from_datasets([slices(ROWS).batch(5)] * 2)).root) == 5


def test_a_shuffle_reshuffles_when_told_none():
    def build():
        dataset = slices(ROWS).shuffle(9, seed=1, reshuffle_each_iteration=None).batch(4)
        list(dataset)
        return dataset

    fast = apply("gather-rows", build())
    assert fast.shape.endswith("map")
    assert_same_elements(fast, build(), epochs=2)


@pytest.mark.parametrize(
    "nothing", [lambda d: d.repeat(1), lambda d: d.take(-1), lambda d: d.skip(0), lambda d: d.prefetch(0)]
)
def test_a_stage_that_does_nothing_does_not_hide_what_a_failed_batch_takes(nothing):
    def build():
        parsed = slices(NUMBERS).map(tf.strings.strip).map(tf.strings.to_number)
        return nothing(parsed).batch(3).ignore_errors()

    assert_same_elements(apply("batch-map", build(), verify=False), build())


def test_no_iterator_is_made_ahead_that_would_start_by_itself():
    options = tf.data.Options()
    options.experimental_warm_start = True
    dataset = slices(ROWS).map(keras.layers.GaussianNoise(1, seed=1)).prefetch(2).with_options(options)
    lifted = lift(dataset)
    assert not epochs.EpochStarter(lifted.root, dataset)._may_prepare


def test_a_map_that_mixes_a_batch_is_not_reordered_after_it_has_moved(tmp_path):
    with tf.io.TFRecordWriter(path := str(tmp_path / "rows"), "GZIP") as writer:
        for number in itertools.islice(NUMBERS, 24):
            writer.write(number)
    batches = (
        tf.data.TFRecordDataset([path] * 4, "GZIP").map(tf.strings.to_number).batch(4, drop_remainder=False)
    )
    mixing = batches.map(lambda x: tf.tile((x - tf.reduce_mean(x))[:, None], [1, 4096])).shuffle(1000)
    fast = apply("shuffle-small", mixing, verify=False)
    assert fast.shape.endswith("shuffle(1000) | map")
    assert fast.root.owner is not None


@pytest.mark.parametrize("reshuffles", [False, True])
@pytest.mark.parametrize("count", [2, None])
def test_a_shuffle_meets_the_errors_of_the_next_repetition_no_sooner(reshuffles, count):
    def build():
        shuffled = slices(NUMBERS).map(tf.strings.to_number).shuffle(99, 1, reshuffles)
        return shuffled.map(tf.tanh).repeat(count).batch(3).ignore_errors().take(50)

    fast = apply("batch-map", build(), verify=False)
    assert "batch(3) | map" in fast.shape
    assert_same_elements(fast, build())


def test_a_shuffle_is_not_parted_from_its_repeat_where_skipped_errors_would_come_later():
    rows = slices(NUMBERS).map(lambda text: large([tf.strings.to_number(text)])).shuffle(99).repeat()
    assert apply("shuffle-small", rows.batch(3).ignore_errors(), verify=False).codes == {"ignore-errors"}
