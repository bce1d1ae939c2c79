"""Whole `fit` calls composed at random, with every legal setting forced, against Keras alone.

Set TFSPEED_TEST_SEEDS to a range such as 100:300 to try other trainings.
"""

import os

import keras
import numpy as np
import pytest
from support.fuzzing.random_fits import Script
from support.training import fit_by, ticking

from tfspeed.adapters.calls import ModelCall
from tfspeed.plan.settings import Plan, StepSettings
from tfspeed.session import step_optimizer
from tfspeed.settings import Settings

SEEDS = range(*map(int, os.environ.get("TFSPEED_TEST_SEEDS", "0:6").split(":")))


def searching(switches_xla):
    participant = step_optimizer.StepOptimizer(Settings.checked(1e6, (), () if switches_xla else ("xla",)))

    def fit(model, **arguments):
        call = ModelCall("fit", model, arguments)
        return participant.around_model_call(call, lambda made: made.model.fit(**made.arguments)).history

    return fit


def by_a_plan(switches_xla):
    def fit(model, **arguments):
        step = StepSettings(
            steps_per_execution=8, arrays=True, xla=not model.jit_compile if switches_xla else None
        )
        return fit_by(model, plan=Plan(step=step), declined=[], **arguments)

    return fit


def assert_alike(ours, theirs, tolerance, path=""):
    assert type(ours) is type(theirs), path
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs), path
        for name in theirs:
            assert_alike(ours[name], theirs[name], tolerance, f"{path}/{name}")
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs), path
        for number, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_alike(*pair, tolerance, f"{path}/{number}")
    elif isinstance(theirs, float) or getattr(theirs, "dtype", None) == np.float32:
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=path)
    else:
        np.testing.assert_equal(
            keras.tree.map_structure(np.asarray, ours), keras.tree.map_structure(np.asarray, theirs), path
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_training_is_that_of_keras(seed, worth_it, all_faster, use_policy):
    use_policy(clock=ticking((0.4, 0.08, 0.01)[seed % 3]))  # The search starts after 4, 14 or 17 steps.
    switches_xla = seed % 2 == 1
    print(Script(seed))
    expected = Script(seed).run(lambda model, **arguments: model.fit(**arguments).history)
    found = Script(seed).run((by_a_plan if seed % 8 in (2, 5, 7) else searching)(switches_xla))
    assert_alike(found, expected, 1e-4 if switches_xla else 1e-6)
