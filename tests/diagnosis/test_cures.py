"""Each finding's cure, pasted into a script that has the fault. The script itself says whether it has."""

import importlib
import os
import re
import runpy
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from diagnosis import mistakes
from diagnosis.mistakes import X, Y, watched
from PIL import Image
from support.pipelines import epoch

from tfspeed.adapters.calls import ModelCall
from tfspeed.diagnosis import findings
from tfspeed.diagnosis.findings import costs, sources
from tfspeed.diagnosis.findings.rules import Examiner
from tfspeed.experiment import job_clock
from tfspeed.experiment.job_clock import Seconds

LIBRARIES = (
    {name: importlib.import_module(name) for name in ("random", "tfspeed")}
    | vars(mistakes)
    | vars(job_clock)
    | {"Dataset": tf.data.Dataset}
)
_ROW_OF = {row.tobytes(): number for number, row in enumerate(X)}


class Case(NamedTuple):
    """A script that sets `fault`, and its edits. In those, {0} and {1} are the pieces of code in the cure."""

    code: str
    script: str
    edits: dict[str, str]


def first(dataset):
    return tf.nest.map_structure(np.asarray, next(iter(dataset)))


def are_pairs(x, y):
    return (Y[[_ROW_OF[row.tobytes()] for row in np.asarray(x)]] == np.asarray(y)).all()


def repeats(dataset):
    """Return whether two epochs give the same pictures, in whichever order."""
    one, other = ({row.tobytes() for row in epoch(dataset)[0]} for _ in range(2))
    return one == other


def shared(one, other):
    return {row.tobytes() for row in one} & {row.tobytes() for row in other}


def is_unmixed(labels):
    return len(set(np.ravel(labels).tolist())) < 3


def load(folder="pictures", **options):
    options = {"image_size": (12, 16), "batch_size": 16, "verbose": False} | options
    return keras.utils.image_dataset_from_directory(folder, **options)


def after_a_fit(using, seconds, **arguments):
    """Return the findings on a `fit` whose parts have taken these seconds."""
    return Examiner().finished_fit(ModelCall("fit", using, {"x": X, **arguments}), Seconds(seconds))


def command(line):
    from tfspeed.cli import main

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("sys.argv", shlex.split(line))
        main()


CASES = [
    Case(
        "misaligned-zip",
        "data = Dataset.zip(slices(X).shuffle(400), slices(Y)).batch(16)\n"
        "fit(data); fault = not are_pairs(*first(data))",
        {".shuffle(400), slices(Y))": ", slices(Y)).shuffle(400)"},
    ),
    Case(
        "misaligned-zip",
        "x, y = X.copy(), Y.copy()\nnp.random.shuffle(x); np.random.shuffle(y)\n"
        "fit(x, y); fault = not are_pairs(x, y)",
        {"np.random.shuffle(x); np.random.shuffle(y)": "{0}"},
    ),
    Case(
        "misaligned-zip",
        "x = X[np.random.permutation(len(X))]\ny = Y[np.random.permutation(len(Y))]\n"
        "fit(slices(x, y).batch(16)); fault = not are_pairs(x, y)",
        {"X[np.random.permutation(len(X))]\ny = Y[np.random.permutation(len(Y))]": "X; y = Y; {0}"},
    ),
    Case(
        "misaligned-zip",
        "names = [f'pictures/class0/{number}.png' for number in range(0, 48, 4)]\n"
        "paths = sorted(names)\n"
        "data = Dataset.zip(slices(names), slices(paths))\nfit(data); fault = names != paths",
        {"paths = sorted(names)": "paths = sorted(names); {0}"},
    ),
    Case(
        "unpaired-augmentation",
        "def change(image, mask):\n"
        "    return flip(image), flip(mask)\n"
        "data = rows(MASKS).map(change).batch(16)\n"
        "fit(data); x, y = first(data); fault = (np.uint8(x[..., :1] * 3) != y).any()",
        {"return flip(image), flip(mask)": "{0}; both = flip(both); return both[..., :3], both[..., 3:]"},
    ),
    Case(
        "shuffled-predictions",
        "model, data = keras.Sequential([keras.layers.Identity()]), rows().batch(100)\n"
        "model.compile(run_eagerly=True)\n"
        "pairs = [(model.predict(data, verbose=0), np.concatenate([y for _, y in data]))]\n"
        "fault = not all(are_pairs(*pair) for pair in pairs)",
        {
            "model.predict(data, verbose=0)": "{0}",
            "np.concatenate([y for _, y in data]))": "y) for x, y in data",
        },
    ),
    Case(
        "interpolated-labels",
        "data = rows(MASKS).map(lambda x, y: (x, tf.image.resize(y, (9, 9)))).batch(16)\n"
        "fit(data); fault = (first(data)[1] % 1).any()",
        {"(9, 9)": "(9, 9), {0}"},
    ),
    Case(
        "interpolated-labels",
        "masks = np.float32(tf.image.resize(MASKS, (9, 9)))\nfit(X, masks); fault = (masks % 1).any()",
        {"(9, 9)": "(9, 9), {0}"},
    ),
    Case(
        "frozen-augmentation",
        "data = rows().map(lambda x, y: (flip(x), y)).cache().shuffle(400).batch(16)\n"
        "fit(data); fault = repeats(data)",
        {".map(": ".cache().map(", ".cache().shuffle": ".shuffle"},
    ),
    Case(
        "frozen-shuffle",
        "data = load(batch_size=16).cache()\nfit(data); fault = (epoch(data)[1] == epoch(data)[1]).all()",
        {"batch_size=16).cache()": "{0}){1}"},
    ),
    Case(
        "frozen-draw",
        "low, high = 0.0, 1.0\n"
        "data = rows().map(lambda x, y: (x * 0 + random.uniform(low, high), y)).batch(16)\n"
        "fit(data); fault = np.ptp(first(data)[0]) == 0",
        {"random.uniform(low, high)": "{0}"},
    ),
    Case(
        "frozen-draw",
        "low, high = 0.0, 1.0\nshift = random.uniform(low, high)\n"
        "data = rows().map(lambda x, y: (x * 0 + shift, y)).batch(16)\n"
        "fit(data); fault = np.ptp(first(data)[0]) == 0",
        {"+ shift": "+ {0}"},
    ),
    Case(
        "frozen-draw",
        "def change(x, y):\n"
        "    seed = (1, 2)\n"
        "    return tf.image.stateless_random_brightness(x * 0, 0.5, seed), y\n"
        "data = rows().map(change).batch(16)\nfit(data); fault = np.ptp(first(data)[0]) == 0",
        {"seed = (1, 2)": "{0}"},
    ),
    Case(
        "frozen-draw",
        "class Batches(keras.utils.PyDataset):\n"
        "    def __getitem__(self, index):\n"
        "        np.random.seed(1)\n"
        "        return X[:4] * np.random.rand(), Y[:4]\n"
        "    num_batches = 2\n"
        "fit(Batches()); fault = (Batches()[0][0] == Batches()[1][0]).all()",
        {"        np.random.seed(1)\n": ""},
    ),
    Case(
        "repeated-draws",
        "tf.random.set_seed(1)\n"
        "data = slices(X[:32], Y[:32]).map(lambda x, y: (flip(x), y)).shuffle(32).batch(16)\n"
        "fit(data); fault = repeats(data)",
        {".map(": ".{0}.map("},
    ),
    Case(
        "repeated-draws",
        "def change(number, row):\n"
        "    seed = (number, 0)\n"
        "    return tf.image.stateless_random_flip_up_down(row[0], seed), row[1]\n"
        "data = slices(X[:32], Y[:32]).enumerate().shuffle(32).map(change).batch(16)\n"
        "fit(data); fault = repeats(data)",
        {"seed = (number, 0)": "{0}"},
    ),
    Case(
        "shared-draw",
        "data = rows().batch(16).map(lambda x, y: (tf.image.random_brightness(x * 0, 0.5), y))\n"
        "fit(data); fault = np.ptp(first(data)[0]) == 0",
        {".batch(16)": "", ", y))": ", y)).batch(16)"},
    ),
    Case(
        "racing-seeds",
        "options = dict(num_parallel_calls=4)\n"
        "data = rows(X).map(lambda x, y: (flip(x, seed=1), flip(y, seed=1)), **options).batch(16)\n"
        # Whether threads do overtake each other is up to the scheduler.
        "fit(data, using=model(loss='mse')); fault = options or np.subtract(*epoch(data)).any()",
        {"num_parallel_calls=4": ""},
    ),
    Case(
        "unused-result",
        "dataset = rows()\nhalved = dataset.map(lambda x, y: (x / 2, y))\n"
        "fit(dataset.batch(16)); fault = first(dataset)[0].max() > 0.5",
        {"halved = dataset.map(lambda x, y: (x / 2, y))": "{0}", "...": "lambda x, y: (x / 2, y)"},
    ),
    Case(
        "unused-result",
        "inputs = x = keras.Input((6, 6, 3)); layer = keras.layers.Rescaling(0.5)\nlayer(x)\n"
        "made = keras.Model(inputs, keras.layers.Identity()(x)); made.compile('sgd', 'mse')\n"
        "found = Examiner().training(made, {'x': X}, None); fault = layer not in made.layers",
        {"\nlayer(x)": "\n{0}"},
    ),
    Case(
        "leaking-split",
        "mixed = slices(X, Y).shuffle(400)\n"
        "training, validation = mixed.take(300).shuffle(300).batch(16), mixed.skip(300).batch(16)\n"
        "fit(training, validation_data=validation); fault = shared(epoch(training)[0], epoch(validation)[0])",
        {"shuffle(400)": "shuffle(400, {0})"},
    ),
    Case(
        "overlapping-validation",
        "part = lambda seed, **options: load(validation_split=0.2, seed=seed, **options)\n"
        "training, validation = part(1, subset='training'), part(2, subset='validation')\n"
        "fit(training, validation_data=validation)\n"
        "fault = set(training.file_paths) & set(validation.file_paths)",
        {"subset='training'), part(2, subset='validation'": "{0}"},
    ),
    Case(
        "overlapping-validation",
        "x = X\ntraining, validation = slice(320), slice(280, None)\n"
        "fit(x[training], Y[training], validation_data=(x[validation], Y[validation]))\n"
        "fault = shared(x[training], x[validation])",
        {"training, validation = slice(320), slice(280, None)": "{0}"},
    ),
    Case(
        "overlapping-validation",
        "dataset, count = slices(X, Y), 80\n"
        "training, validation = dataset.take(320).batch(16), dataset.take(80).batch(16)\n"
        "fit(training, validation_data=validation); fault = shared(epoch(training)[0], epoch(validation)[0])",
        {"dataset.take(320)": "{0}", "dataset.take(80)": "{1}"},
    ),
    Case(
        "unlike-validation",
        "x, y = X, SORTED\nfit(x, y, validation_split=0.2); fault = is_unmixed(y[320:])",
        {"\nfit": "\n{0}\nfit"},
    ),
    Case(
        "unlike-validation",
        "data = slices(X, SORTED)\nvalidation = data.skip(300).batch(100)\n"
        "fit(data.take(300).shuffle(300).batch(16), validation_data=validation)\n"
        "fault = is_unmixed(first(validation)[1])",
        {"SORTED)": "SORTED).{0}"},
    ),
    Case(
        "small-shuffle",
        "data = slices(X, SORTED).shuffle(8).batch(32)\nfit(data); fault = is_unmixed(first(data)[1])",
        {"shuffle(8)": "{0}"},
    ),
    Case(
        "unmixed-batches",
        "data = slices(X, SORTED).batch(32)\nfit(data); fault = is_unmixed(first(data)[1])",
        {".batch": ".{0}.batch"},
    ),
    Case(
        "unmixed-batches",
        "def batches(labels):\n"
        "    while True:\n"
        "        order = np.arange(400)\n"
        "        yield from ((X[some], labels[some]) for some in np.split(order, 10))\n"
        "fault = is_unmixed(read(batches(SORTED), steps_per_epoch=10)[-1])",
        {"order = np.arange(400)": "{0}"},
    ),
    Case(
        "unmixed-batches",
        "spec = tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.int64)\n"
        "data = Dataset.from_generator(lambda: enumerate(SORTED[::2]), output_signature=spec).batch(20)\n"
        "fault = is_unmixed(read(data)[-1])",
        {".batch": ".{0}.batch"},
    ),
    Case(
        "unscaled-float16",
        "class Own(keras.Model):\n"
        "    def train_step(self, weight):\n"
        "        optimizer = self.optimizer; optimizer.build([weight])\n"
        "        with tf.GradientTape() as tape:\n"
        "            loss = weight * 1.0; scaled = loss\n"
        "        optimizer.apply(tape.gradient(scaled, [weight]), [weight])\n"
        "made, weight = Own(dtype='mixed_float16'), keras.Variable(1.0)\n"
        "made.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0)))\n"
        "made.train_step(weight)\n"
        "found = Examiner().training(made, {'x': X}, None); fault = float(weight) != 0",
        {"scaled = loss": "scaled = {0}"},
    ),
    Case(
        "eager-step",
        "made = model(); made.compile('sgd', 'mse', run_eagerly=True)\n"
        "fit(X, Y, using=made); fault = made.run_eagerly",
        {", run_eagerly=True": ""},
    ),
    Case(
        "retracing",
        "@tf.function(autograph=False)\ndef double(number): return number * 2\n"
        "for number in range(6): double(number)\nfault = double.experimental_get_tracing_count() > 1",
        {": double(number)": ": double(tf.constant(number))"},
    ),
    Case(
        "recompiling",
        "@tf.function(autograph=False, input_signature=[tf.TensorSpec([None])], jit_compile=True)\n"
        "def double(row): return row * 2\n"
        "for length in range(1, 6): double(tf.zeros(length))\n"
        "fault = double.get_concrete_function().function_def.attr['_XlaMustCompile'].b",
        {"jit_compile=True": "{0}"},
    ),
    Case(
        "predict-in-loop",
        "made, calls = model(), []\n"
        "made.make_predict_function = lambda: calls.append(1)\n"
        "made.predict_function = lambda data: tf.zeros(1)\n"
        "for row in range(10): made.predict(X[row : row + 1, 0, 0], verbose=0)\nfault = len(calls) > 1",
        {"for row in range(10): made.predict(X[row : row + 1": "made.predict(X[:10"},
    ),
    Case(
        "slow-callback",
        "saver, saves = keras.callbacks.ModelCheckpoint('model.keras', save_freq=1), []\n"
        "saver._save_model = lambda **_: saves.append(1)\n"
        "read(rows().batch(40), callbacks=[saver]); fault = len(saves) > 2\n"
        "spent = {STEP: 20, of_callback('ModelCheckpoint'): len(saves)}\n"
        "found = after_a_fit(model(), spent, callbacks=[saver])",
        {"save_freq=1": "{0}"},
    ),
    Case(
        "repeated-validation",
        "Path('lines').write_text('row\\n' * 400)\n"
        "data = tf.data.TextLineDataset('lines').batch(32).repeat()\n"
        "given = dict(validation_data=data, validation_steps=40)\n"
        "found = after_a_fit(model(), {STEP: 6, VALIDATION: 3}, **given)\n"
        "fault = sum(map(len, data.take(given['validation_steps']))) != 400",
        {"validation_steps=40": "{0}"},
    ),
    Case(
        "dense-embedding-update",
        "table = keras.layers.Embedding(250_000, 8, embeddings_initializer='zeros')\n"
        "made = keras.Sequential([keras.Input([5], dtype='int32'), table]); made.compile(optimizer='adam')\n"
        "found = after_a_fit(made, {STEP: 6})\n"
        "weight, states = keras.Variable(np.ones((2, 1), 'float32')), []\n"
        "for row in range(2):\n"
        "    gradient = tf.IndexedSlices(tf.ones((1, 1)), tf.constant([row]), tf.constant([2, 1]))\n"
        "    made.optimizer.apply([gradient], [weight])\n"
        "    states.append(weight.numpy()[0, 0])\n"
        "fault = states[0] != states[1]",
        {"optimizer='adam'": "{0}"},
    ),
    Case(
        "float64-data",
        "x = np.uint8(X * 255)\nx = x / 255\nfit(x, Y); fault = x.itemsize > 4",
        {"x / 255": "{0}"},
    ),
    Case(
        "small-files",
        "sources._MANY_FILES = 40\ndata = load()\nfit(data); fault = hasattr(data, 'file_paths')\n"
        "assert sum(np.size(y) for _, y in data) == 48",
        {"data = load()": "command({0!r}); data = {1}"},
    ),
    Case(
        "oversized-images",
        "data = load(image_size=(3, 4))\nfit(data); fault = hasattr(data, 'file_paths')\n"
        "assert first(data)[0].shape[-3:] == (3, 4, 3)",
        {"data = load(image_size=(3, 4))": "command({0!r}); data = {1}"},
    ),
    Case(
        "oversized-images",
        "dataset = load(image_size=(3, 4), labels=Y[:48].tolist(), batch_size=None)\n"
        "fit(dataset); fault = hasattr(dataset, 'file_paths')\n"
        "assert sum(np.sum(y) for _, y in dataset) == Y[:48].sum()",
        {"fit(dataset)": "{0}; dataset = {1}; fit(dataset)"},
    ),
    Case(
        "off-multiple",
        "layers = [keras.layers.Dense(width, dtype='mixed_float16') for width in (20, 5)]\n"
        "fit(X, Y, using=model(*layers)); fault = layers[0].units % 8",
        {"(20, 5)": "(24, 5)"},
    ),
    Case(
        "idle-gpu",
        "visible = 'CUDA_VISIBLE_DEVICES=0,1'.partition('=')[2].split(',')\n"
        "tf.config.list_logical_devices = lambda _: visible\nfit(X, Y); fault = len(visible) > 1",
        {"CUDA_VISIBLE_DEVICES=0,1": "{1}"},
    ),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("my project")
    for number in range(48):
        os.makedirs(root / f"pictures/class{number % 4}", exist_ok=True)
        Image.new("RGB", (16, 12)).save(root / f"pictures/class{number % 4}/{number}.png")
    return root


@pytest.fixture(autouse=True)
def among_pictures(folder, monkeypatch):
    """Work in a folder with pictures, and undo what a script replaces."""
    monkeypatch.chdir(folder)
    shutil.rmtree("pictures-packed", ignore_errors=True)
    monkeypatch.setattr(sources, "_MANY_FILES", sources._MANY_FILES)
    monkeypatch.setattr(tf.config, "list_logical_devices", tf.config.list_logical_devices)
    monkeypatch.setattr(costs, "_LEAST_SECONDS", 0)


def run(text, path):
    path.write_text(text + "\n")
    given, names = {**LIBRARIES, **globals(), "found": ()}, {}
    found = watched(
        lambda: names.update(runpy.run_path(str(path), given, "__main__")),
        ("wrong", "slow"),
        "jit_compile" in text,
    )
    return [*found, *names["found"]], names["fault"]


@pytest.mark.parametrize("case", CASES, ids=[case.code for case in CASES])
def test_a_cure_ends_its_finding_and_the_fault(case, tmp_path):
    found, fault = run(case.script, tmp_path / "faulty.py")
    assert [each.code for each in found] == [case.code]
    assert fault
    pieces, text = re.findall("`([^`]+)`", found[0].cure), case.script
    for old, new in case.edits.items():
        assert old in text
        text = text.replace(old, new.format(*pieces), 1)
    found, fault = run(text, tmp_path / "cured.py")
    assert found == []
    assert not fault


def test_every_finding_has_such_a_case():
    source = "".join(path.read_text() for path in Path(findings.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'finding\(\s*"([\w-]+)"', source)) == {case.code for case in CASES}
