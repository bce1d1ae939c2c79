"""Whole-process wall time with tuned training settings, and the waterfalls of the larger examples."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.results import Result
from tfspeed.machine import cpu

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
CNN = [str(EXAMPLES / "fashion_cnn.py"), os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")]
TFSPEED = ["-m", "tfspeed"]
SEEDS = (1, 2, 3)  # `tune` runs the script with its default of 0.
LEAST_GAIN = {"run": 1 / 1.05, "precision": 1.3, "precision,recipe": 3.0}
HALF_A_POINT = 0.005
LEAST_SHARE_OF_CEILING = 0.95


def python(folder, *arguments):
    """Its seconds from start to exit, and its output. Each call searches anew."""
    with tempfile.TemporaryDirectory() as decisions:
        environment = {"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ, "TFSPEED_CACHE_DIR": decisions}
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
        )
        seconds = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(f"`python {' '.join(arguments)}` failed:\n{done.stderr}")
    return seconds, done.stdout


def tuned(folder, script, budget, *options):
    """Writes the plan into `folder`, and gives the report."""
    python(folder, *TFSPEED, "tune", "--json=tuning.json", f"--budget={budget}", *options, *script)
    return json.loads((Path(folder) / "tuning.json").read_text())


def against_python(folder, launchers, seeds=SEEDS):
    """For each name in LEAST_GAIN, a row. The commands take turns."""
    runs = {name: [] for name in ("python", *launchers)}
    for turn, seed in enumerate(seeds):
        for name in reversed(runs) if turn % 2 else runs:
            seconds, output = python(folder, *launchers.get(name, ()), *CNN, f"--seed={seed}")
            runs[name].append((seconds, float(re.search(r"final accuracy: (\S+)", output)[1])))
    return [row(name, runs[name], runs["python"]) for name in launchers]


def row(name, runs, plain):
    def described(results):
        return "; ".join(f"{seconds:.1f} s, {accuracy:.2%}" for seconds, accuracy in results)

    gain = statistics.geometric_mean(old[0] / new[0] for old, new in zip(plain, runs, strict=True))
    drop = statistics.fmean(old[1] - new[1] for old, new in zip(plain, runs, strict=True))
    misses = [f"{name}: {gain:.2f}x, under {LEAST_GAIN[name]:.2f}x"] * (gain < LEAST_GAIN[name])
    misses += [f"{name}: the accuracy fell by {drop:.2%}"] * (drop > HALF_A_POINT)
    cells = {"CNN": name, "python": described(plain), "tfspeed": described(runs), "Mean loss": f"{drop:.2%}"}
    return Result({**cells, "Gain": f"{gain:.2f}x", "Target": f"{LEAST_GAIN[name]:.2f}x"}, tuple(misses))


def cnn():
    with tempfile.TemporaryDirectory(prefix="tfspeed-benchmark-") as folder:
        report = tuned(folder, CNN, 800, "--allow=precision,recipe")
        for each in report["decisions"]:
            print(each["rewrite"], each["outcome"], each["reason"], sep=": ", file=sys.stderr)
        launchers = {"precision,recipe": [*TFSPEED, "run", "--plan=tfspeed.toml"]}
        return [*against_python(folder, launchers), waterfall("fashion_cnn.py", report, ceiling=False)]


def cnn_without_a_recipe():
    with tempfile.TemporaryDirectory(prefix="tfspeed-benchmark-") as folder:
        launchers = {"run": [*TFSPEED, "run"]}
        if cpu.has_bfloat16():
            tuned(folder, CNN, 120, "--allow=precision", "--plan=precision.toml")
            launchers["precision"] = [*TFSPEED, "run", "--plan=precision.toml"]
        return against_python(folder, launchers, SEEDS[:2])


def waterfall(name, report, ceiling=True):
    training = report["training"]
    stages, share = training["waterfall"], training["share_of_ceiling"]
    misses = []
    if ceiling and (share or 0) < LEAST_SHARE_OF_CEILING:
        misses.append(f"{name}: {share or 0:.0%} of the ceiling, under {LEAST_SHARE_OF_CEILING:.0%}")
    if not cpu.has_bfloat16() and any(stage["name"] == "precision" for stage in stages):
        misses.append(f"{name}: a precision was kept on a CPU without bfloat16")
    cells = {
        "Script": name,
        "Waterfall": " > ".join(f"{stage['name']} {stage['seconds']:.1f} s" for stage in stages),
        "Plan": ", ".join(training["changes"]) or "no change",
        "Of the ceiling": "" if share is None else f"{share:.0%}",
        "Tuning": f"{training['tuning_seconds']:.0f} s",
        "Repaid after": f"{training['repaid_after_runs'] or '-'} runs",
    }
    return Result(cells, tuple(misses))


def example(name, budget):
    with tempfile.TemporaryDirectory(prefix="tfspeed-benchmark-") as folder:
        return [waterfall(name, tuned(folder, [str(EXAMPLES / name)], budget, "--allow=precision"))]


PARTS = {
    "tune-cnn": cnn,
    "tune-cnn-steps": cnn_without_a_recipe,
    "tune-deblur": partial(example, "deblurring.py", 300),
    "tune-resnet": partial(example, "resnet50_folder.py", 900),
}
