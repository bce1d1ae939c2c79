"""Does the job's clock name a planted cost and its size, and what does the clock itself cost?"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.results import Result

JOBS = str(Path(__file__).with_name("jobs.py"))
TOLERANCE, MOST_COST, PAIRS = 0.15, 0.01, 40
PLANTED = {
    "startup": "startup",
    "loader": "input",
    "grouped-steps": "input",
    "own-loop": "input",
    "step": "step",
    "checkpoints": "callbacks",
    "validation": "validation",
    "recompiling": "compile",
    "afterwards": "other",
}


def measure(name: str) -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="tfspeed-benchmark-") as folder:
        command = [sys.executable, "-m", "tfspeed", "run", "--json", "report.json", JOBS, name]
        planted = float(subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout)
        spent = json.loads(Path(folder, "report.json").read_text())["time"]
    part = max(spent, key=spent.get)
    error = spent[PLANTED[name]] / planted - 1
    cells = {"Job": name, "Planted": f"{planted:.1f} s", "Largest part": part, "Error": f"{error:+.0%}"}
    is_met = part == PLANTED[name] and abs(error) <= TOLERANCE
    return [Result(cells, () if is_met else (f"{name}: {spent}",))]


def cost() -> list[Result]:
    """Time epochs of the smallest model with and without the clock, in turns, in one process."""
    from benchmarks.clock import jobs
    from tfspeed.report.outputs import Outputs
    from tfspeed.session.input_time import InputTime
    from tfspeed.session.job_timer import JobTimer
    from tfspeed.session.observer import Observer
    from tfspeed.session.session import Session

    model, data, observer = jobs.model(), jobs.batches().repeat(20), Observer(warns_at_once=False)

    def seconds(timed: bool) -> float:
        with Session([observer, *[JobTimer(InputTime())] * timed], Outputs(quiet=True)):
            start = time.perf_counter()
            jobs.train(model, data, 1)
            return time.perf_counter() - start

    seconds(False), seconds(True)
    pairs = [{timed: seconds(timed) for timed in (n % 2 == 0, n % 2 == 1)} for n in range(PAIRS)]
    share = statistics.median(pair[True] / pair[False] for pair in pairs) - 1
    step = statistics.median(pair[False] for pair in pairs) / len(data)
    cells = {"A step": f"{step * 1e6:.0f} µs", "The clock's cost": f"{share:+.1%}"}
    return [Result(cells, () if share < MOST_COST else (f"the clock costs {share:.1%}",))]


PARTS = {**{f"clock-{name}": partial(measure, name) for name in PLANTED}, "clock-cost": cost}
