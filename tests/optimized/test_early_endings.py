"""A reading that stops early fails if, and only if, the pipeline as written would have met a bad example."""

import gc
import itertools
import shutil

import numpy as np
import pytest
import tensorflow as tf
from support.pipelines import Dataset, apply, compiled, slices

from tfspeed.cluster.job import Task
from tfspeed.cluster.transport.team import Team
from tfspeed.cluster.worker.shared_plan import with_shared_plan
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.frontend.lift import lift
from tfspeed.internals.data.handles import Reader
from tfspeed.optimized import endings, takeover, unread, unwatched
from tfspeed.optimized.bookmark import Bookmark, own_generators

Bad = tf.errors.InvalidArgumentError  # By another name, so that a function shows no sign of catching it.
BAD, BUFFER = 21, 16


def texts(bad=BAD):
    return slices(np.array(["n/a" if i == bad else str(i) for i in range(45)]))


def number(text):
    return tf.strings.to_number(text, tf.int32)


def optimized(dataset):
    fast = apply("hoist-map batch-map", dataset, AccessPattern(), verify=False, takeover=True)
    assert fast.shape.endswith("batch(2) | map")
    return fast


def loop(dataset, count):
    for _ in itertools.islice(dataset, count):
        pass


def fails(read, *arguments):
    try:
        read(*arguments)
    except Bad:
        return True
    return False


PIPELINES = {
    "unseeded": lambda: texts().map(number).shuffle(BUFFER),
    "repeated later": lambda: texts().map(number).shuffle(BUFFER).repeat(),
    "repeated first": lambda: texts().map(number).repeat().shuffle(BUFFER),
    "zipped": lambda: Dataset.zip(texts().map(number), Dataset.range(45)).shuffle(BUFFER),
    "inside": lambda: texts().flat_map(lambda text: Dataset.from_tensors(text).map(number)).shuffle(BUFFER),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_loop_that_stops_fails_once_the_bad_example_has_entered_the_buffer(name):
    fast = optimized(PIPELINES[name]().batch(2))
    # Three batches take 6 + 15 examples, and four take 8 + 15.
    assert [fails(loop, fast, count) for count in (3, 4)] == [False, True]


@pytest.mark.parametrize("read", [lambda rows, n: list(rows.take(n)), lambda rows, n: loop(iter(rows), n)])
def test_the_orders_are_those_of_the_reading_and_stay_as_they_were(read):
    def outcomes(prepare):
        rows = prepare(texts().shuffle(45, seed=1).map(number).shuffle(BUFFER, seed=2).batch(2))
        return [fails(read, rows, 2) for _ in range(5)]

    assert outcomes(optimized) == (expected := outcomes(lambda rows: rows))
    assert set(expected) == {False, True}


@pytest.mark.parametrize("taken", [3, 4])
def test_a_short_last_batch_counts_only_the_examples_that_it_has(taken):
    fast = optimized(texts().map(number).shuffle(BUFFER).batch(2))
    assert fails(list, fast.take(taken).batch(5)) == (taken == 4)


def error_left(rows, given):
    lifted = lift(rows)
    return unread.first_error(lifted.root, given, lifted, rows.options(), Bookmark(own_generators(rows)))


def test_a_part_that_the_reading_has_not_come_to_raises_no_error():
    rows = texts().take(2).repeat(500).concatenate(texts()).map(number).filter(lambda value: value >= 0)
    assert error_left(rows.shuffle(2, seed=1), 200) is None


def test_one_round_of_a_short_branch_does_not_stand_for_a_long_one():
    pairs = Dataset.zip(texts().take(2).repeat(), slices(["1"] * 100 + ["n/a"]))
    assert isinstance(error_left(pairs.map(lambda _, text: number(text)).shuffle(2, seed=1), 100), Bad)


def test_a_check_never_moves_the_generator_that_another_iterator_draws_from(monkeypatch):
    fast = optimized(texts().shuffle(45, seed=1).map(number).shuffle(45, seed=2).batch(2))
    next(batches := iter(fast))
    ending = endings._open[batches]()
    for generator in ending.bookmark.generators.values():
        monkeypatch.setattr(generator, "move_to", None)
    assert isinstance(ending._error(batches), Bad)


def test_examples_that_have_all_passed_are_not_checked_again(monkeypatch):
    fast = optimized(texts(bad=None).map(number).shuffle(BUFFER).batch(2))
    monkeypatch.setattr(unread, "first_error", None)
    assert len(list(fast)) == 23
    loop(fast, 1)


def test_an_iterator_in_a_cycle_fails_at_the_next_reading():
    fast = optimized(texts().map(number).shuffle(45, seed=1).batch(2))

    def two_readings():
        cycle = [iter(fast)]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        gc.collect()
        steps.append("collected")
        iter(fast)
        steps.append("went on")

    steps = []
    assert fails(two_readings)
    assert steps == ["collected"]


@pytest.mark.parametrize("is_removed_later", [False, True])
def test_a_file_counts_as_missing_only_if_it_was_so_during_the_reading(tmp_path, is_removed_later):
    (folder := tmp_path / "my data").mkdir()
    for n in range(9 if is_removed_later else 8):
        (folder / str(n)).write_text("1")
    names = slices([str(folder / str(n)) for n in range(9)])
    rows = names.map(lambda name: tf.fill([1 << 22], tf.strings.length(tf.io.read_file(name))))
    fast = apply("shuffle-small", rows.shuffle(9, seed=1), AccessPattern(), verify=False, takeover=True)
    batches = iter(fast)
    next(batches)
    if is_removed_later:
        shutil.rmtree(folder)
    assert (endings._open[batches]()._error(batches) is None) == is_removed_later


def test_a_shuffle_whose_orders_are_out_of_reach_loses_no_error(monkeypatch):
    fast = optimized(texts().map(number).shuffle(BUFFER, seed=1).batch(2))
    monkeypatch.setattr(takeover, "too_large_to_serialize", lambda *_: True)
    assert [fails(loop, fast, count) for count in (3, 4)] == [False, True]


def first_batches(rows, count):
    for _ in rows.take(count):
        pass


STRATEGY = tf.distribute.OneDeviceStrategy("/CPU:0")
UNWATCHED_READERS = {
    "argument": lambda rows, count: tf.function(first_batches)(rows, count),
    "captured": lambda rows, count: tf.function(lambda: first_batches(rows, count))(),
    "reduce": lambda rows, count: rows.take(count).reduce(0, lambda total, _: total),
    "strategy": lambda rows, count: loop(STRATEGY.experimental_distribute_dataset(rows), count),
    "for each replica": lambda rows, n: loop(STRATEGY.distribute_datasets_from_function(lambda _: rows), n),
}


@pytest.mark.parametrize("name", UNWATCHED_READERS)
def test_a_graph_or_a_strategy_that_stops_fails_once_the_bad_example_has_entered_the_buffer(name):
    fast = optimized(texts().map(number).shuffle(BUFFER, seed=1).batch(2))
    assert [fails(UNWATCHED_READERS[name], fast, count) for count in (3, 4)] == [False, True]


@pytest.mark.parametrize("has_time", [True, False])
def test_a_graph_gets_the_fast_form_once_all_examples_have_passed_and_else_another(has_time, monkeypatch):
    def build():
        return texts(bad=None).shuffle(45, seed=1).map(number).repeat().shuffle(BUFFER, seed=2).batch(2)

    def search_again(written, access):
        searches.append(access.distributed)
        return written

    monkeypatch.setattr(unread, "_READ_AT_ONCE", 2)
    monkeypatch.setattr(unwatched, "_SECONDS_TO_CHECK", 600 * has_time)
    fast, written, searches = optimized(build()), build(), []
    fast.search_again = search_again
    first = tf.function(lambda rows: next(iter(rows)), autograph=False)
    for _ in range(2):
        assert first(fast).numpy().tolist() == first(written).numpy().tolist()
    assert searches == ([] if has_time else [True])
    assert (unwatched.form_for(fast, Reader.GRAPH) is fast) == has_time


def test_a_function_that_has_captured_another_form_can_be_exported(tmp_path):
    module = tf.Module()
    module.rows = optimized(texts(bad=44).map(number).shuffle(BUFFER).batch(2))
    module.read = tf.function(lambda: next(iter(module.rows)), input_signature=[], autograph=False)
    tf.saved_model.save(module, tmp_path)
    assert tf.saved_model.load(tmp_path).read().shape == [2]


@pytest.mark.parametrize(("reader", "is_kept"), [("STRATEGY", True), ("REPLICAS", False), ("WORKERS", False)])
def test_a_strategy_gets_no_form_that_it_could_share_out_otherwise(reader, is_kept):
    rows = texts(bad=None).map(number).filter(lambda value: value > 0).batch(2)
    fast = apply("chunk-map", rows, AccessPattern(), verify=False, takeover=True)
    assert "rebatch" in fast.shape
    assert unwatched.form_for(fast, Reader[reader]) is (fast if is_kept else rows)


def test_workers_agree_on_the_form_that_their_strategy_will_get():
    rows = texts(bad=None).map(number).batch(2)
    assert with_shared_plan(optimized(rows), Team(Task(0, 1), [])) is rows


def with_two_shuffles():
    return texts().map(number).shuffle(9).shuffle(5)


@pytest.mark.parametrize(
    ("rows", "access"),
    [
        (lambda: texts().map(number).shuffle(9).batch(2).unbatch(), AccessPattern()),
        (lambda: texts().shuffle(9).take(20).map(number).shuffle(9).batch(2), AccessPattern()),
        (lambda: texts().map(number).shuffle(9).repeat().batch(2), AccessPattern(distributed=True)),
        (lambda: with_two_shuffles().batch(2), AccessPattern(direct=True, may_be_stopped=True)),
        (lambda: with_two_shuffles().batch(2, drop_remainder=True), AccessPattern(direct=True)),
    ],
)
def test_work_stays_before_a_shuffle_whose_buffer_cannot_be_checked(rows, access):
    version = compiled("batch-map", rows(), access)
    assert not version.steps
    assert [refusal.code for refusal in version.refusals["batch-map"]] == ["errors"]
