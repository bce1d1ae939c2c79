"""A running iterator changes over to the fast form, and gives what it would have given.

Set TFSPEED_TEST_SEEDS to a range such as 100:400 to try other random pipelines.
"""

import itertools
import os
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.fuzzing.random_pipelines import KINDS, pipeline
from support.pipelines import Dataset, apply, parts, slices

from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.stages import describe
from tfspeed.internals.callers import Holder
from tfspeed.internals.data import datasets, outlines
from tfspeed.internals.data.switchable import Switchable
from tfspeed.optimized import handover
from tfspeed.optimized.bookmark import Bookmark, own_generators
from tfspeed.settings import REWRITES

SEEDS = range(*map(int, os.environ.get("TFSPEED_TEST_SEEDS", "0:8").split(":")))
Failure = tf.errors.OpError  # By another name, so that a function shows no sign of catching it.


def is_possible(dataset):
    return datasets.ends_unnoticed(dataset) and handover.is_possible(lift(dataset).root, dataset.options())


def changing_over(dataset, after, names="batch-map gather-rows", is_expected=lambda *_: True, between=tuple):
    """An iterator that has changed over after so many elements, those elements, and why it has not."""
    bookmark, iterator = Bookmark(own_generators(dataset)), Switchable.adopt(iter(dataset))
    bookmark.note_first_read(outlines.seed_variables(dataset))
    first = list(itertools.islice(iterator, after))
    fast = apply(names, dataset, AccessPattern(), verify=False, takeover=True)
    between()
    return iterator, first, handover.hand_over(iterator, fast, bookmark, Holder.ITER, is_expected)


def numbers(batches):
    return [round(float(number), 4) for batch in batches for number in np.ravel(batch)]


def rows(count=12):
    return slices(np.arange(count, dtype="float32"))


def with_a_layer():
    noise = keras.layers.GaussianNoise(1.0, seed=3)
    return rows().shuffle(12, seed=1).map(lambda x: noise(x[None], training=True)).batch(3)


SEEDED = {
    "two shuffles": lambda: rows().shuffle(5, seed=1).map(lambda x: x * 2).shuffle(9, seed=2).batch(3),
    "draws": lambda: rows().shuffle(9, seed=1).map(lambda x: x + tf.random.uniform([], seed=3)).batch(3),
    "repeated": lambda: rows(4).shuffle(4, seed=1).repeat(3).map(lambda x: x * 2).batch(3),
    "a layer": with_a_layer,
}


@pytest.mark.parametrize(("name", "after"), [*((name, 2) for name in SEEDED), ("two shuffles", 0)])
def test_this_epoch_and_the_next_keep_every_order_and_draw(name, after):
    written, dataset = SEEDED[name](), SEEDED[name]()
    iterator, first, reason = changing_over(dataset, after)
    assert reason is None
    assert numbers([*first, *iterator, *dataset]) == numbers([*written, *written])


@pytest.mark.parametrize("repeats_first", [True, False])
def test_an_unseeded_shuffle_loses_and_repeats_no_example(repeats_first):
    shuffled = rows(20).map(lambda x: x + 1).shuffle(20)
    dataset = (shuffled.repeat() if repeats_first else shuffled).batch(6).repeat()
    iterator, first, reason = changing_over(dataset, 5)
    seen = numbers([*first, *itertools.islice(iterator, 9)])
    assert reason is None
    assert [sorted(seen[start : start + 20]) for start in (0, 20, 40)] == [list(range(1, 21))] * 3


@pytest.mark.parametrize("name", ["draws", "repeated"])
def test_other_elements_on_the_way_leave_the_iterator_as_written(name):
    iterator, first, reason = changing_over(SEEDED[name](), 2, is_expected=lambda number, _: number < 2)
    assert reason == "a second reading did not give the same elements"
    assert numbers([*first, *iterator]) == numbers(SEEDED[name]())


@pytest.mark.parametrize("rerandomizes", [False, True])
def test_an_unseeded_mixture_loses_and_repeats_no_example(rerandomizes):
    halves = [Dataset.range(30), Dataset.range(30, 60)]
    mixed = Dataset.sample_from_datasets(halves, rerandomize_each_iteration=rerandomizes)
    iterator, first, reason = changing_over(mixed.map(lambda x: x + 1).batch(3), 10)
    assert (reason is None, sorted(numbers([*first, *iterator]))) == (rerandomizes, list(range(1, 61)))


def test_an_interrupt_on_the_way_leaves_the_iterator_in_its_place():
    def interrupt(*_):
        raise KeyboardInterrupt

    dataset = with_a_layer()
    bookmark, iterator = Bookmark(own_generators(dataset)), Switchable.adopt(iter(dataset))
    bookmark.note_first_read(outlines.seed_variables(dataset))
    first, fast = next(iterator), apply("batch-map", dataset, verify=False, takeover=True)
    with pytest.raises(KeyboardInterrupt):
        handover.hand_over(iterator, fast, bookmark, Holder.ITER, interrupt)
    assert numbers([first, *iterator]) == numbers(with_a_layer())


def test_files_that_the_script_has_moved_away_cost_it_no_example(tmp_path):
    for number in range(12):
        (tmp_path / str(number)).write_text(str(number))
    names = Dataset.range(12).map(lambda n: f"{tmp_path}/" + tf.as_string(n))
    dataset = names.map(lambda name: tf.strings.to_number(tf.io.read_file(name))).batch(3)
    iterator, first, reason = changing_over(dataset, 2, between=(tmp_path / "1").unlink)
    assert reason is not None
    assert numbers([*first, *iterator]) == list(range(12))


def test_an_iterator_is_saved_after_it_has_changed_over(tmp_path):
    iterator, _, reason = changing_over(SEEDED["two shuffles"](), 1)
    next(iterator)
    path = tf.train.Checkpoint(iterator=iterator).save(tmp_path / "saved")
    restored = iter(SEEDED["two shuffles"]())
    tf.train.Checkpoint(iterator=restored).restore(path)
    assert reason is None
    assert numbers(restored) == numbers(iterator) == numbers(SEEDED["two shuffles"]())[6:]


def test_an_iterator_that_may_be_saved_stays_as_written():
    dataset, kept = SEEDED["two shuffles"](), tf.Module()
    bookmark, kept.iterator = Bookmark(own_generators(dataset)), Switchable.adopt(iter(dataset))
    fast = apply("batch-map", dataset, verify=False, takeover=True)
    assert "may save" in handover.hand_over(kept.iterator, fast, bookmark, Holder.ITER, lambda *_: True)


def files():
    return slices(["a", "b"]).map(tf.io.read_file)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: files().shuffle(2).repeat().batch(2), True),
        (lambda: tf.data.TFRecordDataset("a").filter(lambda record: record != "").shuffle(2).repeat(), True),
        (lambda: files().filter(lambda text: text != ""), False),
        (lambda: rows().cache().batch(2), False),
        (lambda: Dataset.sample_from_datasets([rows(), rows()]), False),
        (lambda: Dataset.sample_from_datasets([rows(), rows()], seed=1), True),
        (lambda: Dataset.sample_from_datasets([rows(), rows()], rerandomize_each_iteration=True), True),
        (lambda: rows().map(tf.negative, 2, deterministic=False), False),
        (lambda: rows().filter(lambda _: tf.random.uniform([]) < 0.5), False),
        (lambda: rows().map(lambda x: tf.numpy_function(np.abs, [x], tf.float32)), False),
    ],
)
def test_only_what_a_second_reading_repeats_can_change_over(build, expected):
    assert is_possible(build()) == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_pipeline_gives_what_it_gave(seed):
    def build():
        dataset = pipeline(seed * len(KINDS))
        # Seeded draws before a `take` that is repeated are a race.
        return dataset.repeat(2) if seed % 2 and "take" not in describe(lift(dataset).root) else dataset

    try:
        written = build()
        epochs = [list(map(parts, written)) for _ in range(2)]
    except Failure:
        pytest.skip("it has a bad example")
    if not is_possible(dataset := build()):
        pytest.skip("it cannot change over")
    after = random.Random(seed).randint(0, len(epochs[0]))
    iterator, first, reason = changing_over(dataset, after, " ".join(REWRITES))
    got = [*map(parts, [*first, *iterator]), *map(parts, dataset)]
    assert reason is None or "would not meet" in reason
    for element, original in zip(got, [*epochs[0], *epochs[1]], strict=True):
        for part, reference in zip(element, original, strict=True):
            if np.issubdtype(reference.dtype, np.inexact):
                np.testing.assert_allclose(part, reference, rtol=1e-4, atol=1e-5)
            else:
                np.testing.assert_array_equal(part, reference)
