"""Time one run of a training script in a process of its own, from start to exit."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path


class TrainingError(Exception):
    """Reports that the script failed, or printed no final loss."""


@dataclass(frozen=True)
class TimedRun:
    seconds: float
    loss: float


def copy_job(folder: Path) -> str:
    """Copy the bundled job and its data into `folder`, and return the script's name."""
    for name in ("job.py", "chess_positions.npz"):
        (folder / name).write_bytes(resources.files("tfspeed.demo").joinpath(name).read_bytes())
    return "job.py"


def time_training(
    arguments: Sequence[str], folder: Path, *, echo: bool, variables: Mapping[str, str] | None = None
) -> TimedRun:
    """Run `python ARGUMENTS` in `folder`, and read the script's "final loss: ..." line.

    Decisions are remembered inside `folder`, so the first run there pays for its whole search.
    """
    environment = {
        "TF_CPP_MIN_LOG_LEVEL": "3",
        **os.environ,
        "KERAS_BACKEND": "tensorflow",
        "PYTHONUNBUFFERED": "1",
        "TFSPEED_CACHE_DIR": str(folder / "decisions"),
        **(variables or {}),
    }
    loss = None
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout or ():
            if echo:
                print(line, end="", flush=True)
            if found := re.match(r"final loss: (\S+)", line):
                loss = float(found[1])
    seconds = time.perf_counter() - start
    command = " ".join(["python", *arguments])
    if process.returncode:
        raise TrainingError(f"`{command}` ended with exit code {process.returncode}")
    if loss is None:
        raise TrainingError(f"`{command}` printed no final loss")
    return TimedRun(seconds, loss)
