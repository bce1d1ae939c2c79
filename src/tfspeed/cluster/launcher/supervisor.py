"""Start this host's workers, label their output, stop them together, and start them again."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tfspeed.cluster.job import PEER_LOST
from tfspeed.machine.groups import Group
from tfspeed.messages import say

_POLL_SECONDS = 0.05
# For a script that saves its model on Ctrl-C; and for the workers that a failure leaves behind.
_GRACE_SECONDS, _GRACE_AFTER_FAILURE_SECONDS = 10.0, 2.0
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LINE_END = re.compile(rb"(?<=\n)|(?<=\r)(?!\n|$)")
_LONGEST_LINE = 1 << 20


@dataclass(frozen=True)
class WorkerCommand:
    rank: int
    command: Sequence[str]
    environment: Mapping[str, str]
    labelled: bool = True


def supervise(workers_of: Callable[[int], Sequence[WorkerCommand]], restarts: int, notes: Path) -> int:
    """`workers_of` gets the number of the attempt. Gives an exit code, or minus the stopping signal."""
    attempt = failures = 0
    with _catching_signals() as caught:
        while True:
            failure = _run(workers_of(attempt), caught)
            if caught or failure is None:
                return -caught[0] if caught else 0
            rank, code = failure
            if (notes / f"final-{attempt}").exists():
                return code if code > 0 else 128 - code
            if not (notes / f"again-{attempt}").exists():
                what = "another worker was lost" if code == PEER_LOST else f"worker {rank} {_ending(code)}"
                if failures == restarts:
                    say(what + (f", after {restarts} restart{'s' * (restarts > 1)}." if restarts else "."))
                    return code if code > 0 else 128 - code
                failures += 1
                say(f"{what}. Restart {failures} of {restarts}.")
            attempt += 1


def note_final(notes: str, attempt: int) -> None:
    """By a worker: the script has ended by its own doing, and would do so again."""
    _note(Path(notes) / f"final-{attempt}")


def note_again(notes: str, attempt: int) -> None:
    """By a worker: it ends in order to be started again."""
    _note(Path(notes) / f"again-{attempt}")


def _note(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.close(os.open(path, os.O_CREAT))


def _ending(code: int) -> str:
    return (
        f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if code < 0
        else f"failed with exit code {code}"
    )


@contextlib.contextmanager
def _catching_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    # One that is ignored, as under nohup, stays so.
    heeded = [number for number in _STOPPING if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in heeded}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _run(workers: Sequence[WorkerCommand], caught: list[int]) -> tuple[int, int] | None:
    """The rank and exit code of the worker that failed first."""
    groups: dict[int, Group] = {}
    relays: list[threading.Thread] = []
    try:
        for worker in workers:
            groups[worker.rank] = group = _start(worker)
            if worker.labelled:
                process = group.leader
                relays += [_relay(process.stdout, 1, worker.rank), _relay(process.stderr, 2, worker.rank)]
        failure = _wait(groups, caught)
        for group in groups.values():
            group.send_signal(caught[0] if caught else signal.SIGTERM)
        deadline = time.monotonic() + (_GRACE_SECONDS if caught else _GRACE_AFTER_FAILURE_SECONDS)
        # A second Ctrl-C does not wait.
        while (
            any(group.leader.poll() is None for group in groups.values())
            and time.monotonic() < deadline
            and len(caught) < 2
        ):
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


def _start(worker: WorkerCommand) -> Group:
    output = subprocess.PIPE if worker.labelled else None
    stdin = subprocess.DEVNULL if worker.rank else None
    return Group(worker.command, worker.environment, stdin=stdin, stdout=output, stderr=output)


def _wait(groups: Mapping[int, Group], caught: list[int]) -> tuple[int, int] | None:
    deadline = None
    while not caught:
        codes = {rank: group.leader.poll() for rank, group in groups.items()}
        failures = sorted(
            ((rank, code) for rank, code in codes.items() if code), key=lambda f: f[1] == PEER_LOST
        )
        if None not in codes.values() or (failures and failures[0][1] != PEER_LOST):
            return failures[0] if failures else None
        # The worker that was lost may still be on its way out, with the exit code that matters.
        if failures and time.monotonic() > (deadline := deadline or time.monotonic() + _GRACE_SECONDS):
            return failures[0]
        time.sleep(_POLL_SECONDS)
    return None


_writing = threading.Lock()


def _relay(source: IO[bytes] | None, target: int, rank: int) -> threading.Thread:
    """Whole lines, so that workers do not mix theirs. A progress bar's carriage return ends one too."""
    assert source is not None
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
