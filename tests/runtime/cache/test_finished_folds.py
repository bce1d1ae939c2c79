"""The cache of a dataset that is no longer read gives its memory back."""

import gc
import weakref

import pytest
import tensorflow as tf
from support.pipelines import Dataset, apply, assert_same_elements

from tfspeed.runtime import memory
from tfspeed.runtime.cache import shared
from tfspeed.runtime.cache.storage import Boxes, Storage

COUNT = 16
BUDGET = 400_000  # for one fold of 16 KiB examples, and a part of another


@pytest.fixture
def budget():
    """A budget of which BUDGET bytes are free, whatever other tests have left behind."""
    gc.collect(), gc.collect()
    sweeper = Storage(Boxes([], []))
    memory.take(sweeper, 1, 0, memory.moment(), from_unread=True)  # Every cache makes way for it.
    return BUDGET + (1 << 60) - memory.unclaimed(1 << 60)


def written(number, count=COUNT):
    return Dataset.range(count).map(lambda i: tf.linalg.inv(tf.eye(64) * tf.cast(i + 1 + number, tf.float32)))


def fold(number, budget, count=COUNT):
    return apply("cache", written(number, count), verify=False, memory=budget)


def held(fast):
    return fast.storages[0].held()


def test_a_finished_fold_that_the_script_keeps_makes_way_and_can_come_back(budget):
    folds = []
    for number in range(3):
        folds.append(fold(number, budget))
        assert_same_elements(folds[-1], written(number))
        assert list(map(held, folds)) == [0] * number + [COUNT]
        assert sum(fast.storages[0].room for fast in folds) <= BUDGET
    assert_same_elements(folds[0], written(0), epochs=8)
    assert list(map(held, folds)) == [COUNT, 0, 0]


def test_two_datasets_that_take_turns_do_not_go_on_emptying_each_other(budget):
    training, validation = fold(0, budget), fold(1, budget)
    for _ in range(6):
        list(training), list(validation)
        assert held(training) == COUNT
        assert 0 < held(validation) < COUNT


def test_the_cache_of_a_dropped_fold_is_freed_once_it_has_been_idle_for_a_while(budget):
    budget += 64 << 20  # A small cache is not worth a collection.
    free = memory.unclaimed(budget)
    gc.disable()
    try:
        fast = fold(0, budget, count=4096)
        for _ in fast:
            break
        storage = weakref.ref(fast.storages[0])
        del fast
        shared.check()
        assert storage() is not None
        for _ in range(shared.IDLE_CHECKS + 1):
            shared.check()
        assert (storage(), memory.unclaimed(budget)) == (None, free)
    finally:
        gc.enable()


def test_a_finished_fold_that_the_script_drops_makes_way(budget):
    for number in range(3):
        fast = fold(number, budget)
        list(fast)
        assert held(fast) == COUNT
        assert sum(shared.claims().values()) <= BUDGET


def test_an_iterator_reads_on_after_its_dataset_has_been_freed(budget):
    elements = iter(fold(0, budget).repeat(2))
    next(elements)
    gc.collect()
    assert sum(1 for _ in elements) == 2 * COUNT - 1
