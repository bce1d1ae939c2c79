"""Run this host's workers: label their output, stop them together, and start them again."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from tfspeed.cluster.job import PEER_LOST, LaunchJob, Task, WorkerConfig
from tfspeed.cluster.launcher import backup_files
from tfspeed.machine.processes import ProcessGroup
from tfspeed.messages import say
from tfspeed.report.units import counted

_POLL_SECONDS = 0.05
# For a script that saves its model on Ctrl-C; and for the workers that a failure leaves behind.
_GRACE_SECONDS, _GRACE_AFTER_FAILURE_SECONDS = 10.0, 2.0
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LINE_END = re.compile(rb"(?<=\n)|(?<=\r)(?!\n|$)")
_LONGEST_LINE = 1 << 20
# Files in the current folder must not stand in for the modules that we import. The script's folder takes
# that place on the path later.
_ENTRY = (
    "import os, sys; sys.path[0] = sys.path[0] or os.devnull; from tfspeed.session.launch import main; main()"
)
# A vocabulary made from a set must come out the same on every worker and after a restart.
_DEFAULT_VARIABLES = {"PYTHONHASHSEED": "1", "PYTHONUNBUFFERED": "1"}


def launch(job: LaunchJob, workers: int | Task, restarts: int, backup: Path | None = None) -> int:
    """Start this many workers, or the one whose rank a scheduler has given us, and wait for them.

    Return an exit code, or minus a signal. Raise ValueError for a backup folder that cannot be used.
    """
    with tempfile.TemporaryDirectory(prefix="tfspeed-launch-", ignore_cleanup_errors=True) as folder:
        return launch_in(Path(folder), job, workers, restarts, backup)


def launch_in(
    folder: Path, job: LaunchJob, workers: int | Task, restarts: int, backup: Path | None = None
) -> int:
    """Do as `launch` does, with a given folder for what the workers leave behind."""
    if isinstance(workers, Task):
        tasks = [workers]
    else:
        first = Task(size=workers, local_size=workers, is_ours=workers > 1, job_id=str(folder))
        tasks = [replace(first, rank=rank, local_rank=rank) for rank in range(workers)]
    kept = (backup or (folder / "backup" if restarts else None)) if tasks[0].rank == 0 else None
    seed = backup_files.open_folder(kept, job) if kept else backup_files.new_seed()
    configs = [
        WorkerConfig(job, task, str(folder), str(kept) if kept else None, seed, keeps_backup=bool(backup))
        for task in tasks
    ]
    if (code := supervise(configs, restarts)) == 0 and kept:
        backup_files.clear(kept)
    return code


def supervise(workers: Sequence[WorkerConfig], restarts: int) -> int:
    """Run the workers until they succeed or may not restart. Return an exit code, or minus a signal."""
    failures = 0
    with _catching_signals() as caught:
        while (failure := _run(workers, caught)) is not None and not caught:
            rank, code = failure
            if workers[0].is_marked("final"):
                return code if code > 0 else 128 - code
            if not workers[0].is_marked("again"):
                if failures == restarts:
                    after = f", after {counted(restarts, 'restart')}" if restarts else ""
                    say(f"{_describe(rank, code)}{after}.")
                    return code if code > 0 else 128 - code
                failures += 1
                say(f"{_describe(rank, code)}. Restart {failures} of {restarts}.")
            workers = [replace(worker, attempt=worker.attempt + 1) for worker in workers]
        return -caught[0] if caught else 0


def _describe(rank: int, code: int) -> str:
    if code < 0:
        return f"worker {rank} was killed by signal {-code} ({signal.strsignal(-code)})"
    return "another worker was lost" if code == PEER_LOST else f"worker {rank} failed with exit code {code}"


@contextlib.contextmanager
def _catching_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    # One that is ignored, as under nohup, stays so.
    handled = [number for number in _STOPPING if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in handled}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _run(workers: Sequence[WorkerConfig], caught: list[int]) -> tuple[int, int] | None:
    """Run the workers once, and return the rank and the exit code of the one that failed first."""
    groups: dict[int, ProcessGroup] = {}
    relays: list[threading.Thread] = []
    try:
        for worker in workers:
            groups[worker.task.rank] = group = _start(worker)
            streams = enumerate((group.leader.stdout, group.leader.stderr), start=1)
            relays += [_relay(source, target, worker.task.rank) for target, source in streams if source]
        failure = _wait_for_failure(groups, caught)
        for group in groups.values():
            group.send_signal(caught[0] if caught else signal.SIGTERM)
        deadline = time.monotonic() + (_GRACE_SECONDS if caught else _GRACE_AFTER_FAILURE_SECONDS)
        leaders = [group.leader for group in groups.values()]
        # A second Ctrl-C does not wait.
        while None in [each.poll() for each in leaders] and time.monotonic() < deadline and len(caught) < 2:
            time.sleep(_POLL_SECONDS)
        return failure
    finally:
        # All at once, or one would report the loss of another.
        for group in groups.values():
            group.send_signal(signal.SIGKILL)
        for group in groups.values():
            group.kill()
        for relay in relays:
            relay.join(_GRACE_SECONDS)


def _start(worker: WorkerConfig) -> ProcessGroup:
    variables = {**_DEFAULT_VARIABLES, **os.environ, **worker.to_environment()}
    output = subprocess.PIPE if worker.task.size > 1 else None
    stdin = subprocess.DEVNULL if worker.task.rank else None
    return ProcessGroup([sys.executable, "-c", _ENTRY], variables, stdin=stdin, stdout=output, stderr=output)


def _wait_for_failure(groups: Mapping[int, ProcessGroup], caught: list[int]) -> tuple[int, int] | None:
    deadline = None
    while not caught:
        codes = {rank: group.leader.poll() for rank, group in groups.items()}
        failures = [(rank, code) for rank, code in codes.items() if code]
        failures.sort(key=lambda failure: failure[1] == PEER_LOST)
        if None not in codes.values() or (failures and failures[0][1] != PEER_LOST):
            return failures[0] if failures else None
        # The worker that was lost may still be on its way out, with the exit code that matters.
        if failures and time.monotonic() > (deadline := deadline or time.monotonic() + _GRACE_SECONDS):
            return failures[0]
        time.sleep(_POLL_SECONDS)
    return None


_writing = threading.Lock()


def _relay(source: IO[bytes], target: int, rank: int) -> threading.Thread:
    """Copy a worker's output in whole, labelled lines. A progress bar's carriage return ends one too."""
    label = f"[{rank}] ".encode()

    def write(lines: Sequence[bytes]) -> None:
        # With nobody reading, as after `| head`, the training still goes on.
        with _writing, contextlib.suppress(OSError), open(target, "wb", closefd=False) as output:
            output.writelines(label + line for line in lines)

    def copy() -> None:
        rest = b""
        with source:
            while chunk := os.read(source.fileno(), 1 << 16):
                *lines, rest = _LINE_END.split(rest + chunk)
                if len(rest) > _LONGEST_LINE:
                    lines, rest = [*lines, rest + b"\n"], b""
                write(lines)
        write([rest + b"\n"] if rest else [])

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    return thread
