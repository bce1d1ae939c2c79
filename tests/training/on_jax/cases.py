"""The train step on JAX. test_jax.py runs these in a process of their own, with that backend."""

import gc
import weakref

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from support.policies import KEEPS_ALL
from support.training import ticking

import tfspeed
from tfspeed.adapters.calls import ModelCall
from tfspeed.internals import jax_cache
from tfspeed.internals.patches import patched
from tfspeed.machine import cpu
from tfspeed.plan import plan_file
from tfspeed.plan.settings import Plan, Process, Recipe, StepSettings
from tfspeed.report.record import Report
from tfspeed.runtime.compiled_programs import CompiledPrograms
from tfspeed.session.step_optimizer import StepOptimizer
from tfspeed.settings import Settings
from tfspeed.training.search.trial_runner import trial_runner_for
from tfspeed.training.step import precision
from tfspeed.training.step.on_jax.groups import JitLoop

X = np.random.default_rng(0).normal(size=(400, 4))
Y = X @ [1.0, -2.0, 0.5, 0.0]
IMAGES = np.random.default_rng(1).random((16, 8, 8, 1), "float32")
layers = keras.layers


@pytest.fixture(autouse=True, scope="module")
def compiled_once(tmp_path_factory):
    with patched(*jax_cache.patches(CompiledPrograms(tmp_path_factory.mktemp("programs") / "jax"))):
        yield


@pytest.fixture(autouse=True)
def all_kept(use_policy):
    use_policy(**{**vars(KEEPS_ALL), "clock": ticking(0.01)})


@pytest.fixture
def groups(monkeypatch):
    """The number of steps in each group, after that of the check."""
    sizes, pure = [], JitLoop.pure
    monkeypatch.setattr(JitLoop, "pure", lambda *given: sizes.append(len(given[2])) or pure(*given))
    return sizes


class Counting(keras.Sequential):
    """Notes the type of its hidden layer in each trace of its step."""

    def train_step(self, state, data):
        TRACED.append(self.layers[0].compute_dtype)
        return super().train_step(state, data)


TRACED = []


def regressor(*more, **options):
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(4, activation="relu", name="hidden")
    model = Counting([keras.Input([4], name="x"), hidden, *more, layers.Dense(1, name="out")], name="net")
    model.compile(keras.optimizers.SGD(0.01), "mse", **options)
    TRACED.clear()
    return model


def observed(model, history):
    variables = [*model.variables, *model.optimizer.variables]
    return history.history, [variable.numpy().tobytes() for variable in variables], list(TRACED)


def run(model, allow=(), plan=None, **arguments):
    participant = StepOptimizer(Settings.checked(1e6, allow), plan)
    call = ModelCall("fit", model, {"verbose": 0, **arguments})
    history = participant.around_model_call(call, lambda made: made.model.fit(**made.arguments))
    return history, {made.rewrite: made.code for made in participant.contribute(Report()).decisions}


def dataset(rows=400):
    return tf.data.Dataset.from_tensor_slices((X[:rows], Y[:rows])).batch(8)


def reusing_a_buffer():
    x, y = np.empty((8, 4)), np.empty(8)
    for start in range(0, 400, 8):
        x[:], y[:] = X[start : start + 8], Y[start : start + 8]
        yield x, y


INPUTS = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 8, "validation_split": 0.2, "shuffle": True},
    "a short last batch, and no length": lambda: {"x": dataset(395).filter(lambda *_: True)},
    "epochs that end in mid-stream": lambda: {"x": dataset().repeat(), "steps_per_epoch": 37},
    "data that runs out": lambda: {"x": dataset(), "steps_per_epoch": 35},
    "a generator": lambda: {"x": reusing_a_buffer(), "steps_per_epoch": 16},
}


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("name", INPUTS)
def test_groups_take_the_steps_of_the_script_to_the_bit_and_trace_none_of_its_python(name, groups):
    common = {"epochs": 3, "shuffle": False}
    expected = observed(model := regressor(), model.fit(**common | INPUTS[name](), verbose=0))
    history, codes = run(model := regressor(), **common | INPUTS[name]())
    assert observed(model, history) == expected
    assert (codes["steps-per-execution"], sum(groups) > 30) == ("faster", True)


def test_a_callback_sees_every_step_with_its_logs_and_weights(groups):
    def watched(fit):
        model, seen = regressor(), []

        class Watcher(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs):
                seen.append((batch, logs["loss"], self.model.get_weights()[0].sum()))
                self.model.stop_training = len(seen) == 130

        return fit(model, x=X, y=Y, batch_size=8, epochs=4, verbose=0, callbacks=[Watcher()]), seen

    (_, codes), seen = watched(run)
    assert seen == watched(keras.Model.fit)[1]
    assert (codes, groups) == ({"direct-steps": "faster", "steps-per-execution": "batch-callback"}, [])


def test_a_whole_session_gives_the_same_with_a_callback_and_a_second_fit():
    def train():
        model, options = regressor(), {"batch_size": 8, "verbose": 0, "validation_split": 0.2}
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        model.fit(X, Y, epochs=2, callbacks=[halving], **options)
        return observed(model, model.fit(X, Y, **options))

    expected = train()
    with tfspeed.enable(quiet=True) as session:
        assert train() == expected
    kept = {made.rewrite for made in session.report().decisions if made.outcome == "kept"}
    assert "steps-per-execution" in kept


def test_the_input_of_a_call_is_freed_without_the_collector():
    (model := regressor()).predict(X[:256], batch_size=256, verbose=0)
    arguments = {"x": X[:256].astype("float32"), "batch_size": 256, "verbose": 0}
    held = weakref.ref(arguments["x"])
    gc.disable()
    try:
        StepOptimizer(Settings()).around_model_call(
            ModelCall("predict", model, arguments), lambda made: model.predict(**made.arguments)
        )
        del arguments
        later = jax.device_put(np.zeros(1)) + 1  # JAX drops the arrays of a step at its next call.
        assert (held(), later.tolist()) == (None, [1])
    finally:
        gc.enable()


def test_the_steps_before_an_error_of_the_input_are_taken(groups):
    def failing():
        yield from reusing_a_buffer()
        raise KeyError("lost")

    with pytest.raises(KeyError, match="lost"):
        run(model := regressor(), x=failing(), shuffle=False)
    assert (int(model.optimizer.iterations), len(groups)) == (50, 2)


def test_a_loop_that_rounds_in_another_way_is_not_used(monkeypatch):
    pure = JitLoop.pure
    monkeypatch.setattr(JitLoop, "pure", lambda loop, state, batches: pure(loop, state, batches[1:]))
    assert run(regressor(), x=dataset(), shuffle=False)[1]["steps-per-execution"] == "other-results"


def test_a_step_that_calls_python_is_never_taken_for_a_check():
    calls = []
    noting = layers.Lambda(lambda x: jax.debug.callback(lambda: calls.append(1)) or x, output_shape=(4,))
    model = regressor(noting, jit_compile=True)
    calls.clear()
    codes = run(model, x=dataset(), shuffle=False)[1]
    jax.effects_barrier()
    assert (codes["steps-per-execution"], len(calls)) == ("side-effects", 50)


def test_evaluate_and_predict_give_the_same():
    model, participant = regressor(), StepOptimizer(Settings())
    for method, arguments in ("evaluate", {"x": X, "y": Y}), ("predict", {"x": X}):
        call = ModelCall(method, model, {**arguments, "batch_size": 8, "verbose": 0})
        ours = participant.around_model_call(call, lambda c: getattr(c.model, c.method)(**c.arguments))
        np.testing.assert_array_equal(ours, getattr(model, method)(**call.arguments))
    assert "100 steps" in participant.contribute(Report()).decisions[0].reason


def test_half_precision_takes_turns_and_leaves_the_model_in_float32(monkeypatch):
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: True)
    arguments = {"x": dataset(), "epochs": 2, "shuffle": False, "verbose": 0}
    expected = regressor().fit(**arguments).history["loss"]
    history, codes = run(model := regressor(), "precision", **arguments)
    assert (codes["precision-bfloat16"], codes["precision-float16"]) == ("faster", "no-hardware")
    assert history.history["loss"] != expected
    np.testing.assert_allclose(history.history["loss"], expected, rtol=0.05)
    assert ([layer.compute_dtype for layer in model.layers], int(model.optimizer.iterations)) == (
        ["float32"] * 2,
        100,
    )


def planned(tmp_path, model, plan, **arguments):
    plan_file.write(plan, path := tmp_path / "tfspeed.toml")
    return run(model, plan=path, **arguments)


def test_a_plan_for_tensorflow_is_applied_as_far_as_it_holds(tmp_path, groups, capsys, monkeypatch):
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "")
    step = StepSettings(steps_per_execution=16, arrays=True, xla=False)
    recipe = Recipe(batch_size=8, epochs=2, schedule="one-cycle", learning_rate=0.05)
    arguments = {"x": X, "y": Y, "batch_size": 4, "epochs": 9}
    history, codes = planned(tmp_path, model := regressor(), Plan(Process(1), step, recipe), **arguments)
    left_out = dict.fromkeys(("intra-op-threads", "arrays", "xla"), "other-backend")
    assert (codes, max(groups)) == ({"direct-steps": "faster", **left_out}, 16)
    assert capsys.readouterr().err.count("is left out") == 3
    assert (int(model.optimizer.iterations), float(model.optimizer.learning_rate)) == (100, np.float32(0.01))

    def one_cycle(step):
        return 0.05 * keras.ops.minimum(0.04 + 0.96 * step / 25, (100 - step) / 75)

    schedule = type("Cycle", (keras.optimizers.schedules.LearningRateSchedule,), {})()
    type(schedule).__call__ = staticmethod(one_cycle)
    (by_hand := regressor()).compile(keras.optimizers.SGD(schedule), "mse")
    expected = by_hand.fit(X, Y, batch_size=8, epochs=2, verbose=0).history["loss"]
    np.testing.assert_allclose(history.history["loss"], expected, rtol=1e-3)


def test_float16_scales_the_loss_around_a_layer_wise_optimizer(tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "why_not", lambda *_: None)
    plan = Plan(step=StepSettings(precision="float16"), recipe=Recipe(learning_rate=20, optimizer="lars"))
    history, codes = planned(tmp_path, regressor(), plan, x=X, y=Y, batch_size=8, epochs=2)
    first, last = history.history["loss"]
    assert (list(codes), last < first / 2, TRACED[-1]) == (["direct-steps"], True, "float16")


def test_progressive_training_has_small_images_few_batches_and_some_flips(tmp_path):
    def classifier():
        sides, flip = [], layers.RandomFlip(seed=1)
        noting = layers.Lambda(lambda x: sides.append(x.shape[1]) or x, output_shape=lambda shape: shape)
        parts = [keras.Input((8, 8, 1)), flip, noting, layers.GlobalAveragePooling2D(), layers.Dense(1)]
        (model := keras.Sequential(parts)).compile("sgd", "mse", jit_compile=True)
        return model, sides, flip.generator.state

    arguments = {"x": IMAGES, "y": Y[:16], "batch_size": 2, "epochs": 2}
    model, sides, seed = classifier()
    plan = Plan(recipe=Recipe(resize_from=0.5, sample_from=0.5, augment_from=0.5))
    assert planned(tmp_path, model, plan, **arguments)[1] == {}
    by_plan = int(model.optimizer.iterations), sides[-2:], int(seed[1])
    model, sides, seed = classifier()
    kinds = tfspeed.ProgressiveResizing, tfspeed.ProgressiveSampling, tfspeed.ProgressiveAugmentation
    model.fit(**arguments, verbose=0, callbacks=[kind(start=0.5) for kind in kinds])
    # Of the first epoch's four steps two draw, and all eight of the second.
    assert by_plan == (int(model.optimizer.iterations), sides[-2:], int(seed[1])) == (12, [4, 8], 10)


def test_the_trials_of_tune_start_from_the_same_weights_and_leave_the_model_as_it_was():
    model, grouped = regressor(), StepSettings(steps_per_execution=64)
    before = [variable.numpy().tobytes() for variable in model.variables]
    arguments = {"x": X, "y": Y, "batch_size": 8, "validation_data": (X[:8], Y[:8])}
    with trial_runner_for(ModelCall("fit", model, arguments), borrows=True) as trials:
        assert trials.describe().facts.refusals["xla"].code == "other-backend"
        first = trials.train(Plan(), 0, 1e6)
        assert trials.sample(grouped) > 0
        assert [each.size for each in trials.batch_sizes(grouped, [8], 1e6).sizes] == [8]
        assert 0.001 < trials.rates(Recipe(), 1e6).suggestion < 1
        assert trials.train(Plan(step=grouped), 0, 1e6).final == first.final
    assert [variable.numpy().tobytes() for variable in model.variables] == before
    assert not model.optimizer.built
