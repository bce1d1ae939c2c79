"""The entry of each process that `tfspeed launch` starts."""

import atexit
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from tfspeed.cluster.calls import Calls
from tfspeed.cluster.job import LaunchJob, Rank, WorkerConfig
from tfspeed.cluster.launcher.launch import ORDERS
from tfspeed.cluster.launcher.scaling import TIMING_FILE
from tfspeed.cluster.worker import Worker
from tfspeed.internals.imports import after_import
from tfspeed.machine.groups import die_with_parent
from tfspeed.report.outputs import Outputs
from tfspeed.session.execute import Program, execute
from tfspeed.session.input_optimizer import InputOptimizer
from tfspeed.session.launch.participants import Arrival, Distributor
from tfspeed.session.observer import Observer
from tfspeed.session.sandbox.enter import enter
from tfspeed.session.sandbox.kept_files import Kept
from tfspeed.session.session import Session
from tfspeed.training.plan import plan_file
from tfspeed.training.plan.settings import Plan
from tfspeed.training.search import moves


def main() -> None:
    orders = WorkerConfig.loads(os.environ.pop(ORDERS))
    die_with_parent()
    if orders.job.timing:
        _spare_the_files(orders)
    worker, job = Worker.join(orders), orders.job
    # Registered first, so that it runs after the script's own handlers and the report.
    atexit.register(worker.leave)
    try:
        execute(Program(job.script, job.arguments, job.is_module), partial(_prepare, worker))
    except BaseException as ending:
        worker.ending = ending
        raise


def _spare_the_files(orders: WorkerConfig) -> None:
    """A script that is only timed may still begin by clearing its last results."""
    job = orders.job
    sandbox = enter(Program(job.script, job.arguments, job.is_module), [Kept.of(orders.folder)])

    @atexit.register
    def keep_the_timing() -> None:
        if os.path.exists(os.path.join(orders.folder, TIMING_FILE)):
            sandbox.keep()


def _prepare(worker: Worker) -> None:
    job = worker.orders.job
    calls = Calls(worker, _plan(job, worker.orders.seat))
    after_import("numpy.random", worker.chance.seed_numpy)
    after_import("tensorflow", worker.on_tensorflow)
    paths = (path and Path(path) for path in (job.json, job.report))
    outputs = Outputs(*paths, quiet=job.quiet) if worker.team.is_chief else Outputs(quiet=True)  # type: ignore[arg-type,misc]
    optimizer = InputOptimizer(job.settings, outputs.quiet, lists_stages=outputs.html is not None)
    Session([Observer(not outputs.quiet), Arrival(calls), optimizer, Distributor(calls)], outputs).start()


def _plan(job: LaunchJob, seat: Rank) -> Plan:
    """Its threads were tuned for one process on the whole host."""
    plan = Plan() if job.plan is None else moves.without(plan_file.read(job.plan), job.settings.skip)
    threads = plan.process.intra_op_threads
    replace(plan.process, intra_op_threads=threads and max(threads // seat.local_size, 1)).apply()
    return plan
