"""A script with its own `steps_per_execution` on TensorFlow, whose graph reads the batches."""

import contextlib

import keras
import numpy as np
from support.pipelines import slices

from tfspeed.internals.data.switchable import Switchable
from tfspeed.report.outputs import Outputs
from tfspeed.session.input_optimizer import InputOptimizer
from tfspeed.session.session import Session
from tfspeed.session.step_optimizer import StepOptimizer
from tfspeed.settings import REWRITES, Settings


def test_its_reads_are_counted_so_that_the_position_stays_known(monkeypatch):
    def train():
        keras.utils.set_random_seed(0)
        rows = slices(np.arange(60, dtype="float32")).map(lambda x: (x[None] / 60, x))
        (model := keras.Sequential([keras.layers.Dense(1)])).compile("sgd", "mse", steps_per_execution=4)
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: positions.append(position())
        )
        fit = model.fit(rows.batch(2).repeat(), steps_per_epoch=12, shuffle=False, verbose=0, callbacks=note)
        return fit.history, int(model.optimizer.iterations)

    def position():
        return (iterators[-1].count, iterators[-1].in_graph) if iterators else None

    iterators, positions, adopt = [], [], Switchable.adopt
    expected = train()
    monkeypatch.setattr(Switchable, "adopt", lambda each: iterators.append(adopt(each)) or each)
    settings = Settings.checked(600, skip=REWRITES)
    inputs = InputOptimizer(settings, quiet=True)
    with Session([inputs, StepOptimizer(settings)], Outputs(quiet=True)), contextlib.closing(inputs):
        assert train() == expected
    assert positions[3:] == [(4, False), (8, False), (12, False)]
