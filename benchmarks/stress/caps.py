"""Run one case in a process and a folder of its own, and stop it at its caps."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.results import Result

ROOT = Path(__file__).resolve().parents[2]


def _resident(process: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def run_capped(name: str, module: str, most_seconds: int, most_gib: int) -> list[Result]:
    function = name.replace("-", "_")
    code = f"from benchmarks.stress.{module} import {function}; print({function}())"
    with tempfile.TemporaryDirectory(prefix="tfspeed-benchmark-") as scratch:
        output, errors = Path(scratch, "output"), Path(scratch, "errors")
        settings = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "TFSPEED_CACHE_DIR": f"{scratch}/decisions",
            "TFSPEED_RAISE": "1",
            "TF_CPP_MIN_LOG_LEVEL": "3",
        }
        with output.open("w") as stdout, errors.open("w") as stderr:
            process = psutil.Popen(
                [sys.executable, "-c", code],
                cwd=scratch,
                env={**os.environ, **settings},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        start, peak, fault = time.perf_counter(), 0, ""
        while process.poll() is None and not fault:
            time.sleep(0.1)
            peak = max(peak, _resident(process))
            if peak > most_gib << 30:
                fault = f"over {most_gib} GiB"
            elif time.perf_counter() - start > most_seconds:
                fault = f"over {most_seconds} s"
        seconds = time.perf_counter() - start
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        if process.wait():
            fault = f"{fault or f'exit code {process.returncode}'}: {errors.read_text()[-1500:]}"
        outcome = "FAILS" if fault else output.read_text().splitlines()[-1]
    cells = {"Case": name, "Outcome": outcome, "Time": f"{seconds:.0f} s", "Peak": f"{peak / 2**30:.1f} GiB"}
    return [Result(cells, (f"stress {name}: {fault}",) * bool(fault))]
