"""Try each command on one framework, and print what it did, in the words of the manual's table.

Usage: checks.py FRAMEWORK [CHECK...]. A process can hold only one backend of Keras.
"""

import contextlib
import io
import json
import os
import sys
import time
import traceback
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tfspeed
from tfspeed.adapters.calls import ModelCall
from tfspeed.autotune.search import PipelineSearch
from tfspeed.cluster.job import Refused
from tfspeed.experiment import policy
from tfspeed.experiment.statistics import Comparison
from tfspeed.internals import installation
from tfspeed.machine import system_info
from tfspeed.machine.checks import packages
from tfspeed.session.launch import CallRouter
from tfspeed.session.profile.profiler import ProfileOptions
from tfspeed.session.profile.starting import profile_in_process
from tfspeed.settings import Settings

FRAMEWORK, keras = sys.argv[1], tf.keras
ROWS = np.random.default_rng(0).random((96, 4, 4, 1), "float32")
LABELS = ROWS[:, 0, 0]
SLEEP = 0.05
UNHURRIED = policy.Policy(window_scale=0, deadline_scale=1000)
KEEPS_ALL = replace(UNHURRIED, compare=lambda *_: Comparison((2e3,) * 3, (1e3,) * 3), weighs_cost=False)
NO_READING_AHEAD = tf.data.Options()
NO_READING_AHEAD.experimental_optimization.inject_prefetch = False
ONLY_A_FEW_PASSES = {"skip": ["fuse", "xla", "chunk-map", "steps-per-execution"]}


def model(**options):
    made = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(1)])
    made.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse", **options)
    return made


def examples():
    return tf.data.Dataset.from_tensor_slices((ROWS, LABELS))


def sleepy(batches=12):
    def sleep(x):
        time.sleep(SLEEP)
        return x

    def load(x, y):
        return tf.ensure_shape(tf.numpy_function(sleep, [x], tf.float32), x.shape), y

    return examples().batch(4, drop_remainder=True).take(batches).map(load)


def fit(train, held_out=None, epochs=2, **options):
    options = {"validation_data": held_out, "epochs": epochs, "verbose": 0, "shuffle": False, **options}
    return [loss for losses in model().fit(train, **options).history.values() for loss in losses]


def step_of_tensorflow():
    weights = tf.Variable(tf.zeros([16, 1]))

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.reshape(x, [-1, 16]) @ weights - y) ** 2)
        weights.assign_sub(0.01 * tape.gradient(loss, weights))
        return loss

    return step


def step_of_jax():
    import jax

    weights = [np.zeros([16, 1], "float32")]

    @jax.jit
    def update(w, x, y):
        loss, gradient = jax.value_and_grad(lambda w: ((x.reshape(-1, 16) @ w - y) ** 2).mean())(w)
        return w - 0.01 * gradient, loss

    def step(x, y):
        weights[0], loss = update(weights[0], x, y)
        return loss

    return step


def step_of_torch():
    import torch

    weights = torch.zeros(16, 1, requires_grad=True)
    optimizer = torch.optim.SGD([weights], 0.01)

    def step(x, y):
        loss = ((torch.tensor(x).reshape(-1, 16) @ weights - torch.tensor(y)) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def loop(train, held_out=None, epochs=2, pause=0.0):
    step, losses = globals()[f"step_of_{FRAMEWORK}"](), []
    for _ in range(epochs):
        for x, y in train.as_numpy_iterator():
            losses.append(step(x, y))
            time.sleep(pause * (FRAMEWORK != "tensorflow"))
        if held_out is not None:
            losses += [x.sum() for x, _ in held_out.as_numpy_iterator()]
    return list(map(float, losses))


def under_enable(script, chosen=UNHURRIED):
    with policy.using(chosen), tfspeed.enable(quiet=True, **ONLY_A_FEW_PASSES) as session:
        result = script()
    return result, session.report()


def compiler(train):
    def script():
        keras.utils.set_random_seed(0)
        flip = keras.layers.RandomFlip(seed=1)
        noisy = examples().shuffle(96).map(lambda x, y: (tf.image.random_brightness(x * 2, 0.2), y))
        # The filter hides the length.
        batches = noisy.filter(lambda x, y: y[0] > 0.05).batch(4)
        # Where Keras peeks at a batch, a layer's later draws depend on how far tf.data has read ahead.
        flipped = batches.map(lambda x, y: (flip(x, training=True), y)).with_options(NO_READING_AHEAD)
        return train(flipped, examples().map(lambda x, y: (x * 2, y)).batch(8), 3)

    expected, (losses, report) = script(), under_enable(script, KEEPS_ALL)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    uses = ["fit", "validation"] if train is fit else ["loop", "loop"]
    assert sorted(record.use for record in report.pipelines) == uses, report
    assert all(record.after != record.before for record in report.pipelines), report
    return "yes"


def findings(train):
    flip, twin = (keras.layers.RandomFlip(seed=1) for _ in range(2))
    batches = examples().take(24).batch(4)
    pairs = batches.map(
        lambda x, y: (flip(x, training=True), twin(x, training=True), y), num_parallel_calls=2
    )
    flipped = pairs.map(lambda x, _, y: (x, y))
    _, report = under_enable(lambda: train(flipped.cache()))
    assert {"frozen-augmentation", "racing-seeds"} <= {found.code for found in report.findings}, report
    assert {found.file for found in report.findings} == {__file__}, report
    return "yes"


def clock(train):
    class Saver(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            time.sleep(SLEEP / 10)

    options = {"callbacks": [Saver()]} if train is fit else {"pause": SLEEP / 10}
    found = under_enable(lambda: train(sleepy(), sleepy(6), **options))[1].to_dict()
    seconds, details = found["time"], found["time_details"]
    # Sleeps give lower bounds, which hold on a loaded machine too.
    assert seconds["input"] > 24 * SLEEP / 3, seconds
    assert seconds["validation"] > 4 * SLEEP, seconds
    assert seconds["compile"] > 0, seconds
    assert details["wait"] == "measured", details
    if train is fit:
        assert details["callbacks"].keys() == {"Saver"}, details
        assert details["callbacks"]["Saver"] > 2 * SLEEP, details
    elif FRAMEWORK != "tensorflow":
        assert seconds["step"] > SLEEP, seconds
    return "yes"


def profile(train):
    with policy.using(UNHURRIED):
        options = ProfileOptions(Settings.checked(2))
        report = profile_in_process(options, True, lambda: train(sleepy(24), sleepy(4), 1000))
    found = report.to_dict()
    assert (report.bottleneck, report.pipelines[0].use) == ("input", train.__name__), report
    assert found["profile"]["input_seconds"] > SLEEP / 2 > found["profile"]["model_seconds"], report
    assert not [note for note in found["profile"]["notes"] if "No gradient" in note], report
    return "yes"


def explain(_):
    def script(between):
        keras.utils.set_random_seed(0)
        data, made = examples().shuffle(96).take(16).batch(4), model()
        return between(data, made), made.fit(data, epochs=2, verbose=0, shuffle=False).history["loss"]

    with policy.using(UNHURRIED):
        report, losses = script(lambda data, made: tfspeed.explain(data, made, budget=0.1))
    assert losses == script(lambda *_: None)[1]
    found = report.to_dict()["profile"]
    assert found["input_seconds"] > 0
    return "yes" if found["model_seconds"] else "input only"


def steps(_):
    made = model()
    data = examples().batch(1).repeat(2)
    report = under_enable(lambda: made.fit(data, verbose=0, shuffle=False))[1]
    return "yes" if any(decision.outcome == "kept" for decision in report.decisions) else "as written"


def doctor(_):
    printed = io.StringIO()
    # It would hide the GPUs from TensorFlow, which has started here.
    with contextlib.redirect_stdout(printed), pytest.MonkeyPatch.context() as patches:
        patches.setattr(tf.config, "set_visible_devices", lambda *_: None)
        installation.main()
    told = system_info.Installation(**json.loads(printed.getvalue().rpartition(installation.MARK)[2]))
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(system_info, "ask_tensorflow", lambda: told)
        [result] = packages.keras(system_info.read_system_info())
    words = {
        "tensorflow": "on TensorFlow",
        "jax": "on JAX 0.",
        "torch": "on PyTorch 2.",
        "keras-2": "tf_keras 2.",
    }
    assert result.finding is None
    assert words[FRAMEWORK] in str(result.check)
    return "yes"


def launch(_):
    calls = SimpleNamespace(modes=[], worker=SimpleNamespace(seeds=SimpleNamespace()))
    with pytest.raises(Refused, match="launch needs Keras"):
        CallRouter(calls).around_model_call(ModelCall("fit", model(), {}), None)
    return "refuses"


def compress(_):
    with pytest.raises(ValueError, match=r"compress (needs|reads) Keras"):
        tfspeed.compress(model(), (ROWS, LABELS), quiet=True)
    return "refuses"


def steps_that_read_twice(_):
    """A script's own function of Keras 2 may take any number of batches, and must get the same ones."""

    class Twice(keras.Sequential):
        def make_train_function(self, force=False):
            self.train_function = tf.function(lambda it: [self.train_step(next(it)) for _ in range(2)][-1])
            return self.train_function

    def script():
        keras.utils.set_random_seed(0)
        made = Twice(model().layers)
        made.compile("sgd", "mse")
        data = examples().shuffle(96).repeat().map(lambda x, y: (x * 2, y)).batch(4)
        return made.fit(data, steps_per_epoch=10, epochs=3, verbose=0).history["loss"]

    np.testing.assert_allclose(under_enable(script, KEEPS_ALL)[0], script(), rtol=1e-4)
    return "yes"


def sequence(_):
    class Loader(keras.utils.Sequence):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            time.sleep(SLEEP)
            return ROWS[:4], LABELS[:4]

    with policy.using(UNHURRIED):
        report = profile_in_process(
            ProfileOptions(Settings.checked(2)), True, lambda: fit(Loader(), None, 99)
        )
    assert (report.bottleneck, report.to_dict()["profile"]["stages"][0]["file"]) == ("input", __file__), (
        report
    )
    return "yes"


def sorted_loader(_):
    class Loader(keras.utils.Sequence):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return ROWS[:16], np.full_like(LABELS[:16], index // 6)

    made = model()
    made.compile("sgd", "binary_crossentropy")
    _, report = under_enable(lambda: made.fit(Loader(), epochs=2, verbose=0))
    assert "unmixed-batches" in {found.code for found in report.findings}, report
    return "yes"


def busy_device(_):
    """A wait for input costs nothing while the device is still at work on earlier steps."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("tfspeed.internals.frameworks.jax_runtime.is_busy", lambda: True)
        seconds = under_enable(lambda: loop(sleepy(), epochs=1))[1].to_dict()["time"]
    assert seconds["step"] > 4 * SLEEP, seconds
    return "yes"


def grouped_steps(_):
    """Keras groups the batches anew for each epoch, which must not start a new search."""

    def script():
        keras.utils.set_random_seed(0)
        data = examples().shuffle(96).map(lambda x, y: (x * 2, y)).batch(2, drop_remainder=True)
        return model(steps_per_execution=2).fit(data, epochs=3, verbose=0, shuffle=False).history["loss"]

    with mock.patch.object(PipelineSearch, "look", autospec=True, side_effect=PipelineSearch.look) as look:
        losses, report = under_enable(script, KEEPS_ALL)
    np.testing.assert_allclose(losses, script(), rtol=1e-4)
    [record] = report.pipelines
    assert (look.call_count, record.after != record.before) == (1, True), report
    return "yes"


def faults_of_a_jax_step(_):
    import jax

    def codes(step, data):
        def script():
            for x in data.as_numpy_iterator():
                step(x)

        return [(found.code, found.file) for found in under_enable(script)[1].findings]

    gradient, numbers = jax.grad(lambda x: (x * x).sum()), tf.data.Dataset.range(1, 8, output_type=tf.float32)
    assert codes(jax.jit(gradient), numbers.map(tf.range)) == [("retracing", __file__)]
    assert codes(gradient, numbers) == [("eager-step", __file__)]
    assert codes(jax.jit(gradient), numbers) == []
    return "yes"


def compiled_before_its_loop(_):
    step = step_of_jax()

    def script():
        step(ROWS[:4], LABELS[:4])
        for x, y in examples().batch(4).as_numpy_iterator():
            step(x, y), time.sleep(SLEEP / 10)

    seconds = under_enable(script)[1].to_dict()["time"]
    assert seconds["step"] > SLEEP, seconds
    return "yes"


def compiled_by_torch(_):
    import torch

    graphs = []

    def backend(graph, _):
        graphs.append(graph), time.sleep(4 * SLEEP)
        return graph

    def script():
        weights = torch.zeros(1, requires_grad=True)
        step = torch.compile(lambda x: (x * weights).sum().backward(), backend=backend)
        for x, _ in examples().batch(4).as_numpy_iterator():
            step(torch.tensor(x))

    seconds = under_enable(script)[1].to_dict()["time"]
    assert (len(graphs), seconds["compile"] > 4 * SLEEP, seconds["step"] > 0) == (1, True, True), seconds
    return "yes"


def loop_without_a_dataset(_):
    step = step_of_torch()
    options = ProfileOptions(Settings.checked(2))
    report = profile_in_process(options, True, lambda: [step(ROWS, LABELS) for _ in range(100)])
    assert report.to_dict()["unmeasured"]["code"] == "no-dataset"
    return "yes"


def gpu_memory(_):
    name = "TF_FORCE_GPU_ALLOW_GROWTH"
    os.environ.pop(name, None)
    assert (under_enable(lambda: os.environ[name])[0], os.environ.get(name)) == ("true", None)
    os.environ[name] = "false"
    assert under_enable(lambda: os.environ[name])[0] == "false"
    return "yes"


if __name__ == "__main__":
    results = {}
    for check in sys.argv[2:]:
        name, _, way = check.partition("/")
        try:
            results[check] = globals()[name](loop if way == "loop" else fit)
        except (Exception, pytest.fail.Exception):  # noqa: BLE001  The other checks go on.
            results[check] = "failed"
            traceback.print_exc()
        print(check, time.process_time(), file=sys.stderr)
    print(json.dumps(results))
