"""Whole `fit` calls composed at random, with every legal setting forced, against Keras alone.

Set TFSPEED_TEST_SEEDS to a range such as 100:300 to try other trainings.
"""

import os

import keras
import numpy as np
import pytest
from support.fuzzing.random_fits import DATASETS, Script, arrays
from support.training import fit_by, ticking

from tfspeed.adapters.calls import ModelCall
from tfspeed.internals import callers
from tfspeed.plan.settings import Plan, StepSettings
from tfspeed.runtime import device_memory
from tfspeed.session import step_optimizer
from tfspeed.settings import Settings
from tfspeed.training.step.feed.reader import Reader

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


@pytest.fixture
def readers(monkeypatch):
    """The CPU passes for an accelerator, under another name. Lists the readers that are ended."""
    monkeypatch.setattr(device_memory, "accelerator_of", lambda _: "/device:CPU:0")
    monkeypatch.setattr(device_memory, "is_accelerator", "/device:CPU:0".__eq__)
    monkeypatch.setattr(device_memory, "capacity", lambda _: 1 << 22)
    monkeypatch.setattr(device_memory, "_peak", lambda _: 0)
    monkeypatch.setattr(callers, "catches_errors", lambda: False)  # A script ends at its first one.
    ended, end = [], Reader.end
    monkeypatch.setattr(Reader, "end", lambda reader: ended.append(reader) or end(reader))
    return ended


# The first of these is cut and has a compiled loop. The second has no known length, and stops early.
@pytest.mark.parametrize("seed", SEEDS if "TFSPEED_TEST_SEEDS" in os.environ else (16, 17))
def test_a_training_that_is_fed_on_an_accelerator_is_that_of_keras(seed, worth_it, all_faster, readers):
    def script():
        return Script(seed, [arrays] if seed % 5 == 4 else DATASETS, share_of_xla=0.5)

    print(script())
    expected = script().run(lambda model, **arguments: model.fit(**arguments).history)
    assert_alike(script().run(searching(False)), expected, 1e-4 if script().uses_xla else 1e-6)
    assert readers or "TFSPEED_TEST_SEEDS" in os.environ
