import json
import sys

import numpy as np
import pytest
from keras import layers
from support import forking
from support.keras_models import chain, inputs_for, run_file
from typer.testing import CliRunner

from tfspeed.cli.commands import app

CODE = """
import keras

class Doubled(keras.Layer):
    def call(self, x):
        return 2 * x

def gap(labels, outputs):
    return keras.ops.abs(labels - outputs)
"""


def test_the_command_writes_the_file_and_both_reports(tmp_path):
    (tmp_path / "own.py").write_text(CODE)
    names = {"__name__": "own"}
    exec(CODE, names)
    model = chain(layers.Dense(64), names["Doubled"](name="out"), shape=(32,))
    model.save(tmp_path / "model.keras")
    x = inputs_for(model, 60)
    np.savez(tmp_path / "data.npz", x=x, y=model(x) + 1)
    words = "compress model.keras --data data.npz -o best.tflite --code own.py --metric gap --max-drop 0.1"
    command = [
        sys.executable,
        "-m",
        "tfspeed",
        *words.split(),
        "--goal=size",
        "--json=r.json",
        "--report=r.html",
    ]
    done = forking.run(command, tmp_path)  # The serving calls are timed in a real interpreter.
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "x smaller" in done.stderr
    record = json.loads((tmp_path / "r.json").read_text())["compress"]
    [chosen] = [file for file in record["files"] if file["chosen"]]
    content = (tmp_path / "best.tflite").read_bytes()
    assert chosen["bytes"] == len(content) < record["files"][0]["bytes"] / 2
    assert [call["name"] for call in record["serving"]] == ["predict", "tf.function", "XLA"]
    assert "Score against latency" in (tmp_path / "r.html").read_text(encoding="utf-8")
    np.testing.assert_allclose(run_file(content, x)["out"], model(x), atol=2)


@pytest.mark.parametrize(("words", "code"), [("", 0), ("--max-size 1MB", 0), ("--max-size 100B --quiet", 1)])
def test_the_exit_code_tells_whether_the_file_keeps_the_limits(tmp_path, monkeypatch, words, code):
    monkeypatch.chdir(tmp_path)
    chain(layers.Dense(2), shape=(3,)).save("model.keras")
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(40, 3)))
    command = f"compress model.keras --data data.npz -o best.tflite --budget 0 --no-serving {words}"
    result = CliRunner().invoke(app, command)
    assert (result.exit_code, "misses --max-size" in result.output) == (code, bool(code))
    assert (tmp_path / "best.tflite").exists()


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model.keras", "data.npz", "best.tflite"):
        (tmp_path / name).write_text("old")

    def run(words=""):
        result = CliRunner().invoke(app, f"compress model.keras --data data.npz -o best.tflite {words}")
        assert isinstance(result.exception, SystemExit)
        assert result.exit_code
        assert {path.read_text() for path in tmp_path.iterdir() if path.is_file()} == {"old"}
        return result.output

    return run


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "model.keras cannot be loaded"),
        ("--max-drop -1", "zero or more"),
        ("--goal speed", "latency or size"),
        ("--max-size tiny", "200kB"),
        ("--pixel-range 1", "low and a high"),
        ("--threads 0", "above 0"),
        ("--train-data missing.npz", "missing.npz does not exist"),
        ("-o model.keras", "overwritten"),
        ("-o no/best.tflite", "does not exist"),
    ],
)
def test_a_mistake_gets_a_message_and_loses_nothing(refusal, words, message):
    assert message in refusal(words)


def test_a_missing_extra_gets_one_line(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    [line] = refusal().splitlines()
    assert 'pip install ".[compress]"' in line
