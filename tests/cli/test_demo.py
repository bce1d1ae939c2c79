import json
import os
import re
import sys

import pytest
from support import forking

from tfspeed.demo.training import TrainingError, time_training

# Both trainings are forks of this, so no timing decides what is rewritten.
LAUNCHER = """
import numpy as np
from tfspeed.cli import main
from tfspeed.demo import training
from tfspeed.experiment import policy
from tfspeed.experiment.statistics import Comparison

def copy_short_job(folder, copy_job=training.copy_job):
    script = copy_job(folder)
    with np.load(folder / "chess_positions.npz") as positions:
        first = {name: rows[:2048] for name, rows in positions.items()}
    np.savez(folder / "chess_positions.npz", **first)
    return script

training.copy_job, twice_as_fast = copy_short_job, Comparison((2e3,) * 3, (1e3,) * 3)
with policy.using(policy.Policy(compare=lambda *_: twice_as_fast, weighs_cost=False)):
    main()
"""


def test_the_demo_rewrites_its_job_reaches_the_same_loss_and_leaves_only_its_json(tmp_path):
    (work := tmp_path / "work").mkdir()
    words = ["demo", "--epochs=3", "--budget=600", "--quiet", "--json=report.json"]
    done = forking.run([sys.executable, "-c", LAUNCHER, *words], work)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    losses = dict(re.findall(r"^(python|tfspeed run) +[\d.]+ s +([\d.]+)$", done.stderr, re.MULTILINE))
    assert float(losses["tfspeed run"]) == pytest.approx(float(losses["python"]), rel=1e-3)
    report = json.loads((work / "report.json").read_text())
    assert ("batch-map", "kept") in {(each["rewrite"], each["outcome"]) for each in report["decisions"]}
    assert re.search(r"batch\(512.*map", report["pipelines"][0]["after"])
    assert os.listdir(tmp_path) + os.listdir(work) == ["work", "report.json"]


@pytest.mark.parametrize(
    ("source", "message"), [("print('final loss: 1'); exit(3)", "exit code 3"), ("pass", "no final loss")]
)
def test_a_failed_job_gives_no_time(tmp_path, source, message):
    with pytest.raises(TrainingError, match=message):
        time_training(["-c", source], tmp_path, echo=False)
