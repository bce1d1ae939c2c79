"""`enable` in a program."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest

import tfspeed

ROWS = np.ones((8, 2), "float32")
PROGRAM = """
import atexit, random, sys, tfspeed
atexit.register(print, "handler")
tfspeed.enable(strict=True)
import tensorflow as tf
print(sys.modules.keys() & {"matplotlib", "scipy.signal", "IPython"})
log, before = open("log", "w"), random.getstate()
log.write("flushed")
import matplotlib
print(callable(matplotlib.pyplot.plot), random.getstate() == before)
import keras
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse", run_eagerly=True)
model.fit(tf.ones((4, 2)), tf.ones(4), verbose=0)
"""


def fit():
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(ROWS, ROWS[:, 0], verbose=0)


def test_a_session_reports_at_any_time_and_once_at_its_end(tmp_path, capsys):
    as_written = keras.Model.fit
    with tfspeed.enable(json=tmp_path / "run.json") as session:
        assert session.report().findings == ()
        with tfspeed.enable(json=tmp_path / "run.json") as same:
            assert same is session
        fit()
        assert [finding.code for finding in session.report().findings] == ["eager-step"]
    session.disable()
    assert keras.Model.fit is as_written
    assert capsys.readouterr().err.count("The job took") == 1
    assert json.loads((tmp_path / "run.json").read_text())["time"] == session.report().to_dict()["time"]


def test_other_options_replace_the_session_and_faulty_ones_do_not(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    first = tfspeed.enable(budget=1)
    with tfspeed.enable(budget=2) as second:
        for faulty, cause in [
            ({"allow": "all"}, "allow does not know"),
            ({"json": tmp_path / "notes.txt"}, "json: .* is not a JSON report"),
            ({"report": True}, "report must be the name of a file"),
            ({"plan": tmp_path / "missing.toml"}, "missing.toml"),
            ({"price": -1}, "price"),
        ]:
            with pytest.raises(ValueError, match=cause):
                tfspeed.enable(**faulty)
        first.disable()
        assert first is not second is tfspeed.enable(budget=2)
    assert capsys.readouterr().err == ""


def test_a_program_ends_as_under_python_but_for_the_code_that_strict_asks_for(tmp_path):
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (3, "set()\nTrue True\nhandler\n"), done.stderr
    assert done.stderr.count("eager-step") == 1
    assert (tmp_path / "log").read_text() == "flushed"
