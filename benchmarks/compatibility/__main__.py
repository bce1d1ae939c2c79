"""Check or time some of the scripts. Prints Markdown, and exits 1 if one fails."""

import argparse
import sys
from dataclasses import replace

from benchmarks.compatibility.cases import CASES
from benchmarks.compatibility.runner import check, time_case
from benchmarks.machine import describe_machine
from benchmarks.results import markdown

ACTIONS = {"check": check, "speed": time_case}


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
    return int(any(result.misses for result in results))


if __name__ == "__main__":
    sys.exit(main())
