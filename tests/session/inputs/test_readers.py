"""What is really read decides, however the script reads it."""

import contextlib
import copy
import gc
import itertools
import threading
import weakref

import keras
import numpy as np
import pytest
import rich.progress
import tensorflow as tf
from support.pipelines import Dataset, slices
from support.policies import KEEPS_ALL, gain_of
from tensorflow.python.data.experimental.ops.testing import non_serializable

from tfspeed.autotune.segment import Segment
from tfspeed.autotune.verify import Verifier
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.experiment import budget, policy
from tfspeed.internals.data.switchable import Switchable
from tfspeed.optimized import handover
from tfspeed.report.outputs import Outputs
from tfspeed.report.record import Report
from tfspeed.session.input_optimizer import InputOptimizer
from tfspeed.session.inputs.background import BackgroundSearches, CoreLoad
from tfspeed.session.inputs.live_pipeline import LivePipeline, SharedWork
from tfspeed.session.inputs.tally import Tallies
from tfspeed.session.participant import DatasetRead
from tfspeed.session.session import Session
from tfspeed.settings import REWRITES, Settings

ONLY_BATCHING = Settings.checked(600, skip=set(REWRITES) - {"batch-map"})
FAST = "slices | shuffle(60) | batch(2) | map"


@contextlib.contextmanager
def running(its_policy=KEEPS_ALL):
    with policy.using(its_policy):
        optimizer = InputOptimizer(ONLY_BATCHING, quiet=True)
        with Session([optimizer], Outputs(quiet=True)), contextlib.closing(optimizer):
            yield optimizer


def data(count=60):
    rows = slices(np.arange(count, dtype="float32")).shuffle(count, seed=1)
    return rows.map(lambda x: (x[None] + tf.random.uniform([], seed=2), x)).batch(2)


def numbers(batches):
    return [round(float(np.sum(x)), 3) for x, _ in batches]


def codes(record):
    return [decision.code for decision in record.decisions]


class Trainer:
    def __init__(self, dataset):
        self.batches = iter(dataset.repeat())

    def step(self):
        return next(self.batches)


READERS = {
    "kept on self": lambda dataset: [trainer.step() for trainer in [Trainer(dataset)] for _ in range(70)],
    "from a helper": lambda dataset: list((lambda: dataset.as_numpy_iterator())()),
    "wrapped": lambda dataset: list(map(tuple, itertools.islice(itertools.chain(dataset), 25))),
    "a progress bar": lambda dataset: list(rich.progress.track(dataset, disable=True)),
}


@pytest.mark.parametrize("reader", READERS)
def test_any_reader_gets_the_fast_form_in_mid_stream(reader):
    with running() as optimizer:
        seen = numbers(READERS[reader](data()))
    [record] = optimizer.records
    assert seen == numbers(READERS[reader](data()))
    assert record.after != record.before
    assert "read-as-written" not in codes(record)


def test_a_peek_starts_no_search_and_moves_no_order():
    def script():
        dataset = data()
        first = [next(iter(dataset)), *dataset.take(2)]
        for batch in dataset:
            return numbers([*first, batch])

    with running() as optimizer:
        seen = script()
    assert (seen, optimizer.records) == (script(), ())


def test_an_iterator_that_goes_into_a_graph_changes_over_first():
    def script():
        batches, step = iter(data().repeat()), tf.function(lambda batches: next(batches))
        return numbers([next(batches), *(step(batches) for _ in range(40))])

    with running() as optimizer:
        seen = script()
    [record] = optimizer.records
    assert (seen, record.after != record.before, "read-as-written" in codes(record)) == (
        script(),
        True,
        False,
    )


def doubled(dataset):
    return dataset.map(lambda n: n * 2).batch(2)


def values(batches):
    return [int(n) for batch in batches for n in batch]


@pytest.mark.parametrize("other_is_older", [False, True])
def test_an_iterator_keeps_its_orders_when_another_draws_from_its_repeated_shuffle(other_is_older):
    def script():
        options = tf.data.Options()
        options.autotune.enabled = False  # Nothing reads ahead, so the two take turns in one way only.
        shuffled = Dataset.range(10).shuffle(10, seed=1).repeat().with_options(options)
        older = iter(shuffled) if other_is_older else None
        batches = iter(doubled(shuffled))
        first = next(batches)
        list(itertools.islice(older or iter(shuffled), 7 + 5 * other_is_older))
        return values([first, *itertools.islice(batches, 29)])

    with running() as optimizer:
        seen = script()
    assert seen == script()
    assert handover.SHARED_SEEDS in [d.reason for record in optimizer.records for d in record.decisions]


def test_an_iterator_whose_layer_has_a_seed_makes_no_variable_in_a_trace():
    def script():
        noise, traces = keras.layers.GaussianNoise(1.0, seed=3), []
        rows = slices(np.zeros([40, 1], "float32"))
        batches = iter(rows.map(lambda x: (noise(x, training=True), x)).batch(2))
        step = tf.function(lambda: traces.append(None) or next(batches))
        return numbers(step() for _ in range(20)), len(traces)

    with running():
        seen = script()
    assert seen == script()


def test_a_script_may_change_the_dictionaries_that_it_gets():
    with running() as optimizer:
        dataset = Dataset.range(60).map(lambda n: {"x": n * 2, "label": n}).batch(2)
        seen = values(batch.pop("label") for batch in dataset)
    [record] = optimizer.records
    assert (seen, "read-as-written" in codes(record)) == (list(range(60)), False)


def test_a_copy_of_an_iterator_reads_on_with_it():
    with running():
        batches = iter(doubled(Dataset.range(60)))
        seen = values(batch for pair in zip(batches, copy.copy(batches), strict=True) for batch in pair)
    assert seen == list(range(0, 120, 2))


def test_a_thread_that_reads_during_a_handover_gets_no_example_twice(monkeypatch):
    seen, threads, continue_with = [], [], Switchable.continue_with

    def after_another_read(iterator, *arguments):
        threads.append(threading.Thread(target=lambda: seen.extend(itertools.islice(iterator, 1))))
        threads[-1].start()
        threads[-1].join(0.2)
        continue_with(iterator, *arguments)

    monkeypatch.setattr(Switchable, "continue_with", after_another_read)
    with running():
        for batch in doubled(Dataset.range(60)):
            seen.append(batch)
        [thread] = threads
        thread.join()
    assert sorted(values(seen)) == list(range(0, 120, 2))


def test_a_dataset_that_cannot_be_serialized_is_read_as_written():
    with running():
        seen = values(doubled(Dataset.range(60).apply(non_serializable()).shuffle(60)))
    assert sorted(seen) == list(range(0, 120, 2))


def test_an_endless_generator_is_compiled_before_its_first_element():
    calls = []

    def counting():
        calls.append(None)
        yield from itertools.count()

    source = Dataset.from_generator(counting, output_signature=tf.TensorSpec([], tf.int32))
    with running() as optimizer:
        batches = iter(source.map(lambda n: n * 2).batch(2))
        seen = [int(n) for _ in range(12) for n in next(batches)]
    [record] = optimizer.records
    assert (seen, len(calls), record.after.endswith("batch(2) | map")) == (list(range(0, 48, 2)), 1, True)


def test_an_iterator_that_is_saved_says_why_it_stays_as_written():
    with running() as optimizer:
        checkpoint = tf.train.Checkpoint(batches=iter(Dataset.range(60).map(lambda n: n * 2).batch(2)))
        assert len(list(checkpoint.batches)) == 30
    [record] = optimizer.records
    assert "may save" in record.decisions[-1].reason


def test_a_dataset_that_was_only_glanced_at_is_freed_at_once():
    with running():
        dataset = Dataset.range(20).batch(4)
        list(dataset)
        alive = weakref.ref(dataset)
        gc.disable()
        del dataset
        is_freed = alive() is None
        gc.enable()
    assert is_freed


def model():
    made = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="zeros")])
    made.compile(keras.optimizers.SGD(1e-4), "mse")
    return made


@pytest.fixture
def slow_input(monkeypatch):
    """Every input seems to take so long for each element, and no trial may be timed."""

    def take(seconds):
        monkeypatch.setattr(Segment, "rough_seconds", lambda *_, **__: seconds)
        return policy.Policy(compare=lambda *_: pytest.fail("nothing is to be timed"))

    return take


def test_training_goes_on_during_the_search_whose_result_takes_over_without_a_trial(slow_input, monkeypatch):
    has_trained, check = threading.Event(), Verifier.check

    def check_after_some_steps(verifier, candidate):
        assert has_trained.wait(60)
        check(verifier, candidate)

    def let_the_search_end(step, logs):
        if step == 5:
            has_trained.set()
            while budget.is_searching():
                budget.wait_for_searches()

    def losses(**options):
        return model().fit(data(), epochs=4, shuffle=False, verbose=0, **options).history["loss"]

    monkeypatch.setattr(CoreLoad, "leaves_a_core_for_a_search", lambda _: True)
    monkeypatch.setattr(Verifier, "check", check_after_some_steps)
    with running(slow_input(0.1)) as optimizer:
        ours = losses(callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=let_the_search_end)])
    [record] = optimizer.records
    np.testing.assert_allclose(ours, losses(), rtol=1e-5)
    assert (record.after, record.elements, codes(record)) == (FAST, 120, ["removes-work", "short-job"])


def test_the_trials_of_a_sweep_pay_together_for_what_none_repays_alone(slow_input):
    net, kept = model(), []
    with running(slow_input(0.0055)) as optimizer:
        for _ in range(4):
            net.fit(data(), epochs=3, shuffle=False, verbose=0)
            while budget.is_searching():
                budget.wait_for_searches()
            kept.append(any(record.after == FAST for record in optimizer.records))
    assert kept == [False, False, True, True]


@pytest.mark.parametrize(("elements", "is_compiled"), [(9, False), (24, True)])
def test_an_endless_iterator_is_expected_to_give_several_times_what_it_has_given(
    slow_input, monkeypatch, elements, is_compiled
):
    monkeypatch.setattr("tfspeed.session.inputs.reading._SECONDS_AT_REST", 0)
    monkeypatch.setattr("tfspeed.session.inputs.reading._SECONDS_WHILE_SEARCHING", 0)
    with running(slow_input(0.02)) as optimizer:
        batches = iter(data().repeat())
        for _ in range(elements):
            next(batches)
            while budget.is_searching():
                budget.wait_for_searches()
    assert [record.after != record.before for record in optimizer.records] == [is_compiled]


@pytest.mark.parametrize(("waited", "is_looked_at"), [(0.4, True), (0.1, False)])
def test_a_fit_of_a_few_batches_is_no_peek_if_it_waits_long_for_each(waited, is_looked_at, monkeypatch):
    dataset, looks, work = data(2), [], SharedWork()
    monkeypatch.setattr(LivePipeline, "look", lambda pipeline: looks.append(pipeline))
    pipeline = LivePipeline(
        weakref.ref(dataset), ONLY_BATCHING, AccessPattern(), work, Tallies(False), BackgroundSearches(), True
    )
    pipeline.begin_call(DatasetRead(dataset, None, "fit", epochs=10), work)
    pipeline.note_read(1, is_fast=False, seconds=1, waited=waited)
    pipeline.advance()
    assert bool(looks) == is_looked_at


def test_a_long_job_times_what_was_applied_and_withdraws_it_if_slower(monkeypatch):
    monkeypatch.setattr(Segment, "rough_seconds", lambda *_, **__: 100.0)
    # It cannot change over behind a cache, so the search comes first.
    endless = slices(np.arange(60.0, dtype="float32")).cache().repeat().map(lambda x: (-x[None], x)).batch(2)
    with running(policy.Policy(compare=gain_of(0.5))) as optimizer:
        model().fit(endless, steps_per_epoch=70, shuffle=False, verbose=0)
    [record] = optimizer.records
    assert record.after == record.before
    assert {d.outcome for d in record.decisions if d.rewrite == "batch-map"} == {"rejected"}


def test_the_inputs_time_counts_every_element_that_was_read(slow_input):
    net, dataset = model(), data()
    with running(slow_input(0.0001)) as optimizer:
        for epochs in (3, 1):
            net.fit(dataset, epochs=epochs, shuffle=False, verbose=0)
        optimizer.contribute(Report())
    assert optimizer.input_time.seconds_as_written == pytest.approx(120 * 0.0001)


def test_what_the_trials_beside_a_job_have_decided_is_remembered():
    def run_once():
        with running() as optimizer:
            list(data())
        [record] = optimizer.records
        return record.after, record.remembered

    assert [run_once(), run_once()] == [(FAST, False), (FAST, True)]
