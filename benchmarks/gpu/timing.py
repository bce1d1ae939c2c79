"""Time the jobs of `jobs.py` in each form, one process after another, and read the GPU's use meanwhile."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tfspeed.machine import gpus

ROOT = Path(__file__).resolve().parents[2]
JOBS = ("-m", "benchmarks.gpu.jobs")
_SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Job:
    name: str
    epochs: int
    shrink: int = 1
    forms: tuple[str, ...] = ("plain", "expert", "record", "tfspeed")

    def arguments(self, form: str) -> list[str]:
        return [*JOBS, self.name, form, f"--epochs={self.epochs}", f"--shrink={self.shrink}"]


@dataclass(frozen=True)
class Timing:
    seconds: float  # from the end of the imports to the end of the last epoch
    epoch: float  # the median of those after the first
    losses: list[float]
    gpu_percent: float | None  # the mean over the epochs after the first


def environment(folder: str) -> dict[str, str]:
    """Return the variables of a first run, which finds nothing remembered."""
    return {"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ, "TFSPEED_CACHE_DIR": tempfile.mkdtemp(dir=folder)}


def timings(jobs: Sequence[Job], overlap: bool) -> Iterator[tuple[Job, dict[str, Timing]]]:
    """Yield each job's timings by form. With `overlap`, the next process imports while this one trains."""
    runs = [(job, form) for job in jobs for form in job.forms]
    with tempfile.TemporaryDirectory(prefix="tfspeed-benchmark-") as folder, gpus.driver() as driver:
        started = (_start(job, form, folder) for job, form in runs)
        ahead = list(itertools.islice(started, overlap))
        try:
            for job in jobs:
                found = {}
                for form in job.forms:
                    ahead += itertools.islice(started, 1)
                    found[form] = _finish(ahead.pop(0), gpus.visible(driver.gpus)[:1])
                yield job, found
        finally:
            for process in ahead:
                process.kill()


def _start(job: Job, form: str, folder: str) -> subprocess.Popen[str]:
    ours = ["-m", "tfspeed", "run", "--quiet", *job.arguments("plain")]
    command = [sys.executable, *(ours if form == "tfspeed" else job.arguments(form)), "--wait"]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=ROOT, env=environment(folder), stdin=pipe, stdout=pipe, text=True)


def _finish(process: subprocess.Popen[str], watched: Sequence[gpus.Gpu]) -> Timing:
    process.stdin.close()
    samples = []
    while process.poll() is None:
        samples += [(time.time(), gpus.read(gpu).percent) for gpu in watched]
        time.sleep(_SAMPLE_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    noted = json.loads(process.stdout.readlines()[-1])
    start, first, *_, last = noted["times"]
    later = [end - begin for begin, end in itertools.pairwise(noted["times"][1:])]
    use = [percent for moment, percent in samples if first <= moment <= last and percent is not None]
    return Timing(
        last - start, statistics.median(later), noted["losses"], statistics.fmean(use) if use else None
    )
