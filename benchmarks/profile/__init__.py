"""Does `tfspeed profile` find a planted bottleneck, and predict what taking it out gains?"""

import json
import linecache
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.results import Result

JOBS = str(Path(__file__).with_name("jobs.py"))
TOLERANCE, MOST_SECONDS = 0.25, 60
BUDGET = "--budget=18"  # The rest of the default goes on a search, which is not what is checked.
# The verdict, and the hot stage: its label and its position among the measured stages. None for no stage.
PLANTED = {
    "large-jpegs": ("input", "map", 1),
    "middle-map": ("input", "map", 3),
    "map-after-batch": ("input", "map", 4),
    "filter": ("input", "filter", 2),
    "discarded-work": ("input", "map", 2),
    "gzip-records": ("input", "tfrecords", 1),
    "python-call": ("input", "map", 4),
    "from-generator": ("input", "generator", None),
    "py-dataset": ("input", "py-dataset", 0),
    "compiled-step": ("input", "map", 3),
    "eager-step": ("input", "map", 2),
    "compiled-epoch": ("input", "map", 3),
    "own-batches": ("input", None, None),
    "balanced-loop": ("input", None, None),
    "wide-layer": ("model", None, None),
    "arrays": ("model", None, None),
}


def is_found(name: str, profile: dict) -> bool:
    verdict, label, position = PLANTED[name]
    if verdict == "model":
        return profile["model_layers"][0]["name"] == "planted"
    if label is not None:
        at, hot = max(enumerate(profile["stages"]), key=lambda pair: pair[1]["share"])
        if not hot["stage"].startswith(label) or position not in (at, None):
            return False
    if label == "tfrecords":
        return True  # a reader has no ops
    op = profile["input_ops"][0]
    return linecache.getline(op["file"], op["line"]).rstrip().endswith("# planted")


def measure(name: str) -> list[Result]:
    run = partial(subprocess.run, check=True, capture_output=True, text=True)
    with tempfile.TemporaryDirectory(prefix="tfspeed-benchmark-") as folder:
        start = time.perf_counter()
        run(
            [
                sys.executable,
                "-m",
                "tfspeed",
                "profile",
                BUDGET,
                "--json",
                f"{folder}/report.json",
                JOBS,
                name,
                folder,
            ]
        )
        seconds = time.perf_counter() - start
        profile = json.loads(Path(folder, "report.json").read_text())["profile"]
        measured = float(run([sys.executable, JOBS, name, folder, "--time"]).stdout)
    predicted = profile["gain_from_model" if name == "wide-layer" else "gain_from_input"]
    if PLANTED[name][1] is not None:  # The job without its plant keeps the other stages.
        predicted = max(profile["stages"], key=lambda stage: stage["share"])["gain"]
    checks = {
        f"the verdict is {profile['bottleneck']}": profile["bottleneck"] == PLANTED[name][0],
        "the planted place is not the first": (found := is_found(name, profile)),
        f"predicted {predicted:.2f}x, measured {measured:.2f}x": abs(predicted / measured - 1) <= TOLERANCE,
        f"took {seconds:.0f} s": seconds < MOST_SECONDS,
    }
    cells = {
        "Job": name,
        "Verdict": profile["bottleneck"],
        "Place found": "yes" if found else "no",
        "Predicted": f"{predicted:.2f}x",
        "Measured": f"{measured:.2f}x",
        "Took": f"{seconds:.0f} s",
    }
    return [Result(cells, tuple(f"{name}: {words}" for words, holds in checks.items() if not holds))]


PARTS = {f"profile-{name}": partial(measure, name) for name in PLANTED}
