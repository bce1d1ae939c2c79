"""Calls on small arrays: all that a script can observe is as with Keras alone, and no pipeline is built.

`TFSPEED_TEST_SEEDS=0:300` composes more scripts at random.
"""

import contextlib
import io
import os
import random
import re
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from support.policies import KEEPS_ALL

from tfspeed.adapters.calls import ModelCall
from tfspeed.adapters.small_arrays import without_pipeline
from tfspeed.experiment import policy
from tfspeed.report.outputs import Outputs
from tfspeed.session.session import Session
from tfspeed.session.single_batch import SingleBatchPath
from tfspeed.session.step_optimizer import StepOptimizer
from tfspeed.settings import Settings
from tfspeed.training.search.in_fit import InFitTuner

SEEDS = range(*map(int, os.environ.get("TFSPEED_TEST_SEEDS", "0:5").split(":")))
ROWS = np.arange(24, dtype="float32").reshape(8, 3) / 24
TARGETS = ROWS[:, :1]


def session(*first):
    return Session([*first, SingleBatchPath()], Outputs(quiet=True))


def described(value):
    """Return plain data that also tells types, shapes, the order of keys and every bit."""
    if isinstance(value, dict):
        return type(value).__name__, [(key, described(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [described(part) for part in value]
    if tf.is_symbolic_tensor(value):
        return str(value.shape), value.dtype.name
    if isinstance(value, np.ndarray | tf.Tensor):
        return type(value).__name__, str(value.dtype), tuple(value.shape), np.asarray(value).tobytes()
    return repr(value)


class Recorded(keras.Model):
    """Notes each trace. Its outputs and its updates depend on the order of the rows and on seeded draws."""

    def __init__(self, events, pack):
        super().__init__()
        self.note, self.pack = events.append, pack
        self.dropout, self.dense = keras.layers.Dropout(0.3), keras.layers.Dense(2)

    def call(self, x, training=False):
        self.note(("call", described(x), training))
        x = sum(tf.cast(part, "float32") for part in tf.nest.flatten(x))
        x = self.dropout(tf.cumsum(x) / 50, training=training) + tf.random.uniform(tf.shape(x))
        return self.pack(self.dense(x))

    def train_step(self, data):
        self.note(("train_step", described(data)))
        return super().train_step(data)


def recorder(events, arrays):
    """Return a callback that notes all its calls, and spoils the script's arrays after an epoch."""

    def hook(name):
        def note(self, *numbers, logs=None):
            events.append((name, described(numbers), described(logs), described(self.params)))
            for array in arrays if name == "on_epoch_end" else ():
                if isinstance(array, np.ndarray):
                    array[0] = 0

        return note

    names = [name for name in vars(keras.callbacks.Callback) if name.startswith("on_")]
    return type("Recorder", (keras.callbacks.Callback,), {name: hook(name) for name in names})()


PACKS = (
    lambda make: make(),
    lambda make: [make(), make()],
    lambda make: (make(), make()),
    lambda make: {"z": make(), "a": make()},
)
NESTED = (lambda make: [make()], lambda make: {"z": [make(), make()], "a": {"y": make(), "b": make()}})


def random_call(choose, numbers, events, inputs, outputs):
    rows, method = (
        choose.choice([1, 1, 5, 32, 32, 64, 70]),
        choose.choice(["fit", "fit", "predict", "evaluate"]),
    )

    def array(*shape, dtypes=("float32", "float64", "float16")):
        made = (numbers.random((rows, *shape)) * 3).astype(choose.choice(dtypes))
        return choose.choice([np.asarray, np.asarray, np.asfortranarray, tf.constant])(made)

    given = {"x": inputs(lambda: array(3, dtypes=("float32", "float64", "int64", "uint8", "bool")))}
    options = {"verbose": [0, 1, 2], "batch_size": [rows, 32, np.int64(16), 100]}
    if method != "predict":
        given["y"] = outputs(lambda: array(2))
        options["sample_weight"] = [array(), outputs(array)]
    if method == "fit":
        options |= {"epochs": [0, 2, 3], "shuffle": [False, True], "steps_per_epoch": [None, None, 1, 2]}
        options |= {"validation_data": [None, (given["x"], given["y"])], "class_weight": [None, {0: 3.0}]}
    else:
        options["steps"] = [None, 1, 2]
    options["callbacks"] = [[recorder(events, tf.nest.flatten(given))]]
    return method, given | {
        name: choose.choice(some) for name, some in options.items() if choose.random() < 0.4
    }


def run_random_script(seed):
    choose, numbers, events = random.Random(seed), np.random.default_rng(seed), []
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    inputs, outputs = choose.choice(PACKS + NESTED), choose.choice(PACKS[:1] + PACKS)
    model = Recorded(events, lambda output: outputs(lambda: output * 1))
    options = choose.choice([{}, {}, {}, {"steps_per_execution": 2}, {"run_eagerly": True}])
    model.compile("sgd", outputs(lambda: "mse"), **options)
    for _ in range(5):
        method, arguments = random_call(choose, numbers, events, inputs, outputs)
        with contextlib.redirect_stdout(io.StringIO()) as out, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", UserWarning)
            try:
                result = getattr(model, method)(**arguments)
            except (ValueError, TypeError) as error:
                result = type(error), re.sub(r"0x\w+|_\d+", "", str(error))
        # A progress bar redraws by the clock, so only the last state of each line counts.
        lines = [re.split("[\r\b]", line)[-1] for line in out.getvalue().split("\n")]
        printed = [re.sub(r" *\d+(s|ms|us)(/step)?", "", line).rstrip() for line in lines]
        messages = [str(each.message) for each in warned if each.category is UserWarning]
        draws = random.random(), np.random.random(), tf.random.uniform([]), keras.random.uniform([])
        observed = getattr(result, "history", result), [v.numpy() for v in model.variables], draws
        events.append((method, printed, messages, described(observed)))
    return events


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_script_observes_the_same(seed):
    with session() as direct:
        ours = run_random_script(seed)
    for our_event, their_event in zip(ours, run_random_script(seed), strict=True):
        assert our_event == their_event
    assert {decision.rewrite for decision in direct.report.decisions} == {"single-batch"}


def regressor():
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse")
    return model


def test_a_loop_builds_no_pipeline_and_the_report_says_so(monkeypatch):
    monkeypatch.delattr(ArrayDataAdapter, "get_tf_dataset")
    model = regressor()
    with session(StepOptimizer(Settings())) as direct:
        for row in ROWS[:, None]:
            model.fit(row, model.predict(row, verbose=0) + 1, verbose=0)
    assert [(made.rewrite, made.outcome, made.file, made.reason) for made in direct.report.decisions] == [
        ("single-batch", "kept", __file__, f"8 calls of {method}() on small arrays built no input pipeline")
        for method in ("predict", "fit")
    ]


def test_only_the_first_of_many_brief_fits_is_timed(monkeypatch):
    timed, model = [], regressor()
    monkeypatch.setattr(InFitTuner, "on_train_end", lambda self, logs: timed.append(self.params["epochs"]))
    with session(StepOptimizer(Settings())):
        for epochs in (1, 2, 16, 17):
            model.fit(ROWS, TARGETS, epochs=epochs, verbose=0)
    assert timed == [1, 17]


def test_a_graph_that_reads_the_iterator_sums_to_the_same_bits():
    # AddN starts with the first term that it may overwrite, which is the product if the batch is shared.
    *x, y = np.random.default_rng(0).random((5, 32, 9), "float32")
    arguments = {"x": x, "y": y}

    @tf.function
    def total(iterator):
        parts, _ = next(iterator)
        return sum([parts[0], parts[1], parts[2] * 3, parts[3]])

    call = ModelCall("evaluate", regressor(), {**arguments, "callbacks": [keras.callbacks.Callback()]})
    adapters = without_pipeline(call).arguments["x"], ArrayDataAdapter(**arguments)
    np.testing.assert_array_equal(*(total(iter(adapter.get_tf_dataset())) for adapter in adapters))


def test_an_unseeded_shuffle_gives_each_row_once_with_its_target():
    feed = without_pipeline(ModelCall("fit", regressor(), {"x": np.arange(64), "y": -np.arange(64)}))
    x, y = np.concatenate(list(feed.arguments["x"].get_tf_dataset()), axis=1)
    assert list(x) != sorted(x) == list(range(64))
    assert list(y) == list(-x)


def test_a_long_fit_on_small_arrays_is_still_tuned():
    def train():
        keras.utils.set_random_seed(1)
        model, rows = regressor(), np.tile(ROWS, (16, 1)) + np.arange(128.0)[:, None] / 500
        return model.fit(rows, rows[:, :1], batch_size=16, epochs=5, verbose=0).history

    with policy.using(KEEPS_ALL), session(StepOptimizer(Settings.checked(600, skip="xla"))) as direct:
        ours = train()
    assert ours == train()
    kept = {made.rewrite for made in direct.report.decisions if made.outcome == "kept"}
    assert kept == {"steps-per-execution", "arrays", "single-batch"}


@pytest.mark.parametrize(
    "changes",
    [
        {"x": np.zeros((257, 3)), "y": np.zeros(257)},
        {"x": np.zeros((2049, 3)), "y": np.zeros(2049), "batch_size": 2049},
        {"x": np.broadcast_to(0.0, (8, 1 << 21))},
        {"x": ROWS[:0], "y": TARGETS[:0]},
        {"x": ROWS.tolist()},
        {"x": [ROWS, None]},
        {"x": ROWS.astype(str)},
        {"x": np.ma.masked_array(ROWS)},
        {"y": TARGETS[:3]},
        {"sample_weight": TARGETS, "class_weight": {0: 1.0}},
        {"shuffle": "batch"},
        {"validation_split": 0.5},
        {"batch_size": -1},
        {"batch_size": 8.0},
    ],
    ids=lambda changes: ",".join(changes),
)
def test_any_other_call_is_left_to_keras(changes):
    model, plain = regressor(), {"x": ROWS, "y": TARGETS}
    assert without_pipeline(ModelCall("fit", model, plain)) is not None
    assert without_pipeline(ModelCall("fit", model, plain | changes)) is None


def test_a_model_under_a_strategy_is_left_to_keras():
    with tf.distribute.OneDeviceStrategy("/CPU:0").scope():
        model = regressor()
    assert without_pipeline(ModelCall("predict", model, {"x": ROWS})) is None
