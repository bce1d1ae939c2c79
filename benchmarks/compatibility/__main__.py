"""Check or time some of the scripts. Prints Markdown, and exits 1 if one fails."""

import argparse
import math
import re
import statistics
import sys
from collections.abc import Iterable
from dataclasses import replace

from benchmarks.compatibility.cases import CASES
from benchmarks.compatibility.runner import check, time_case
from benchmarks.machine import describe_machine
from benchmarks.results import markdown

ACTIONS = {"check": check, "speed": time_case}
LEAST_MEAN_GAIN = 1.6


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compatibility", description=__doc__)
    parser.add_argument("action", choices=ACTIONS)
    parser.add_argument("names", nargs="*", metavar="SCRIPT", help=f"{', '.join(CASES)} (default: all)")
    parser.add_argument("--longer", type=int, default=1, metavar="N", help="time N times as many epochs")
    asked = parser.parse_intermixed_args()
    if unknown := [name for name in asked.names if name not in CASES]:
        parser.error(f"no script named {unknown[0]!r}; choose from {', '.join(CASES)}")
    print(describe_machine(), end="\n\n", flush=True)
    results = []
    for name in asked.names or CASES:
        case = replace(CASES[name], epochs=CASES[name].epochs * asked.longer)
        results.append(result := ACTIONS[asked.action](case))
        print(" | ".join(result.cells.values()), *result.misses, sep="\n- ", file=sys.stderr)
    print(markdown(results))
    tuned = [result.cells for result in results if result.cells.get("By hand")]
    ours, theirs = (_mean_gain(cells[column] for cells in tuned) for column in ("tfspeed run", "By hand"))
    if tuned:
        print(f"Where there is a tuned form, as geometric means: {ours:.2f}x, and {theirs:.2f}x by hand.")
    return int(any(result.misses for result in results) or (not asked.names and ours < LEAST_MEAN_GAIN))


def _mean_gain(cells: Iterable[str]) -> float:
    gains = [float(re.findall(r"([\d.]+)x", cell)[0]) for cell in cells]
    return statistics.geometric_mean(gains) if gains else math.inf


if __name__ == "__main__":
    sys.exit(main())
