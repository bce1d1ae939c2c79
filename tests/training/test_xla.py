"""Switching XLA changes no draw, hides no error, and makes no NaN."""

import inspect
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.training import fit_by, state_of

from tfspeed.plan.settings import Plan, StepSettings
from tfspeed.training.step import xla

X = np.random.default_rng(0).integers(1, 9, (12, 3)).astype("float32")
Y = np.arange(12) % 2
ARGUMENTS = {"batch_size": 4, "shuffle": False, "verbose": 0}


def model_with(*layers, own_xla=False):
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Flatten(), keras.layers.Dense(2)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=own_xla)
    return model


def compared(make, groups, x=X, y=Y):
    """Trains as Keras does, and gives the number of switched steps and the codes of what was declined."""
    declined, states = [], []

    def switched(model):
        plan = Plan(step=StepSettings(xla=not model.jit_compile))
        fit_by(model, x, y, plan=plan, declined=declined, **ARGUMENTS)

    for fit in (lambda model: model.fit(x, y, **ARGUMENTS), switched):
        tf.random.set_seed(None)
        random.seed(0)
        fit(model := make())
        states.append(np.concatenate([value.ravel() for value in state_of(model)]))
    np.testing.assert_allclose(states[1], states[0], atol=1e-5)
    return sum(steps for _, steps in groups), [decision.code for decision in declined]


def applying(function):
    return keras.layers.Lambda(function, output_shape=(3,))


@pytest.mark.parametrize("own_xla", [False, True], ids=["on", "off"])
def test_draws_stay_those_of_the_script(own_xla, groups):
    def make():
        noise = applying(lambda x: x + tf.random.stateless_normal([3], [1, 2]))
        shared = keras.layers.Dropout(0.5)
        return model_with(
            keras.layers.Dense(3),
            noise,
            shared,
            applying(lambda x: shared(x, training=True)),
            own_xla=own_xla,
        )

    assert compared(make, groups) == (2, [])


def test_a_generator_keeps_xla_as_it_is(groups):
    def make():
        draws = tf.random.Generator.from_seed(5)
        return model_with(applying(lambda x: x + draws.normal([3])))

    assert compared(make, groups) == (0, ["seeded-draws"])


def test_what_the_batch_alone_decides_is_not_rounded_otherwise(groups):
    root = applying(lambda x: tf.sqrt(1 - x / 255))
    assert compared(lambda: model_with(root), groups, np.full_like(X, 255)) == (2, [])


def test_a_step_that_meets_zero_over_zero_is_left_to_keras(groups):
    def make():
        masked = applying(lambda x: tf.cast(x > 0, x.dtype) * tf.sqrt(x * x))
        return model_with(keras.layers.Dense(3, use_bias=False), masked)

    assert compared(make, groups, np.concatenate([X[:4], np.zeros_like(X[:4]), X[8:]])) == (1, [])


def test_a_bad_label_is_still_an_error():
    with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 7"):
        fit_by(model_with(), X, np.append(Y[:-1], 7), plan=Plan(step=StepSettings(xla=True)), **ARGUMENTS)


def test_a_bad_index_is_still_an_error():
    model, x = model_with(keras.layers.Embedding(9, 2)), np.concatenate([X[:-1], [[1, 9, 1]]])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 9\)"):
        fit_by(model, x, Y, plan=Plan(step=StepSettings(xla=True)), **ARGUMENTS)


def test_a_bad_index_that_the_scripts_xla_lets_pass_is_no_error(groups):
    x = np.concatenate([X[:-1], [[1, 9, 1]]])
    assert compared(lambda: model_with(keras.layers.Embedding(9, 2), own_xla=True), groups, x) == (1, [])


def test_the_listed_elementwise_ops_are_alike_wherever_their_conditions_hold():
    numbers = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, 2.5, -2.5, 100, -100, 1e30, 1e-30])
    pairs = [grid.ravel() for grid in np.meshgrid(numbers, numbers)]

    def results(*operands):
        found = {"Cast": tf.cast(operands[0], tf.int32)}
        for name in sorted(xla.ALIKE | xla.ALIKE_FOR_FLOATS):
            make = getattr(tf.raw_ops, name)
            needed = [key for key, p in inspect.signature(make).parameters.items() if p.default is p.empty]
            is_elementwise = set(needed) <= {"x", "y", "dy", "features", "gradients", "outputs"}
            if needed and is_elementwise and not name.startswith(("Logical", "Bitwise", "Batch", "Truncate")):
                found[name] = make(**dict(zip(needed, operands, strict=False)))
        return {
            name: (value, list(xla.conditions(value.op, value.op.inputs))) for name, value in found.items()
        }

    plain, compiled = (tf.function(results, autograph=False, jit_compile=on)(*pairs) for on in (False, True))
    assert len(plain) > 50
    for name, (values, conditions) in plain.items():
        held = np.all([np.ones(len(values), bool), *conditions], 0)
        ours, theirs = (np.float64(each)[held] for each in (compiled[name][0], values))
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-6, err_msg=name)
