"""The peak memory of thirty folds under `tfspeed run`, against that under `python`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.results import Result

MIB = 2**20
BUDGET_BYTES, ALLOWANCE = 250_000_000, 300 * MIB
# The default budget is far larger on most machines. It is held to what two folds' caches take.
TWO_FOLDS_BYTES = 2 * 768 * 160 * 160 * 3 * 4


def thirty_folds() -> Result:
    plain = _peak()
    cells, misses = {"30 folds, python": f"{plain / MIB:.0f} MiB"}, []
    for options, budget in (((), TWO_FOLDS_BYTES), (("--memory", "250MB"), BUDGET_BYTES)):
        name = " ".join(("tfspeed run", *options))
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.json")
            peak = _peak("-m", "tfspeed", "run", *options, "--json", str(report))
            if not any(
                "cache" in pipeline["after"] for pipeline in json.loads(report.read_text())["pipelines"]
            ):
                misses.append(f"{name} cached nothing, so its figure says nothing")
        limit = plain + budget + ALLOWANCE
        cells[name] = f"{peak / MIB:.0f} MiB of {limit / MIB:.0f}"
        if peak > limit:
            misses.append(f"{name} took {cells[name]}")
    return Result(cells, tuple(misses))


def _peak(*command: str) -> int:
    from benchmarks import files

    job = [str(Path(__file__).with_name("job.py")), str(files.jpeg_folders())]
    printed = subprocess.run([sys.executable, *command, *job], stdout=subprocess.PIPE, text=True, check=True)
    return int(printed.stdout.split()[-1])
