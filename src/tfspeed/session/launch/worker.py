"""The entry point of each process that `tfspeed launch` starts."""

import atexit
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from tfspeed.cluster.job import LaunchJob, Rank, WorkerConfig
from tfspeed.cluster.launcher.scaling import TIMING_FILE
from tfspeed.cluster.worker.calls import CallState
from tfspeed.cluster.worker.process import Worker
from tfspeed.internals.imports import after_import
from tfspeed.machine.groups import die_with_parent
from tfspeed.report.outputs import Outputs
from tfspeed.session.execute import Program, execute
from tfspeed.session.input_optimizer import InputOptimizer
from tfspeed.session.launch.participants import CallRouter, Distributor
from tfspeed.session.observer import Observer
from tfspeed.session.sandbox.enter import enter
from tfspeed.session.sandbox.kept_files import KeptFolder
from tfspeed.session.session import Session
from tfspeed.training.plan import plan_file
from tfspeed.training.plan.settings import Plan
from tfspeed.training.search import moves


def main() -> None:
    config = WorkerConfig.take_from_environment()
    die_with_parent()
    if config.job.timing:
        _enter_sandbox(config)
    worker, job = Worker.join(config), config.job
    # Registered first, so that it runs after the script's own handlers and the report.
    atexit.register(worker.leave)
    try:
        execute(Program(job.script, job.arguments, job.is_module), partial(_prepare, worker))
    except BaseException as ending:
        worker.ending = ending
        raise


def _enter_sandbox(config: WorkerConfig) -> None:
    """Protect the files from a script that is only timed, which may begin by clearing its last results."""
    job = config.job
    sandbox = enter(Program(job.script, job.arguments, job.is_module), [KeptFolder.of(config.folder)])

    @atexit.register
    def keep_the_timing() -> None:
        if os.path.exists(os.path.join(config.folder, TIMING_FILE)):
            sandbox.keep()


def _prepare(worker: Worker) -> None:
    job = worker.config.job
    calls = CallState(worker, _plan(job, worker.team.task))
    after_import("numpy.random", worker.seeds.seed_numpy)
    after_import("tensorflow", worker.patch_tensorflow)
    json, html = (Path(path) if path else None for path in (job.json, job.report))
    outputs = Outputs(json, html, quiet=job.quiet) if worker.team.is_chief else Outputs(quiet=True)
    optimizer = InputOptimizer(job.settings, outputs.quiet, lists_stages=outputs.html is not None)
    Session([Observer(not outputs.quiet), CallRouter(calls), optimizer, Distributor(calls)], outputs).start()


def _plan(job: LaunchJob, task: Rank) -> Plan:
    """Read the job's plan, and apply its process settings with this worker's share of the threads."""
    plan = Plan() if job.plan is None else moves.without(plan_file.read(job.plan), job.settings.skip)
    threads = plan.process.intra_op_threads
    replace(plan.process, intra_op_threads=threads and max(threads // task.local_size, 1)).apply()
    return plan
