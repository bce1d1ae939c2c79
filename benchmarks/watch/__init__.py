"""What sampling costs a training that fills every core, under `tfspeed watch` and under `tfspeed run`."""

import json
import math
import statistics
import subprocess
import sys
import time

from benchmarks.results import Result

ROUNDS = 30
TARGET = 0.02
# Sampling ten times as often as by default lifts its cost out of the noise.
INTERVAL = 0.1
_STUDENT = 2.05  # at 95%, for that many rounds


def overhead() -> list[Result]:
    watch = [sys.executable, "-m", "tfspeed", "watch", "--quiet", f"--interval={INTERVAL}", "--"]
    job = [sys.executable, "-m", "benchmarks.watch.job", str(ROUNDS)]
    measured = json.loads(subprocess.run([*watch, *job], stdout=subprocess.PIPE, check=True).stdout)
    results = []
    for name in ("watch", "run"):
        logs = [
            math.log(with_it / alone)
            for with_it, alone in zip(measured[name], measured["plain"], strict=True)
        ]
        slower = math.expm1(statistics.fmean(logs))
        error = _STUDENT * statistics.stdev(logs) / math.sqrt(len(logs))
        by_default = slower * INTERVAL
        cells = {
            "Sampler under": name,
            "Added time at 10 samples a second": f"{slower:+.1%} ± {error:.1%}",
            "So at the default of 1": f"{by_default:+.2%} ± {error * INTERVAL:.2%}",
            "Target": f"under {TARGET:.0%}",
        }
        missed = by_default + error * INTERVAL >= TARGET
        results.append(Result(cells, (f"sampling under {name} may cost {TARGET:.0%}",) if missed else ()))
    return results


def start_up() -> list[Result]:
    """What is paid once, whatever the job's length."""
    nothing = [sys.executable, "-c", ""]

    def seconds(*command: str) -> float:
        start = time.perf_counter()
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
        return time.perf_counter() - start

    added = [
        seconds(sys.executable, "-m", "tfspeed", "watch", *nothing) - seconds(*nothing) for _ in range(7)
    ]
    return [Result({"Command": "tfspeed watch", "Start and summary": f"{statistics.median(added):.2f} s"})]


PARTS = {"watch-overhead": overhead, "watch-start": start_up}
