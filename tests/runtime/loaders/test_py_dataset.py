import sys
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.python_loaders import ALLOWED, worker_processes

from tfspeed.adapters.calls import ModelCall
from tfspeed.autotune.loaders import py_dataset
from tfspeed.autotune.loaders.py_dataset import with_workers
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.runtime.loaders.workers import WithWorkers, Workers
from tfspeed.session.input_optimizer import InputOptimizer
from tfspeed.settings import Settings

LONG_JOB = AccessPattern("fit", True, 1000)
ALLOWING = Settings(allow=ALLOWED, skip=frozenset({"python-workers"}))


class Rows(keras.utils.PyDataset):
    def __init__(self, count=6, wait=0.0, **settings):
        super().__init__(**settings)
        self.order, self.wait = np.arange(count, dtype="float32"), wait

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        time.sleep(self.wait)
        return np.full((2, 1), self.order[index]), np.zeros((2, 1), "float32")

    def on_epoch_end(self):
        self.order += 100


class Counting(Rows):
    def __getitem__(self, index):
        self.calls = getattr(self, "calls", 0) + 1
        return super().__getitem__(index)


class Beginning(Rows):
    def on_epoch_begin(self):
        self.order += 1


class Seeing(keras.Model):
    def __init__(self):
        super().__init__()
        self.compile(run_eagerly=True)
        self.seen = []

    def call(self, x):
        return x

    def train_step(self, data):
        self.seen.append(int(data[0][0, 0]))
        return {}

    test_step = train_step


def seen_in_fit(make, **options):
    keras.utils.set_random_seed(0)
    model = Seeing()
    model.fit(make(), validation_data=make(), epochs=3, verbose=0, **options)
    return model.seen


@pytest.fixture(autouse=True)
def _unseeded():
    yield

    tf.random.set_seed(None)


def test_by_default_its_line_is_named_and_it_is_not_called():
    rows = Counting()
    fast, record = with_workers(rows, Settings(), LONG_JOB, None)
    [decision] = record.decisions
    assert (decision.code, decision.file) == ("python-gil", __file__)
    assert decision.line == Counting.__getitem__.__code__.co_firstlineno
    assert fast is rows
    assert not hasattr(rows, "calls")


@pytest.mark.parametrize(
    ("rows", "access", "steps", "code"),
    [
        (Rows(workers=3), LONG_JOB, None, "own-settings"),
        (Rows(), LONG_JOB, 4, "read-ahead"),
        (Beginning(), LONG_JOB, None, "read-ahead"),
        (Counting(), LONG_JOB, None, "python-state"),
        (Rows(), AccessPattern("predict", True, 1), None, "short-job"),
    ],
)
def test_it_is_left_as_it_is(rows, access, steps, code):
    before = dict(vars(rows))
    fast, record = with_workers(rows, ALLOWING, access, steps)
    assert fast is rows
    assert [decision.code for decision in record.decisions] == [code]
    assert vars(rows).keys() == before.keys()


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 6, "shuffle": False}], ids=["shuffled", "steps"])
@pytest.mark.parametrize("processes", [False, True], ids=["threads", "processes"])
def test_fit_sees_the_same_batches_in_the_same_order(options, processes):
    made = []

    def wrapped():
        rows = Rows()
        read = Workers(rows.__getitem__, [], False, None) if processes else rows.__getitem__
        made.append(WithWorkers(rows, read, 2, 10))
        return made[-1]

    before = worker_processes()
    assert seen_in_fit(wrapped, **options) == seen_in_fit(Rows, **options)
    assert bool(worker_processes() - before) == processes
    for dataset in made:
        dataset.close()
    assert worker_processes() <= before


def test_a_loader_that_waits_gets_workers_for_one_call_and_again_from_memory(monkeypatch):
    monkeypatch.setattr(py_dataset, "worker_count", lambda: 8)
    rows, uses, given = Rows(400, wait=0.15), InputOptimizer(ALLOWING, quiet=True), []
    call = ModelCall("fit", None, {"x": rows, "epochs": 10}, caller=sys._getframe())

    for _ in range(2):
        uses.on_start()
        uses.around_model_call(call, lambda made: given.append(made.arguments["x"]))
        assert (given[-1].workers, given[-1].use_multiprocessing) == (8, False)
    [record] = uses.records
    assert (record.use, record.after, record.remembered) == ("fit", "Rows | threads(8)", True)
    assert (rows.workers, rows.order[0]) == (1, 0)
