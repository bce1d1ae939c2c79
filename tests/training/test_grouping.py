"""Steps in groups give the very weights, steps and callbacks of Keras's own loop."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.training import assert_same_state, classifier, fit_by, state_of, table
from tensorflow.python.framework import config

from tfspeed.adapters import state
from tfspeed.adapters.calls import ModelCall
from tfspeed.adapters.inputs import FitInput
from tfspeed.plan.settings import Plan, Recipe, StepSettings
from tfspeed.training import callbacks
from tfspeed.training.recipes import applying, rates
from tfspeed.training.step import variants
from tfspeed.training.step.feed.arrays import ArrayBatches

X, Y = table()
GROUPED, GATHERED = (
    Plan(step=StepSettings(steps_per_execution=8)),
    Plan(step=StepSettings(steps_per_execution=8, arrays=True)),
)


def batched():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(150, seed=1).batch(8)


def growing():
    """Of unknown length, and longer in each epoch, which Keras cuts short."""
    lengths = iter(range(9, 99, 3))
    spec = (tf.TensorSpec((8, 5)), tf.TensorSpec((8,), tf.int64))
    return tf.data.Dataset.from_generator(lambda: [(X[:8], Y[:8])] * next(lengths), output_signature=spec)


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (batched, {}),
        (lambda: batched().repeat(), {"steps_per_epoch": 11}),
        (batched, {"steps_per_epoch": 11}),
        (growing, {}),
    ],
    ids=["whole", "steps_per_epoch", "runs out", "unknown length"],
)
def test_a_dataset_is_trained_on_as_by_keras(make, arguments, groups):
    arguments = {"epochs": 3, "shuffle": False, "verbose": 0, **arguments}
    plain, ours = classifier(), classifier()
    expected = plain.fit(make(), **arguments).history
    assert fit_by(ours, make(), plan=GROUPED, **arguments) == expected
    assert_same_state(state_of(ours), state_of(plain))
    assert ("from_iterator", 8) in groups


@pytest.mark.parametrize(
    "arguments", [{"validation_split": 0.1, "class_weight": {0: 2.0}}, {"shuffle": False}]
)
def test_arrays_are_gathered_in_the_order_of_keras(arguments, groups):
    arguments = {"batch_size": 8, "epochs": 2, "verbose": 0, **arguments}
    plain = classifier()
    expected = plain.fit(X.astype("float64"), Y, **arguments).history
    ours = classifier()
    assert fit_by(ours, X.astype("float64"), Y, plan=GATHERED, **arguments) == expected
    assert_same_state(state_of(ours), state_of(plain))
    assert groups.count(("from_group", 8)) >= 2


def test_arrays_stay_with_keras_if_its_order_is_another(monkeypatch, groups):
    monkeypatch.setattr(ArrayBatches, "_next_order", lambda _: np.arange(len(X)))
    plain = classifier()
    plain.fit(X, Y, batch_size=8, verbose=0)
    ours = classifier()
    fit_by(ours, X, Y, plan=GATHERED, batch_size=8)
    assert_same_state(state_of(ours), state_of(plain))
    assert {name for name, _ in groups} == {"from_iterator"}


def test_a_callback_for_batches_sees_every_step():
    model, seen, declined = classifier(), [], []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: seen.append(int(model.optimizer.iterations))
    )
    fit_by(model, X, Y, plan=GROUPED, declined=declined, callbacks=[note])
    assert seen == [1, 2, 3, 4, 5]
    assert [decision.code for decision in declined] == ["batch-callback"]


class Saver(keras.callbacks.ModelCheckpoint):
    def on_train_batch_end(self, batch, logs=None):
        pass


@pytest.mark.parametrize(
    ("callback", "cares"),
    [
        (keras.callbacks.EarlyStopping(), False),
        (keras.callbacks.ModelCheckpoint("a.keras"), False),
        (keras.callbacks.TensorBoard(), False),
        (keras.callbacks.LambdaCallback(on_epoch_end=print), False),
        (keras.callbacks.ModelCheckpoint("a.keras", save_freq=3), True),
        (keras.callbacks.TensorBoard(update_freq=5), True),
        (keras.callbacks.TerminateOnNaN(), True),
        (Saver("a.keras"), True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_which_callbacks_care_about_single_batches(callback, cares):
    assert (callbacks.why_not_grouped(classifier(), {"callbacks": [callback]}) is not None) == cares


def test_a_callback_may_train_and_recompile_between_epochs():
    def trained(fit):
        model = classifier()

        def meddle(epoch, logs):
            model.train_on_batch(X[:8], Y[:8])
            model.compile("sgd", "sparse_categorical_crossentropy")
            model.make_train_function()

        fit(model, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=meddle)], epochs=2, verbose=0)
        return state_of(model)

    expected = trained(lambda model, **arguments: model.fit(X, Y, **arguments))
    assert_same_state(
        trained(lambda model, **arguments: fit_by(model, X, Y, plan=GROUPED, **arguments)), expected
    )


class Noisy(keras.Layer):
    def call(self, inputs):
        return inputs + tf.random.normal(tf.shape(inputs))


@pytest.mark.parametrize(
    "step", [StepSettings(steps_per_execution=8), StepSettings(xla=True)], ids=["group", "xla"]
)
def test_seeded_draws_are_left_alone(step):
    def noisy():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((5,)), Noisy(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    plain, declined = noisy(), []
    plain.fit(X, Y, epochs=2, verbose=0)
    fit_by(ours := noisy(), X, Y, plan=Plan(step=step), declined=declined, epochs=2)
    assert [decision.code for decision in declined] == ["seeded-draws"]
    assert_same_state(state_of(ours), state_of(plain))


@pytest.mark.parametrize("plan", [GROUPED, GATHERED], ids=["grouped", "gathered"])
def test_each_outputs_logged_loss_weighs_the_short_batch_as_keras_does(plan, groups):
    def two_headed():
        keras.utils.set_random_seed(0)
        given = keras.Input((5,))
        model = keras.Model(given, [keras.layers.Dense(1, name=name)(given) for name in "ab"])
        model.compile(keras.optimizers.SGD(1e-3), ["mse", "mae"])
        return model

    targets = [np.where(np.arange(len(X)) < len(X) - 1, 0, 100.0)] * 2
    arguments = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
    expected = two_headed().fit(X, targets, **arguments).history
    assert fit_by(two_headed(), X, targets, plan=plan, **arguments) == {
        name: pytest.approx(values) for name, values in expected.items()
    }
    assert groups


def test_a_stop_at_an_epochs_start_costs_one_step_as_in_keras():
    class Stopping(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.stop_training = epoch == 1

    model = classifier()
    fit_by(model, X, Y, plan=GROUPED, batch_size=8, epochs=3, callbacks=[Stopping()])
    assert int(model.optimizer.iterations) == 19 + 1


def test_a_stop_that_comes_during_the_trials_of_a_fit_holds():
    model = classifier()
    model.stop_training = False
    with state.attributes_kept(model):
        model.stop_training = True
    assert model.stop_training


def test_xla_stays_off_where_the_script_asks_for_deterministic_ops(monkeypatch):
    monkeypatch.setattr(config, "is_op_determinism_enabled", lambda: True)
    assert "deterministic" in variants.refusals(classifier(), {})["xla"].reason


@pytest.fixture
def cap():
    if not hasattr(keras.config, "set_max_steps_per_epoch"):
        pytest.skip("this Keras has no limit on the steps")
    yield keras.config.set_max_steps_per_epoch
    keras.config.set_max_steps_per_epoch(None)


@pytest.mark.filterwarnings("ignore:Limiting steps", "ignore:Your input ran out")
@pytest.mark.parametrize("most", [9, 30], ids=["part of the data", "more than the data"])
def test_keras_limit_on_the_steps_leaves_the_arrays_with_keras(cap, most, groups):
    cap(most)
    arguments = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
    plain, ours, declined = classifier(), classifier(), []
    plain.fit(X, Y, **arguments)
    fit_by(ours, X, Y, plan=GATHERED, declined=declined, **arguments)
    assert_same_state(state_of(ours), state_of(plain))
    assert [decision.code for decision in declined] == ["own-order"]
    assert ("from_iterator", 8) in groups


def test_keras_limit_on_the_steps_sets_the_epochs_length_and_the_default_batch(cap):
    cap(3)
    assert (FitInput({"x": X}).steps, FitInput({"x": X}).batch_size) == (3, 50)
    assert FitInput({"x": batched(), "steps_per_epoch": 11}).steps == 3
    assert FitInput({"x": batched(), "steps_per_epoch": 2}).steps == 2
    cap(6)
    larger = applying.with_larger_batches(ModelCall("fit", None, {"x": X, "batch_size": 8}), 2).arguments
    assert (larger["batch_size"], larger["steps_per_epoch"]) == (16, 3)


@pytest.mark.parametrize(
    ("at_first", "rows", "later_size"),
    [(True, 20, 8), (False, 16, 8), (True, 16, 4)],
    ids=["frozen", "thawed", "frozen, and traced again for new shapes"],
)
def test_a_change_of_trainable_after_a_plan_counts_as_it_does_in_keras(
    at_first, rows, later_size, capsys, monkeypatch
):
    def trained(fit):
        model = classifier()
        model.layers[0].trainable = at_first
        fit(model, X[:rows], Y[:rows], batch_size=8, shuffle=False, verbose=0)
        model.layers[0].trainable = not at_first
        model.fit(X[:rows], Y[:rows], batch_size=later_size, shuffle=False, verbose=0)
        assert [layer.trainable for layer in model.layers] == [not at_first, True, True]
        assert len(model.trainable_weights) == (2 if at_first else 4)
        return state_of(model)

    # A recipe traces the step itself. Here it leaves the rate alone.
    plan = Plan(step=GROUPED.step, recipe=Recipe(schedule="warm-up"))
    monkeypatch.setattr(rates.ScheduledRate, "__call__", lambda _, step, batch: step(batch))
    assert_same_state(trained(functools.partial(fit_by, plan=plan, declined=[])), trained(keras.Model.fit))
    assert capsys.readouterr().err.count("Keras needs `compile`") == 1


def test_a_recipes_batch_size_does_not_let_a_change_of_trainable_through():
    model, plan = classifier(), Plan(recipe=Recipe(batch_size=16))
    fit_by(model, X[:16], Y[:16], batch_size=8, plan=plan, declined=[])
    model.layers[0].trainable, before = False, model.get_weights()[0]
    model.fit(X[:16], Y[:16], batch_size=8, verbose=0)
    assert (model.get_weights()[0] != before).any()
