"""Findings that show only while a `fit` runs: where its time goes, and the labels that Python gives it."""

import keras
import numpy as np
import pytest
from diagnosis.mistakes import COUNT, SORTED, X, model, read, rows, watched
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

from tfspeed.adapters.calls import ModelCall
from tfspeed.diagnosis.findings import costs, steps
from tfspeed.diagnosis.findings.rules import Examiner
from tfspeed.experiment.job_clock import STEP, VALIDATION, Seconds, of_callback
from tfspeed.report.parts.job_time import JobTime


def slow(using=None, step=6.0, **arguments):
    spent = Seconds(
        {STEP: step, VALIDATION: 3.0, of_callback("TensorBoard"): 2.0, of_callback("CSVLogger"): 0.1}
    )
    return Examiner().finished_fit(ModelCall("fit", using or model(), {"x": X, **arguments}), spent)


def test_a_slow_callback_comes_with_its_share(tmp_path):
    [found] = slow(callbacks=[keras.callbacks.TensorBoard(tmp_path), keras.callbacks.CSVLogger("unused")])
    assert (found.code, found.cost) == ("slow-callback", "It took 2 s, 18% of this fit")


@pytest.mark.parametrize("make", [lambda: rows().repeat().batch(32), lambda: rows().batch(32).repeat()])
def test_validation_steps_that_count_examples(make):
    [found] = slow(validation_data=make(), validation_steps=COUNT)
    assert "`validation_steps=13`" in found.cure
    assert slow(validation_data=make(), validation_steps=13) == []


def test_a_slow_finding_gets_no_time_but_its_own():
    spent = JobTime(input=30, step=10)
    [found] = Examiner().training(None, {"x": X.astype("float64")}, None)
    assert costs.with_time(found, spent) == found
    assert costs.with_time(steps.eager_step(None, ""), spent).cost.endswith("10 s, 25% of the job")


class InTurn(keras.utils.PyDataset):
    num_batches = 10

    def __init__(self, labels, shuffles=False):
        super().__init__()
        self.labels, self.shuffles, self.calls = labels.copy(), shuffles, []

    def __getitem__(self, index):
        self.calls.append(index)
        return X[:40, 0, 0], self.labels[index * 40 : index * 40 + 40].copy()

    def on_epoch_end(self):
        if self.shuffles and len(self.calls) > 10:
            np.random.default_rng(0).shuffle(self.labels)


@pytest.mark.parametrize(
    ("labels", "shuffles", "expected"),
    [(SORTED, False, ["unmixed-batches"]), (SORTED, True, []), (X[:, 0, 0, 0] < 0.02, False, [])],
)
def test_the_labels_of_a_py_dataset_are_watched_and_not_read(labels, shuffles, expected):
    plain, observed = InTurn(labels, shuffles), InTurn(labels, shuffles)
    alone, seen = read(plain), []
    assert [each.code for each in watched(lambda: seen.extend(read(observed)))] == expected
    np.testing.assert_equal(seen, alone)
    assert observed.calls[:22] == plain.calls[:22]
    assert "tfspeed" not in PyDatasetAdapter._standardize_batch.__code__.co_filename


def test_the_ids_of_a_subclassed_model_are_counted_in_its_inputs():
    class Ratings(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = keras.layers.Embedding(250_000, 8, embeddings_initializer="zeros")

    made = Ratings()
    made.table.build()
    made.compile("adam", "mse")
    [found] = slow(made, x=np.zeros((COUNT, 2), int))
    assert found.cause.endswith("a batch uses at most 64")
