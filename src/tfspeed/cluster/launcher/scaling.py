"""`--scaling`: time the script's first `fit` on 1 to N replicas. Imports no TensorFlow."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from tfspeed.cluster.job import LaunchJob
from tfspeed.cluster.launcher.supervisor import launch_in
from tfspeed.machine.cpu import allowed_cores, on_cores, usable_cores
from tfspeed.messages import say
from tfspeed.report.parts.launch import Scaling, ScalingPoint

TIMING_FILE = "timing.json"


def measure(job: LaunchJob, workers: int) -> Scaling | int:
    """Time 1 to N workers, or devices if there is one worker. If a run fails, return its exit code."""
    most = workers if workers > 1 else job.devices or 1
    each, points = max(usable_cores() // most, 1), []
    silent = replace(job, timing=True, quiet=True, json=None, report=None)
    for count in range(1, most + 1):
        if not job.quiet:
            say(f"timing {count} of {most}: the script runs up to its first fit.")
        run = replace(silent, devices=(job.devices or 1) if workers > 1 else count)
        cores = allowed_cores()[: each * count]  # One worker on all would hide what a second host adds.
        with tempfile.TemporaryDirectory(prefix="tfspeed-launch-") as folder, on_cores(cores):
            code = launch_in(Path(folder), run, count if workers > 1 else 1, restarts=0)
            if code:
                return code
            if not (timing := Path(folder) / TIMING_FILE).exists():
                say("nothing to time: the script has no Keras fit that launch splits.")
                return 1
            points.append(ScalingPoint(**json.loads(timing.read_text())))
    return Scaling.of(points, each if most <= usable_cores() and hasattr(os, "sched_setaffinity") else None)
