import random

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfspeed.adapters import input_copies, inputs
from tfspeed.adapters.state import preserved
from tfspeed.diagnosis.profile import rates
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.timing import Stopwatch

X = np.random.default_rng(0).random((24, 5), "float32")
Y = X.sum(1, keepdims=True)


class Counting(keras.Model):
    """Unbuilt, with a second optimizer and a variable that it does not hold."""

    def __init__(self, counter):
        super().__init__()
        self.dense, self.dropout = keras.layers.Dense(1), keras.layers.Dropout(0.5)
        self.second, self.count = keras.optimizers.SGD(momentum=0.5), lambda: counter.assign_add(1.0)

    def call(self, x, training=False):
        return self.dense(self.dropout(x, training=training))

    def train_step(self, data):
        count = self.count()
        logs = super().train_step(data)
        self.second.apply([count * tf.ones_like(w) for w in self.trainable_weights], self.trainable_weights)
        return logs


def sequential():
    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    return keras.Sequential([keras.Input((5,)), *layers, keras.layers.Dense(1)])


def trained(make, looks):
    keras.utils.set_random_seed(3)
    model = make()
    model.compile(keras.optimizers.Adam(), "mse", metrics=["mae"])
    for _ in range(2):
        if looks:
            built = model.optimizer.built
            with (
                preserved(model),
                input_copies.copy_for_timing({"x": X, "y": Y}, Budget(60)).reading() as batches,
            ):
                assert rates.seconds_per_fit_step(model, batches, 0) > 0
            assert model.optimizer.built == built
        history = model.fit(X, Y, batch_size=8, verbose=0).history
    variables = [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]
    return variables, history, random.random(), np.random.random(), float(tf.random.uniform([]))


@pytest.mark.parametrize("make", [sequential, lambda: Counting(tf.Variable(0.0))], ids=["plain", "custom"])
def test_training_goes_on_as_if_nobody_had_looked(make):
    np.testing.assert_equal(trained(make, looks=True), trained(make, looks=False))


def test_an_optimizer_that_was_unbuilt_can_still_be_built_otherwise_and_saved(tmp_path):
    model = sequential()
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), "mse")
    with preserved(model):
        rates.seconds_per_fit_step(model, inputs.resident([(tf.constant(X), tf.constant(Y))]), 0)
    model.layers[0].trainable = False
    model.fit(X, Y, verbose=0)
    assert len(model.optimizer.inner_optimizer.variables) == 2 + 2 * len(model.trainable_weights)
    saved = tf.train.Checkpoint(optimizer=model.optimizer).save(tmp_path / "state")
    assert tf.train.list_variables(saved)


def test_a_py_dataset_is_read_through_a_copy():
    class Batches(keras.utils.PyDataset):
        reads = 0

        def __len__(self):
            return 3

        def __getitem__(self, index):
            self.reads += 1
            return X[:8], Y[:8]

    written = Batches()
    batches = input_copies.copy_for_timing({"x": written}, Budget(60)).first(5)
    assert [inputs.examples_in(batch) for batch in batches] == [8] * 5
    assert written.reads == 0


def test_the_stopwatch_leaves_out_the_first_quarter():
    times = iter([-5, 0, 0.1, 0.2, 1.2, 2.2, 3.2, 4.2, 5.2, 6.2])
    stopwatch = Stopwatch(6, warm_up=1, clock=lambda: next(times))
    assert [stopwatch.lap(2) for _ in range(9)] == [False] * 8 + [True]
    assert stopwatch.seconds_per_step(rates.SHARE_TO_SETTLE) == pytest.approx(0.5)
