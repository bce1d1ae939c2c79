"""A session in this process: its patches, and what becomes of a participant that fails."""

import gc
import logging
import time
import types
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.policies import KEEPS_ALL

from tfspeed.diagnosis.findings import steps
from tfspeed.experiment import policy
from tfspeed.internals.patches import owner_of, patch, patch_everywhere
from tfspeed.report.outputs import Outputs
from tfspeed.session.input_optimizer import InputOptimizer
from tfspeed.session.observer import Observer
from tfspeed.session.participant import Participant
from tfspeed.session.session import Session
from tfspeed.settings import REWRITES, Settings

ROWS = np.arange(80.0, dtype="float32").reshape(20, 4)
ONLY_BATCHING = Settings.checked(600, skip=set(REWRITES) - {"batch-map"})


def session(*first, last=(), **options):
    optimizer = InputOptimizer(ONLY_BATCHING, quiet=True, **options)
    return Session([*first, Observer(warns_at_once=False), optimizer, *last], Outputs(quiet=True))


def data(prepare=lambda x: (x / 80, tf.reduce_sum(x) / 80)):
    return tf.data.Dataset.from_tensor_slices(ROWS).map(prepare).batch(2)


def fit(dataset, **options):
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile("sgd", "mse", **options)
    return model.fit(dataset, epochs=2, verbose=0, shuffle=False).history["loss"]


@pytest.fixture(autouse=True)
def keeping_all():
    with policy.using(KEEPS_ALL):
        yield


@pytest.fixture
def warnings(monkeypatch, caplog):
    monkeypatch.delenv("TFSPEED_RAISE")
    return lambda: [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


class Failing(Participant):
    ACTIVITY, CONSEQUENCE = "counting", "Nothing is counted."

    def __init__(self, after_the_call):
        self.after_the_call, self.calls = after_the_call, 0

    def around_model_call(self, call, proceed):
        self.calls += 1
        if self.after_the_call:
            proceed(call)
        raise KeyError("lost")


class Recorder(Participant):
    ACTIVITY = CONSEQUENCE = ""

    def __init__(self):
        self.calls = []

    def around_model_call(self, call, proceed):
        self.calls.append(call)
        return proceed(call)


@pytest.mark.parametrize("after_the_call", [False, True])
def test_a_participant_that_fails_is_dropped_alone_and_the_call_is_made_once(warnings, after_the_call):
    failing, recorder = Failing(after_the_call), Recorder()
    with session(failing, last=[recorder]) as running:
        losses = [fit(data()), fit(data())]
    np.testing.assert_allclose(losses, [fit(data())] * 2, rtol=1e-5)
    assert (failing.calls, len(recorder.calls)) == (1, 2)
    assert [record.after for record in running.report.pipelines] == ["slices | batch(2) | map"]
    assert warnings() == [
        "tfspeed failed while counting (KeyError: 'lost'). Nothing is counted. "
        "Set TFSPEED_RAISE=1 to get the traceback."
    ]


def test_the_traceback_that_the_warning_offers_shows_where_tfspeed_failed():
    with session(Failing(False)), pytest.raises(KeyError) as raised:
        fit(data())
    assert "dispatch.py" in {entry.path.name for entry in raised.traceback}


def test_a_rule_that_fails_costs_neither_the_other_findings_nor_the_compiler(warnings, monkeypatch):
    def unscaled_model_step(model):
        raise KeyError("lost")

    monkeypatch.setattr(steps, "unscaled_model_step", unscaled_model_step)
    with session() as running:
        fit(data(), run_eagerly=True)
    assert [finding.code for finding in running.report.findings] == ["eager-step"]
    assert running.report.pipelines[0].after == "slices | batch(2) | map"
    [warning] = warnings()
    assert "looking for unscaled-model-step" in warning


def test_a_call_carries_its_original_arguments_and_its_ir():
    recorder, dataset = Recorder(), data()
    with session(last=[recorder], up_front=True):
        fit(dataset)
    [call] = recorder.calls
    assert call.original_arguments["x"] is dataset
    assert call.arguments["x"] is not dataset
    assert (call.ir.op, call.with_arguments(epochs=3).ir, call.with_arguments(x=ROWS).ir) == (
        "MapDataset",
        call.ir,
        None,
    )


def test_a_session_that_is_started_again_before_the_import_patches_once(monkeypatch):
    waiting, recorder = [], Recorder()
    monkeypatch.setattr("tfspeed.session.session.after_import", lambda _, f, __: waiting.append(f) or tuple)
    running = Session([recorder], Outputs(quiet=True))
    running.start().stop()
    with running.start():
        for imported in waiting:
            imported()
        fit(data())
    assert len(recorder.calls) == 1


def test_nothing_is_left_on_the_scripts_objects():
    def use():
        dataset, weight = data(), tf.Variable(1.0)

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(x * weight)
            return tape.gradient(loss, [weight])

        short = dataset.take(2)
        batches = iter(short)
        for x, _ in batches:
            step(x)
        fit(dataset)
        return [set(vars(thing)) for thing in (dataset, short, step)]

    with session():
        ours = use()
    assert ours == use()


def test_a_dataset_is_freed_although_its_function_is_a_method_of_its_holder():
    class Trainer:
        def __init__(self):
            self.dataset = data(self.prepare)

        def prepare(self, x):
            return x / 80, tf.reduce_sum(x)

    with session() as running:
        trainer = Trainer()
        assert len([batch for batch in trainer.dataset]) == 10  # noqa: C416
        assert running.report.pipelines[0].after == "slices | batch(2) | map"
        dataset = weakref.ref(trainer.dataset)
        del trainer
        # The iterator as written, which the fast form has replaced, is freed by another thread.
        for _ in range(100):
            gc.collect()
            if dataset() is None:
                break
            time.sleep(0.05)
        assert dataset() is None


def test_a_session_that_has_stopped_leaves_the_libraries_as_they_were():
    patched = [(keras.Model, "fit"), (tf.data.Dataset, "__iter__"), (tf.GradientTape, "gradient")]

    def functions():
        return [vars(owner_of(holder, name))[name] for holder, name in patched]

    before = functions()
    with session():
        assert not set(functions()) & set(before)
    assert functions() == before


def test_patches_can_be_undone_in_any_order():
    library = types.SimpleNamespace(word=lambda: "a")
    original = library.word
    undo_b, undo_c = (patch(library, "word", lambda word, end=end: word() + end) for end in "bc")
    assert library.word() == "abc"
    undo_b()
    assert library.word() == "ac"
    undo_c()
    assert library.word is original


def test_a_patched_property_keeps_its_setter():
    class Box:
        word = property(lambda box: box.held, lambda box, word: setattr(box, "held", word))

    box, undo = Box(), patch(Box, "word", lambda word, box: word(box) + "b")
    box.word = "a"
    assert box.word == "ab"
    undo()
    assert box.word == "a"


def greeting():
    return "hello"


def test_a_patch_of_every_name_of_a_function_can_be_undone():
    undo = patch_everywhere({greeting: lambda original: original().upper()})
    assert greeting() == "HELLO"
    undo()
    assert greeting() == "hello"
