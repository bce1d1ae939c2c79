import json
import os
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from tfspeed.cli.commands import app
from tfspeed.demo import training
from tfspeed.demo.training import TrainingError, copy_job, time_training

# Python runs this as each of the demo's processes starts, so that no timing decides what is rewritten.
SITECUSTOMIZE = """
from tfspeed.experiment import policy
from tfspeed.experiment.statistics import Comparison

twice_as_fast = Comparison((2e3,) * 3, (1e3,) * 3)
in_force = policy.using(policy.Policy(compare=lambda *_: twice_as_fast, weighs_cost=False))
in_force.__enter__()
"""


def copy_short_job(folder):
    script = copy_job(folder)
    with np.load(folder / "chess_positions.npz") as positions:
        first = {name: rows[:2048] for name, rows in positions.items()}
    np.savez(folder / "chess_positions.npz", **first)
    return script


def test_the_demo_rewrites_its_job_reaches_the_same_loss_and_leaves_only_its_json(tmp_path, monkeypatch):
    for name in ("site", "work"):
        (tmp_path / name).mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setattr(training, "copy_job", copy_short_job)
    monkeypatch.chdir(tmp_path / "work")

    done = CliRunner().invoke(app, ["demo", "--epochs=3", "--budget=600", "--quiet", "--json=report.json"])
    assert (done.exit_code, done.stdout) == (0, ""), done.stderr
    losses = dict(re.findall(r"^(python|tfspeed run) +[\d.]+ s +([\d.]+)$", done.stderr, re.MULTILINE))
    assert float(losses["tfspeed run"]) == pytest.approx(float(losses["python"]), rel=1e-3)
    report = json.loads((tmp_path / "work" / "report.json").read_text())
    assert ("batch-map", "kept") in {(each["rewrite"], each["outcome"]) for each in report["decisions"]}
    assert re.search(r"batch\(512.*map", report["pipelines"][0]["after"])
    assert sorted(os.listdir(tmp_path)) + os.listdir() == ["site", "work", "report.json"]


@pytest.mark.parametrize(
    ("source", "message"), [("print('final loss: 1'); exit(3)", "exit code 3"), ("pass", "no final loss")]
)
def test_a_failed_job_gives_no_time(tmp_path, source, message):
    with pytest.raises(TrainingError, match=message):
        time_training(["-c", source], tmp_path, echo=False)
