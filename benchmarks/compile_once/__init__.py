"""What XLA's compiling costs a second run of a job, and the second trial of a sweep."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.results import Result

MOST_SHARE = 1 / 5


def compile_once() -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        first, second = _trials(folder), _trials(folder)
    results = []
    for name, later in (("second trial", first[1]), ("second run", second[0])):
        share = later["compiling"] / first[0]["compiling"]
        cells = {
            "Compiled again in a": name,
            "At first": f"{first[0]['compiling']:.2f} s",
            "Then": f"{later['compiling']:.2f} s",
            "Share": f"{share:.0%}",
            "Tracing, besides": f"{later['tracing']:.2f} s",
        }
        results.append(Result(cells, (f"a {name} compiled for {share:.0%} as long",) * (share > MOST_SHARE)))
    return results


def _trials(cache: str) -> list[dict[str, float]]:
    command = [sys.executable, "-m", "tfspeed", "run", "--quiet", str(Path(__file__).with_name("job.py"))]
    environment = {**os.environ, "TFSPEED_CACHE_DIR": cache}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(printed.stdout.splitlines()[-1])


PARTS = {"compile-once": compile_once}
