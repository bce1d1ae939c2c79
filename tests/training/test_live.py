"""The search inside a script's own `fit`."""

import functools
import gc
import random
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.training import assert_same_state, classifier, fit_by, state_of, table, ticking

import tfspeed
from tfspeed.adapters import train_function
from tfspeed.adapters.calls import ModelCall
from tfspeed.experiment.statistics import Comparison
from tfspeed.internals.keras import step_traces
from tfspeed.plan import plan_file
from tfspeed.plan.settings import MeasuredTimes, Origin, Plan, Process, Recipe, StepSettings
from tfspeed.refusal import Refusal
from tfspeed.report.parts.training import Training, WaterfallStage
from tfspeed.report.record import Report
from tfspeed.session import step_optimizer
from tfspeed.settings import Settings
from tfspeed.training.search import moves
from tfspeed.training.step import dry_run, precision, variants
from tfspeed.training.step.feed.arrays import ArrayBatches
from tfspeed.training.step.runner import StepLoop
from tfspeed.training.step.single_step import KerasStep
from tfspeed.training.step.xla import XlaSwitchedStep

X, Y = table(300)
ARGUMENTS = {"x": X, "y": Y, "batch_size": 8, "epochs": 2, "verbose": 0}


def run(model, *, allow=(), skip=("xla",), plan=None, price=None, fits=1, **arguments):
    participant = step_optimizer.StepOptimizer(Settings.checked(1e6, allow, skip), plan, price)
    for number in range(fits):
        call = ModelCall("fit", model, {**ARGUMENTS, **arguments}, number=number)
        participant.around_model_call(call, lambda made: made.model.fit(**made.arguments))
    return participant.contribute(Report())


def outcomes(report):
    return {
        decision.rewrite: (decision.outcome, decision.code)
        for decision in report.decisions
        if decision.rewrite != "direct-steps"
    }


@pytest.fixture(scope="module")
def as_written():
    model = classifier("adam", metrics=["accuracy"])
    return model.fit(**ARGUMENTS).history, state_of(model)


def test_exact_settings_need_no_trial_and_the_results_are_the_same(worth_it, as_written, use_policy):
    use_policy(compare=pytest.fail)
    report = run(model := classifier("adam", metrics=["accuracy"]), price=3600)
    assert outcomes(report) == dict.fromkeys(("steps-per-execution", "arrays"), ("kept", "faster"))
    assert model.history.history == as_written[0]
    assert_same_state(state_of(model), as_written[1])
    training = report.to_dict()["training"]
    assert [stage["name"] for stage in training["waterfall"]] == ["as written", "step settings"]
    assert training["cost"] == pytest.approx(training["seconds"])


def test_the_steps_of_a_setting_that_loses_are_real_ones(worth_it, as_written, use_policy, groups):
    def compare(baseline, candidate):
        baseline(), candidate()
        return Comparison((1.0,) * 3, (3.0,) * 3)

    use_policy(compare=compare)
    report = run(model := classifier("adam", metrics=["accuracy"]), skip=["steps-per-execution"])
    assert outcomes(report) == {"xla": ("rejected", "not-faster")}
    assert model.history.history["loss"] == pytest.approx(as_written[0]["loss"])
    assert_same_state(state_of(model), as_written[1], 1e-5)
    assert groups
    assert not report.parts


def test_a_second_fit_goes_on_with_what_the_first_found(worth_it, all_faster, groups, monkeypatch):
    plain = classifier()
    plain.fit(**ARGUMENTS), plain.fit(**ARGUMENTS)
    run(model := classifier())
    groups.clear()
    monkeypatch.delattr(StepLoop, "prepare")  # Nothing is traced again.
    assert outcomes(run(model))["arrays"] == ("kept", "faster")
    assert_same_state(state_of(model), state_of(plain))
    assert ("from_group", 34) in groups


def test_a_tuned_model_holds_nothing_of_ours_and_is_freed(worth_it, all_faster):
    (plain := classifier()).fit(**ARGUMENTS)
    model = classifier()
    gc.collect()
    gc.disable()
    try:
        assert outcomes(run(model))["arrays"] == ("kept", "faster")
        # Copies of the script's arrays do not wait for the collector.
        assert not any(type(held) is ArrayBatches for held in gc.get_objects())
    finally:
        gc.enable()
    assert train_function.is_made_by_keras(model.train_function)
    assert (vars(model).keys(), vars(model.train_function)) == (vars(plain).keys(), {})
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_job_with_nothing_to_gain_is_not_even_traced(monkeypatch, use_policy):
    use_policy(clock=ticking(0.1))
    monkeypatch.delattr(variants.StepVariants, "runner")
    expected = {"steps-per-execution": ("declined", "long-step"), "xla": ("declined", "short-job")}
    assert outcomes(run(classifier(), skip=())) == expected


def test_a_step_that_calls_python_is_called_no_more_often(worth_it, all_faster):
    calls = []

    class Counting(keras.Sequential):
        def train_step(self, data):
            tf.py_function(lambda: calls.append(1), [], [])
            return super().train_step(data)

    model = Counting([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    assert ("declined", "side-effects") in outcomes(run(model)).values()
    assert len(calls) == int(model.optimizer.iterations) == 76


def test_a_failed_search_leaves_the_training_as_written(worth_it, as_written, monkeypatch, caplog):
    monkeypatch.delenv("TFSPEED_RAISE")
    monkeypatch.delattr(moves, "apply")
    report = run(model := classifier("adam", metrics=["accuracy"]))
    assert outcomes(report) == {"step": ("declined", "failed")}
    assert "failed while searching the train step's settings" in caplog.text
    assert_same_state(state_of(model), as_written[1])


@pytest.mark.parametrize(
    ("hardware", "outcome"), [(True, ("kept", "faster")), (False, ("declined", "no-hardware"))]
)
def test_precision_is_tried_only_with_the_hardware(worth_it, all_faster, monkeypatch, hardware, outcome):
    monkeypatch.setattr(precision.cpu, "has_bfloat16", lambda: hardware)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda *_: [])
    report = run(classifier(), allow=["precision", "recipe"], skip=("xla", "steps-per-execution"))
    assert outcomes(report)["precision-bfloat16"] == outcome
    assert outcomes(report)["recipe"] == ("declined", "needs-tuning")


def test_a_plan_for_another_machine_is_applied_with_a_warning(tmp_path, capsys):
    plan = Plan(
        step=StepSettings(),
        recipe=Recipe(epochs=1),
        tuned_for=Origin("an abacus"),
        measured=MeasuredTimes(9, recipe=3),
    )
    plan_file.write(plan, tmp_path / "plan.toml")
    report = run(model := classifier(), plan=tmp_path / "plan.toml")
    assert "tuned for another machine (an abacus)" in capsys.readouterr().err
    assert len(model.history.epoch) == 1
    assert not report.parts[0].waterfall


def test_draws_that_an_input_makes_during_the_search_are_not_made_again(worth_it, monkeypatch):
    drawn = []

    def check(*_):
        drawn.extend([np.random.rand(), random.random()])  # as an input that reads ahead would

    monkeypatch.setattr(precision, "why_not", lambda *_: None)
    monkeypatch.setattr(dry_run, "require_alike_in_precision", check)
    batches = ((X[:8], Y[:8]) for _ in range(20))
    run(classifier(), allow=["precision"], x=batches, y=None, batch_size=None, epochs=1, shuffle=False)
    assert drawn
    assert not {np.random.rand(), random.random()} & set(drawn)


def test_a_script_that_groups_its_own_steps_keeps_its_seeded_draws(worth_it):
    class Noisy(keras.Sequential):
        def train_step(self, batch):
            return super().train_step((batch[0] + tf.random.normal([5]), batch[1]))

    def trained(fit):
        keras.utils.set_random_seed(0)
        model = Noisy([keras.Input((5,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", steps_per_execution=2)
        fit(model)
        return state_of(model)

    assert_same_state(trained(run), trained(lambda model: model.fit(**ARGUMENTS)))


def test_skipping_reaches_every_setting_of_a_plan():
    plan = Plan(Process(2, 2, True), StepSettings(2, 8, True, True, True))
    assert moves.without(plan, set(moves.NAMES) - {"arrays"}) == Plan()
    assert moves.without(plan, {"onednn"}) == Plan(Process(2, 2), plan.step)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_second_fit_that_keras_traces_again_trains_what_keras_would(worth_it, all_faster, frozen, groups):
    examples = tf.data.Dataset.from_tensor_slices((X, Y))

    def trained(fit):
        # No batch is short, so Keras has traced for batches of 10 alone.
        fit(model := classifier(), x=examples.batch(10), y=None, shuffle=False)
        model.layers[0].trainable = not frozen
        groups.clear()
        fit(model, x=examples.batch(5), y=None, shuffle=False)
        return model

    plain, ours = trained(lambda model, **given: model.fit(**{**ARGUMENTS, **given})), trained(run)
    assert_same_state(state_of(ours), state_of(plain))
    assert ("from_iterator", 60) in groups


def test_a_layer_that_is_frozen_after_keras_has_traced_goes_on_training_as_in_keras(worth_it, all_faster):
    def trained(fit):
        fit(model := classifier(), x=X[:64], y=Y[:64], epochs=1)  # too short for a search
        model.layers[0].trainable = False
        fit(model, x=X[:296], y=Y[:296])
        return state_of(model)

    assert_same_state(trained(run), trained(lambda model, **given: model.fit(**{**ARGUMENTS, **given})))


@pytest.mark.parametrize("how", ["search", "plan"])
def test_progressive_callbacks_train_the_same_when_the_steps_are_grouped(worth_it, all_faster, groups, how):
    def trained(fit):
        callbacks = [tfspeed.ProgressiveAugmentation(abs, start=0.5), tfspeed.ProgressiveSampling(start=0.6)]
        fit(model := classifier(), **ARGUMENTS, callbacks=callbacks)
        assert int(model.optimizer.iterations) == 23 + 38
        return state_of(model)

    by_plan = functools.partial(fit_by, plan=Plan(step=StepSettings(steps_per_execution=64)))
    assert_same_state(trained(run if how == "search" else by_plan), trained(keras.Model.fit))
    # A group ends with the first epoch's 23rd step. A search first times 16 steps, and compares 3 batches.
    assert (("from_group", 4) if how == "search" else ("from_iterator", 22)) in groups


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_checking_a_setting_changes_no_variable_and_copies_no_weight(dtype):
    model, batch = classifier("adam", metrics=["accuracy"]), (tf.constant(X[:8]), tf.constant(Y[:8]))
    model.train_on_batch(*batch)
    spec = tf.nest.map_structure(tf.type_spec_from_value, batch)
    built = variants.StepVariants(model, KerasStep(model.train_function, spec))
    built.keras_step.run(batch)
    before, settings = (
        state_of(model) + [v.numpy() for v in model.metrics_variables],
        StepSettings(precision=dtype),
    )
    dry_run.require_same_variables(
        built.retraced(settings).trace, usual := built.keras_step.trace_for(batch), model
    )
    dry_run.require_alike_in_precision(built, settings, batch)
    XlaSwitchedStep(usual, on=dtype == "float16").rehearse(batch)
    assert_same_state(state_of(model) + [v.numpy() for v in model.metrics_variables], before)
    dry = built.retraced(settings, inner=[dry_run.WithoutUpdates(model)]).trace
    written = {id(handle) for handle, _ in step_traces.written_variables(dry.graph)}
    assert not written & {id(v.value.handle) for v in (*model.trainable_weights, *model.optimizer.variables)}
    model.layers[0].trainable = False
    with pytest.raises(Refusal, match="other weights"):
        dry_run.require_same_variables(built.retraced(StepSettings()).trace, usual, model)


def test_a_precision_that_loses_the_loss_takes_no_step(worth_it, all_faster, monkeypatch):
    def trained(fit):
        keras.utils.set_random_seed(0)
        # Half precision has too few digits to get the value back.
        shifted = keras.layers.Lambda(lambda x: (x + 4096) - 4096)
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(8), shifted, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return fit(model), state_of(model)

    monkeypatch.setattr(precision.cpu, "has_bfloat16", lambda: True)
    report, weights = trained(
        lambda model: run(model, allow=["precision"], skip=["xla", "steps-per-execution"])
    )
    assert outcomes(report)["precision-bfloat16"] == ("rejected", "other-results")
    assert_same_state(weights, trained(lambda model: model.fit(**ARGUMENTS))[1])


def test_the_trainings_of_two_cells_add_up():
    def training(**stages):
        waterfall = tuple(WaterfallStage(name.replace("_", " "), time) for name, time in stages.items())
        return Training("a machine", waterfall, seconds=waterfall[-1].seconds)

    both = training(as_written=9, precision=5).followed_by(training(as_written=4, step_settings=3))
    assert both == training(as_written=13, step_settings=12, precision=8)


def test_a_model_whose_step_was_made_eagerly_trains_on_when_that_is_switched_off():
    (model := classifier(run_eagerly=True)).fit(X[:8], Y[:8], verbose=0)
    model.run_eagerly = False
    run(model, x=tf.data.Dataset.from_tensors((X[:8], Y[:8])), y=None, batch_size=None, shuffle=False)
    assert int(model.optimizer.iterations) == 3
