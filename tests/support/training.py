"""Tiny models and data, and `fit` by a plan."""

import itertools

import keras
import numpy as np

from tfspeed.adapters.calls import ModelCall
from tfspeed.plan.settings import Plan
from tfspeed.training.planned_fit import PlannedFit


def table(rows=150):
    """In batches of 8, 150 rows leave a short last one."""
    x = np.random.default_rng(0).normal(size=(rows, 5)).astype("float32")
    return x, (x[:, 0] > 0).astype("int64") + (x[:, 1] > 0)


def classifier(optimizer="sgd", dropout=0.2, **options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "relu"), keras.layers.Dropout(dropout), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((5,)), *layers])
    model.compile(optimizer, "sparse_categorical_crossentropy", **options)
    return model


def fit_by(model, x, y=None, *, declined=None, plan=None, **arguments):
    """What cannot be carried out raises Refusal, or is added to the list `declined`."""
    call = ModelCall("fit", model, {"x": x, "y": y, "verbose": 0, **arguments})
    planned = PlannedFit(call, plan or Plan(), None if declined is None else declined.append)
    return planned.fit(lambda made: model.fit(**made.arguments)).history


def ticking(seconds):
    """A clock that moves on by this much each time it is read, which is about once for each step."""
    return itertools.count(0.0, seconds).__next__


def state_of(model):
    return [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]


def assert_same_state(ours, theirs, tolerance=0):
    for new, old in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(new, old, tolerance, tolerance)
