"""Datasets that do the same work share one cache, and no others do."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import Dataset, apply, assert_same_elements, compiled, slices

from tfspeed.autotune.probe import Prober
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.analysis.caching.identity import identity
from tfspeed.experiment.budget import Budget

ONCE = AccessPattern(direct=True, epochs=1)


def invert(number):
    return tf.linalg.inv(tf.eye(64) * (tf.cast(number, tf.float32) + 1))


def of_any_shape(number):
    return tf.linalg.qr(tf.eye(30 + number % 2) * tf.cast(number + 1, tf.float32)).r


def cached(dataset, names="cache", **options):
    return apply(names, dataset, verify=False, **options)


def test_a_later_trial_finds_the_cache_full_and_measures_nothing(monkeypatch):
    def trial(size, noise):
        def work(number):
            with tf.name_scope(f"layer_{size}"):
                return invert(number) + tf.random.normal([], stddev=noise, seed=1)

        return Dataset.range(12).shuffle(12, seed=size).map(work).batch(size)

    first = cached(trial(4, 1.0), "cache batch-map")
    list(first)
    storage = weakref.ref(first.storages[0])
    del first
    keras.backend.clear_session(free_memory=False)
    gc.collect()
    monkeypatch.setattr(Prober, "sample", lambda *_: pytest.fail("the work was measured again"))
    second = cached(trial(5, 2.0), "cache batch-map", access=ONCE, free_with_idle_bytes=0)
    assert (second.storages, second.storages[0].held()) == ([storage()], 12)
    assert_same_elements(second, trial(5, 2.0))


@pytest.mark.parametrize("work", [invert, of_any_shape], ids=["columns", "boxes"])
def test_folds_make_the_cache_grow_and_it_keeps_what_it_holds(work):
    def fold(start):
        return Dataset.range(start, start + 20).map(work)

    storages = set()
    for start in (0, 5, 25, 45):
        fast = cached(fold(start))
        storages.update(fast.storages)
        assert_same_elements(fast, fold(start), epochs=3)
        assert fast.storages[0].held() == start + 20
    [storage] = storages
    room = storage.room
    assert_same_elements(cached(fold(0)), fold(0))
    assert (storage.held(), storage.room) == (65, room)


def test_a_validation_set_shares_the_cache_whatever_is_done_to_its_labels():
    words = keras.layers.StringLookup(vocabulary=["a", "b"])
    training = slices(np.arange(8), ["a", "b"] * 4).map(lambda n, label: (invert(n), words(label)))
    validation = slices(np.arange(8, 12)).map(invert)
    fast = [cached(training), cached(validation)]
    for _ in range(3):
        assert_same_elements(fast[0], training)
        assert_same_elements(fast[1], validation)
    assert (fast[0].storages, fast[0].storages[0].held()) == (fast[1].storages, 12)


def test_trials_of_one_epoch_get_a_cache_once_their_examples_come_again():
    def codes(start):
        return cached(Dataset.range(start, start + 9).map(invert), access=ONCE).codes

    assert [codes(0), codes(100), codes(0)] == [{"read-once"}, {"read-once"}, set()]


def test_a_dataset_that_is_compiled_twice_is_still_read_once():
    prober, written = Prober(Budget(600)), Dataset.range(9).map(invert)
    assert not any(compiled("cache", written, ONCE, prober).steps for _ in range(2))


def with_array(last):
    table = tf.constant(np.r_[np.ones(999), last], tf.float32)
    return lambda n: invert(table[999 - n])


def with_table(last):
    pairs = tf.lookup.KeyValueTensorInitializer(np.arange(4), np.array([1, 2, 3, last]))
    table = tf.lookup.StaticHashTable(pairs, -1)
    return lambda n: invert(table.lookup(n))


@pytest.mark.parametrize("capturing", [with_array, with_table])
def test_what_is_captured_counts_by_its_contents(capturing):
    storages = []
    for last in (5, 6, 5):
        written = Dataset.range(4).map(capturing(last))
        fast = cached(written)
        assert_same_elements(fast, written)
        storages += fast.storages
    assert storages[0] is storages[2] is not storages[1]


def test_a_look_up_is_named_by_the_work_that_it_stands_for():
    works = (invert, lambda n: invert(n + 1), invert)
    one, other, again = (identity(compiled("cache", Dataset.range(4).map(f)).root.function) for f in works)
    assert one == again != other


def test_a_dataset_that_needs_every_bit_gets_none_that_another_has_rounded_in_a_batch():
    rows = np.random.default_rng(0).integers(0, 256, (32, 2400, 7)).astype("uint8")

    def work(row):
        return tf.math.log1p(tf.cumsum(tf.cast(row, tf.float32) / 64, axis=1)[0])

    def batches():
        return slices(rows).map(work).batch(16)

    def bits():
        return batches().map(lambda numbers: tf.bitcast(numbers, tf.int32))

    tolerant = cached(batches(), "cache batch-map")
    assert tolerant.shape == "slices | batch(16) | parallel_map(cache)"
    list(tolerant)
    exact = cached(bits())
    assert exact.storages == tolerant.storages != []
    assert_same_elements(exact, bits())
