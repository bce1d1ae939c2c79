"""Backups, with one replica in this process. `test_training.py` kills real workers."""

import os
import runpy
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfspeed.adapters.calls import ModelCall
from tfspeed.cluster.job import LaunchJob, Refused, Task, WorkerConfig
from tfspeed.cluster.launcher import backup_files
from tfspeed.cluster.recovery import user_code
from tfspeed.cluster.recovery.identity import EpochSums, Identity, differing
from tfspeed.cluster.transport.team import Team
from tfspeed.cluster.worker import own_strategy
from tfspeed.cluster.worker.process import CallState, Worker
from tfspeed.plan.settings import Plan
from tfspeed.report.outputs import Outputs
from tfspeed.session.launch import CallRouter, Distributor
from tfspeed.session.session import Session

HERE = Path(__file__).parent
X = np.linspace(0, 1, 36, dtype="float32").reshape(12, 3)
Y = np.arange(12) % 2


class Ended(BaseException):
    pass


class StartsAgain(BaseException):
    pass


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Runs a function as the script of a launch that fails at its end, and so leaves its backups."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Worker, "start_again", mock.Mock(side_effect=StartsAgain))
    monkeypatch.setattr(user_code, "digest", lambda caller: "")
    monkeypatch.setattr(own_strategy, "install", mock.Mock())  # Its patches last as long as a worker does.
    (tmp_path / "backup").mkdir()

    def attempt(script, config):
        calls = CallState(Worker(config, Team(), mock.Mock(), None), Plan())

        with Session([CallRouter(calls), Distributor(calls)], Outputs(quiet=True)):
            return script(), next(iter(calls.records.values())).resumed_at_epoch

    def launch(script):
        config = WorkerConfig(
            LaunchJob("train.py"), Task(), tempfile.mkdtemp(dir=tmp_path), "backup", 0, keeps_backup=True
        )
        while True:
            try:
                return attempt(script, config)
            except StartsAgain:
                continue
            except Ended:
                return None, None

    return launch


def training(data=lambda: (X, Y), stop_at=None, seed=1, loss="mse", rate=0.1, callbacks=(), **arguments):
    def stop(epoch, logs):
        if epoch == stop_at:
            raise Ended

    def script():
        keras.utils.set_random_seed(seed)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(rate), loss, jit_compile=False)
        every = [keras.callbacks.LambdaCallback(on_epoch_begin=stop), *callbacks]
        model.fit(*data(), **{"epochs": 2, **arguments}, shuffle=False, callbacks=every, verbose=0)
        return model.get_weights()[0].ravel().tolist()

    return script


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"data": lambda: (X, 1 - Y)}, "the data"),
        ({"seed": 2}, "the model"),
        ({"loss": "mae"}, "the model's step"),
        ({"rate": 0.2}, "the learning rate"),
    ],
)
def test_a_finished_fit_is_trained_again_after_a_change(launch, capsys, change, named):
    launch(training())
    weights, resumed_at = launch(training(**change))
    assert (weights, resumed_at) == (pytest.approx(training(**change)()), None)
    assert f"trains afresh, since {named} has changed" in capsys.readouterr().err
    assert Path("backup/tfspeed-fit-0.old.npz").exists()


def loader(noise=lambda: 0):
    def batches():
        while True:  # Nothing that it holds shows the labels.
            yield X + noise(), np.abs(Y - int(os.environ["FLIPPED"]))

    return lambda: (batches(),)


@pytest.mark.parametrize(("noise", "flipped"), [(False, 0), (False, 1), (True, 0), (True, 1)])
def test_a_loader_is_judged_by_the_parts_of_its_batches_that_repeat(launch, monkeypatch, noise, flipped):
    data = loader(lambda: noise * np.random.default_rng().normal(size=3).astype("float32"))
    monkeypatch.setenv("FLIPPED", "0")
    launch(training(data, stop_at=1, steps_per_epoch=2))
    monkeypatch.setenv("FLIPPED", str(flipped))
    weights, resumed_at = launch(training(data, steps_per_epoch=2))
    assert resumed_at == (None if flipped else 1)
    assert noise or weights == pytest.approx(training(data, steps_per_epoch=2)())


def test_a_pipeline_that_draws_without_a_seed_carries_on_at_once(launch):
    def data():
        tf.random.set_seed(None)
        rows = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(12, seed=1)
        return (rows.map(lambda x, y: (x + tf.random.normal([3]), y)).batch(5),)

    launch(training(data, stop_at=2, epochs=3))
    assert launch(training(data, epochs=3))[1] == 2
    Worker.start_again.assert_not_called()


LOSSES = []


def test_a_resumed_fit_has_the_lists_and_files_of_an_unbroken_one(launch):
    def run(start, stop_at=None):
        shutil.rmtree("out", ignore_errors=True)
        os.mkdir("out")
        LOSSES.clear()
        table, count = np.zeros(3), 0
        latest = first = np.zeros(1)

        def note(epoch, logs):
            nonlocal count, latest
            latest = np.array([logs["loss"]])
            LOSSES.append(logs["loss"])
            table[epoch], count = logs["loss"], count + 1

        # The loss falls, so the first epoch stays the "best".
        best = keras.callbacks.ModelCheckpoint(
            "out/best.weights.h5", "loss", mode="max", save_best_only=True, save_weights_only=True
        )
        noting = keras.callbacks.LambdaCallback(on_epoch_end=note)
        start(
            training(
                stop_at=stop_at, epochs=3, callbacks=[noting, best, keras.callbacks.CSVLogger("out/log")]
            )
        )
        (model := keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])).load_weights(best.filepath)
        logged = np.loadtxt("out/log", delimiter=",", skiprows=1, usecols=1)
        return [*LOSSES, *table, count, *first, *latest, *logged, *model.get_weights()[0].ravel()]

    run(launch, stop_at=2)
    assert run(launch) == pytest.approx(run(lambda script: script()))


def test_a_backup_of_the_first_format_opens_whole(launch, capsys):
    """`STOP=1 tfspeed launch --backup first_backup interrupted.py` wrote it, with no identity."""
    shutil.copytree(HERE / "first_backup", "backup", dirs_exist_ok=True)
    assert backup_files.open_folder(Path("backup"), LaunchJob("interrupted.py")) == 2261698223
    train = runpy.run_path(str(HERE / "scripts" / "interrupted.py"))["train"]
    ((history, weights), resumed_at), (unbroken, its_weights) = launch(train), train()
    assert resumed_at == 2
    assert history == {name: pytest.approx(values, rel=1e-4) for name, values in unbroken.items()}
    np.testing.assert_allclose(np.vstack(weights), np.vstack(its_weights), atol=1e-5)
    assert "an older tfspeed's" in capsys.readouterr().err


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short"])
def test_a_damaged_backup_is_refused_and_kept(launch, content):
    Path("backup/tfspeed-fit-0.npz").write_bytes(content)
    with pytest.raises(Refused, match="damaged"):
        launch(training())
    assert Path("backup/tfspeed-fit-0.npz").read_bytes() == content


@pytest.mark.parametrize("raises_failures", ["0", "1"])
def test_a_failure_of_ours_ends_the_job_and_one_of_the_scripts_is_its_own(
    launch, monkeypatch, raises_failures
):
    monkeypatch.setenv("TFSPEED_RAISE", raises_failures)
    with pytest.raises(ZeroDivisionError):
        launch(training(callbacks=[keras.callbacks.LambdaCallback(on_train_begin=lambda logs: 1 / 0)]))
    monkeypatch.setattr(Identity, "of", mock.Mock(side_effect=KeyError("a fault")))
    with pytest.raises(Refused, match="launch failed: KeyError"):
        launch(training())


def written(name, label):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(f"0,{label}")
    return name


class Loader(keras.utils.PyDataset):
    def __init__(self, held):
        super().__init__()
        self.held, self.started = held, os.urandom(4).hex()


def slices(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays or (X, Y))


def looked_up(label):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [0, label]), -1)
    return slices(["a", "b"]).map(table.lookup)


def from_a_function(label):
    labels = np.r_[Y, label]
    return tf.data.Dataset.from_generator(lambda: labels, output_signature=tf.TensorSpec([], tf.int64))


def with_an_inner_dataset(label):
    inner = slices(np.r_[Y, label])
    return tf.data.Dataset.range(2).flat_map(lambda _: inner)


GIVEN = {
    "the last label": lambda n: {"x": X, "y": np.r_[Y[:-1], n]},
    "a list of labels": lambda n: {"x": X, "y": [0, n]},
    "a named input": lambda n: {"x": {"a": X, "b": X * n}},
    "a sample's weight": lambda n: {"x": X, "sample_weight": Y * n},
    "a class's weight": lambda n: {"x": X, "class_weight": {0: 1, 1: n}},
    "the validation data": lambda n: {"x": X, "validation_data": (X, Y * n)},
    "the batch size": lambda n: {"x": X, "batch_size": n},
    "a patience": lambda n: {"x": X, "callbacks": [keras.callbacks.EarlyStopping(patience=n)]},
    "a schedule": lambda n: {"x": X, "callbacks": [keras.callbacks.LearningRateScheduler(lambda epoch: n)]},
    "a dataset's labels": lambda n: {"x": slices(X, Y * n).shuffle(12, seed=1).cache().batch(4)},
    "a dataset's batches": lambda n: {"x": slices().batch(n)},
    "a map's constant": lambda n: {"x": slices().map(lambda x, y: (x, tf.cond(y > 0, lambda: n, lambda: 0)))},
    "a table": lambda n: {"x": looked_up(n)},
    "an inner dataset": lambda n: {"x": with_an_inner_dataset(n)},
    "a file of records": lambda n: {"x": tf.data.TFRecordDataset(written("records", n))},
    "a temporary file": lambda n: {"x": tf.data.TextLineDataset(written(tempfile.mktemp(dir="."), n))},
    "a listed file": lambda n: {"x": slices([written("images/a", n)]).map(tf.io.read_file)},
    "a file in a named folder": lambda n: {
        "x": written("masks/a", n) and slices(["a"]).map(lambda name: tf.io.read_file("masks/" + name))
    },
    "a generator's array": lambda n: {"x": (row for row in [X * n])},
    "a function's array": lambda n: {"x": from_a_function(n)},
    "a loader's labels": lambda n: {"x": Loader([("image", n)] * 9)},
    "a loader's folder": lambda n: {"x": Loader(Path(written("clips/a", n)).parent)},
}


def identity_of(**arguments):
    return Identity.of(ModelCall("fit", None, arguments), "backup", None)


@pytest.mark.parametrize("name", GIVEN)
def test_a_change_of_what_fit_is_given_is_noticed_and_nothing_else(launch, name):
    stored = vars(identity_of(**GIVEN[name](1)))
    assert identity_of(**GIVEN[name](1)).change_since(stored) is None
    assert identity_of(**GIVEN[name](2)).change_since(stored) is not None


def test_only_code_that_can_have_run_is_part_of_the_script(tmp_path):
    def digest(source, helper="RATE = 1"):
        (tmp_path / "helper.py").write_text(helper)
        (script := tmp_path / "train.py").write_text(source)
        modules = {name: type(sys)(name) for name in ("train", "helper")}
        for name, module in modules.items():
            module.__file__ = str(tmp_path / f"{name}.py")
        found = []
        vars(modules["train"])["fit"] = lambda: found.append(user_code.digest(sys._getframe()))
        with mock.patch.object(user_code, "sys", mock.Mock(modules=modules)):
            exec(compile(source, str(script), "exec"), vars(modules["train"]))
        return found[0]

    first = digest("x = 1\nfit()\nplot = 1")
    assert digest("x  =  1  # a remark\n\nfit()\nplot = 2") == first
    assert first not in (digest("x = 2\nfit()\nplot = 1"), digest("x = 1\nfit()\nplot = 1", "RATE = 2"))


def test_an_epochs_sums_ignore_order_and_rounding_but_not_which_row_has_which_label():
    def sums(x, y):
        epoch = EpochSums()
        for rows in np.array_split(np.arange(12), 3):
            epoch.add((tf.constant(x[rows]), tf.constant(y[rows])))
        return epoch.sums

    assert not differing(sums(X, Y), sums(np.nextafter(X, 2)[::-1], Y[::-1]))
    assert differing(sums(X, Y), sums(X, Y[::-1])) == [4, 5]


def test_a_backup_folder_keeps_its_seed_for_the_same_command_only(tmp_path):
    job = LaunchJob("train.py", ("--epochs=3",))
    (tmp_path / "notes.txt").write_text("mine")
    seed = backup_files.open_folder(tmp_path, job)
    for number in (0, 2, 10):
        backup_files.fit_file(tmp_path, number).touch()
    backup_files.set_aside(backup_files.fit_file(tmp_path, 2))
    assert [backup_files.fit_file(tmp_path, number).exists() for number in (0, 2, 10)] == [True, False, False]
    assert backup_files.open_folder(tmp_path, job) == seed
    with pytest.raises(ValueError, match="another command"):
        backup_files.open_folder(tmp_path, replace(job, arguments=()))
    for content, message in (('{"version": 2}', "newer tfspeed"), ("{", "damaged"), ("[]", "damaged")):
        (tmp_path / "tfspeed-job.json").write_text(content)
        with pytest.raises(ValueError, match=message):
            backup_files.open_folder(tmp_path, job)
    backup_files.clear(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_rate_that_the_scripts_own_callback_restores_does_not_make_the_backup_anothers(launch):
    class Restoring(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.optimizer.learning_rate = rate

    for rate, stop_at in ((0.1, 1), (0.001, None)):  # noqa: B007
        _, resumed_at = launch(training(stop_at=stop_at, callbacks=[Restoring()]))
    assert resumed_at == 1
