"""Wall time of an example under `python`, a first `tfspeed run` and a second, from process start to exit."""

import json
import math
import tempfile
from pathlib import Path

from benchmarks.results import Result
from tfspeed.demo.training import time_training

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
# As written, each of these takes about two minutes on two cores.
SCRIPTS = {"script-chess": "chess_evaluator.py", "script-diamonds": "diamond_prices.py"}
TARGETS = {"First run": 3, "Second run": 5}  # times faster than python
REMEMBERED_SEARCH_SECONDS = 2
BY_HAND = {"diamond_prices.py": Path(__file__).with_name("diamonds_by_hand.py")}
MOST_OF_BY_HAND = 1.1  # the second run's time, as a multiple of that of the script tuned by hand
LOSS_TOLERANCE = 1e-3  # relative: fused arithmetic rounds differently, and training carries that forward


def time_script(script: str, *arguments: str) -> Result:
    command = [str(EXAMPLES / script), *arguments]
    misses = []
    with tempfile.TemporaryDirectory(prefix="tfspeed-benchmark-") as name:
        folder = Path(name)
        plain = time_training(command, folder, echo=False)
        cells = {"Script": script, "python": f"{plain.seconds:.1f} s, loss {plain.loss:.6f}"}
        searches = {}
        for label, target in TARGETS.items():
            report = folder / f"{label}.json"
            run = time_training(["-m", "tfspeed", "run", f"--json={report}", *command], folder, echo=False)
            searches[label] = json.loads(report.read_text())["search_seconds"]
            gain = plain.seconds / run.seconds
            cells[label] = (
                f"{run.seconds:.1f} s ({gain:.1f}x), search {searches[label]:.1f} s, loss {run.loss:.6f}"
            )
            if gain < target:
                misses.append(f"{script}: {label.lower()} {gain:.2f}x, under {target}x")
            if not math.isclose(run.loss, plain.loss, rel_tol=LOSS_TOLERANCE):
                misses.append(f"{script}: {label.lower()} ended at loss {run.loss}, not {plain.loss}")
        if script in BY_HAND:
            tuned = time_training([str(BY_HAND[script]), *arguments], folder, echo=False)
            cells["By hand"] = f"{tuned.seconds:.1f} s"
            if run.seconds > MOST_OF_BY_HAND * tuned.seconds:
                misses.append(
                    f"{script}: the second run takes {run.seconds / tuned.seconds:.2f} times as long"
                )
    if searches["Second run"] >= REMEMBERED_SEARCH_SECONDS:
        misses.append(f"{script}: the second search took {REMEMBERED_SEARCH_SECONDS} s or more")
    cells["Target"] = ", ".join(f"{target}x" for target in TARGETS.values())
    return Result(cells, tuple(misses))
