"""The tutorial's commands run as they are printed, on a part of its data, and say what it shows."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from support import forking

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/tutorial.md").read_text()
# Each search is cut short. Its own tests show what it finds.
SHORTER = {
    "tfspeed profile": "--budget 2",
    "tfspeed tune": "--budget 6",
    "tfspeed compress": "--budget 0 --no-serving",
}

PROGRAMS = {"python": [sys.executable], "tfspeed": [sys.executable, "-m", "tfspeed"]}


def run(line, folder):
    program, *words = shlex.split(line, comments=True)
    if program in PROGRAMS:
        done = forking.run([*PROGRAMS[program], *words], folder)
    else:
        done = subprocess.run(line, shell=True, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_tutorial_from_the_slow_job_to_the_compressed_file(tmp_path):
    (tmp_path / "examples/data").mkdir(parents=True)
    script = (ROOT / "examples/tutorial.py").read_text()
    (tmp_path / "examples/tutorial.py").write_text(re.sub(r"EPOCHS = \d+", "EPOCHS = 2", script))
    with np.load(ROOT / "examples/data/fashion_mnist.npz") as data:
        np.savez(tmp_path / "examples/data/fashion_mnist.npz", **{name: data[name][:384] for name in data})

    blocks = re.findall(r"^```sh\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    commands = "".join(block for block in blocks if "pip install" not in block)
    commands = re.sub(r" --budget \d+", "", commands)
    for command, options in SHORTER.items():
        commands = commands.replace(command, f"{command} {options}")
    ran = [run(line, tmp_path) for line in commands.splitlines()]
    output, errors = "".join(done.stdout for done in ran), "".join(done.stderr for done in ran)

    findings = re.compile(r"^train\.py:\d+  [a-z-]+:", re.MULTILINE)
    assert findings.findall(errors) == findings.findall(PAGE) != []
    written, faster, *_ = map(float, re.findall(r"final loss: (\S+)", output))
    assert abs(faster - written) < 1e-3 * written
    assert all((tmp_path / name).stat().st_size for name in ("run.html", "tfspeed.toml", "model.tflite"))
