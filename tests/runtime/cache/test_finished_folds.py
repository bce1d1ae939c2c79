"""The cache of a dataset that is no longer read gives its memory back."""

import gc
import weakref
from dataclasses import replace

import pytest
import tensorflow as tf
from support.pipelines import DIRECT, Dataset, apply, assert_same_elements

from tfspeed.autotune import search
from tfspeed.runtime import memory
from tfspeed.runtime.cache.store import stores_of
from tfspeed.settings import Settings

COUNT = 16
BUDGET = 400_000  # for one fold of 16 KiB examples, and a part of another


@pytest.fixture(autouse=True)
def an_empty_budget(monkeypatch):
    monkeypatch.setattr(memory, "_claims", weakref.WeakKeyDictionary())
    monkeypatch.setattr(memory, "_last_read", weakref.WeakKeyDictionary())


def written(number):
    return Dataset.range(COUNT).map(lambda i: tf.linalg.inv(tf.eye(64) * tf.cast(i + 1 + number, tf.float32)))


def fold(number):
    return apply("cache", written(number), replace(DIRECT, memory=BUDGET), verify=False)


def held(fast):
    return stores_of(fast.root)[0].held()


def test_a_finished_fold_that_the_script_keeps_makes_way_and_can_come_back():
    folds = []
    for number in range(3):
        folds.append(fold(number))
        assert_same_elements(folds[-1], written(number))
        assert list(map(held, folds)) == [0] * number + [COUNT]
        assert sum(stores_of(fast.root)[0].storage.room for fast in folds) <= BUDGET
    assert_same_elements(folds[0], written(0), epochs=8)
    assert list(map(held, folds)) == [COUNT, 0, 0]


def test_two_datasets_that_take_turns_do_not_go_on_emptying_each_other():
    training, validation = fold(0), fold(1)
    for _ in range(6):
        list(training), list(validation)
        assert held(training) == COUNT
        assert 0 < held(validation) < COUNT


def test_the_cache_of_a_dropped_fold_is_freed_by_the_next_search(monkeypatch):
    monkeypatch.setattr(memory, "_WORTH_COLLECTING", 1)
    gc.disable()
    try:
        fast = fold(0)
        list(fast)
        storage = weakref.ref(stores_of(fast.root)[0].storage)
        del fast
        search.search(Dataset.range(3), Settings.checked(), DIRECT)
        assert (storage(), memory.unclaimed(BUDGET)) == (None, BUDGET)
    finally:
        gc.enable()


def test_an_iterator_reads_on_after_its_dataset_has_been_freed():
    elements = iter(fold(0).repeat(2))
    next(elements)
    gc.collect()
    assert sum(1 for _ in elements) == 2 * COUNT - 1
