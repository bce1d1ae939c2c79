"""Start a child whose group ends with its parent, and measure what a process and its descendants use."""

import collections
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

# The variable with a pipe that closes when the parent dies.
_PARENT_PIPE = "TFSPEED_LIFELINE"
_HAS_GROUPS = hasattr(os, "killpg")
# Finding descendants reads every process of the machine, so on a crowded one it is done less often.
_SHARE_FOR_FINDING = 0.003
_SECONDS_FOR_FINDING = 0.05  # to begin with


class ProcessGroup:
    """Runs a command in a session of its own, which gets no Ctrl-C and can be stopped as a whole."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], **streams: Any) -> None:
        """Start the command, which must call `die_with_parent`."""
        read_end, write_end = os.pipe()
        self._write_end = os.fdopen(write_end, "wb")
        try:
            self.leader: subprocess.Popen[bytes] = subprocess.Popen(
                command,
                env={**environment, _PARENT_PIPE: str(read_end)},
                pass_fds=[read_end] if _HAS_GROUPS else [],
                start_new_session=True,
                **streams,
            )
        finally:
            os.close(read_end)

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.leader.pid, number)

    def kill(self) -> None:
        if _HAS_GROUPS:
            self.send_signal(signal.SIGKILL)
        self.leader.kill()
        self.leader.wait()
        self._write_end.close()


def die_with_parent() -> None:
    """Fork a watcher that kills this group when the parent dies. Call it before any thread starts.

    A thread could not keep this watch: the leader may end first, or be in a call that holds the GIL.
    """
    if (named := os.environ.pop(_PARENT_PIPE, None)) is None or not _HAS_GROUPS:
        return
    read_end = int(named)
    if intermediate := os.fork():
        os.close(read_end)
        with contextlib.suppress(ChildProcessError):  # if SIGCHLD is ignored
            os.waitpid(intermediate, 0)
        return
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # A grandchild, so that a script which waits for all its children does not wait for this one.
        if not os.fork():
            # Whoever reads the leader's output is to see its end.
            os.closerange(0, read_end)
            os.read(read_end, 1)
            os.killpg(0, signal.SIGKILL)
    finally:
        os._exit(0)


@dataclass(frozen=True)
class Usage:
    """Holds what the processes use. All but the memory are totals since they started."""

    cpu_seconds: float
    memory_bytes: int
    read_bytes: int | None
    written_bytes: int | None
    pids: frozenset[int]


def descendants(root: psutil.Process) -> list[psutil.Process]:
    try:
        return root.children(recursive=True)
    except psutil.NoSuchProcess:
        return []
    except psutil.AccessDenied:  # it gives up at any process that it may not read, as under hidepid=1
        children = collections.defaultdict(list)
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                children[process.ppid()].append(process)
        found = children.pop(root.pid, [])
        for process in found:
            found += children.pop(process.pid, [])
        return found


class ProcessTree:
    """Tracks this process's descendants, and the process itself if it is part of the job."""

    def __init__(self, *, with_self: bool) -> None:
        self._root = psutil.Process()
        self._with_self = with_self
        self._descendants: set[psutil.Process] = set()
        self._start = time.monotonic()
        self._finding_seconds = 0.0

    def usage(self) -> Usage:
        self._refresh()
        cpu, memory, transfers = 0.0, 0, []
        # A child that has been waited for lives on in its parent's totals, however short its life was.
        for process in (self._root, *self._descendants):
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                cpu += times.children_user + times.children_system
                if self._with_self or process is not self._root:
                    cpu += times.user + times.system
                    memory += process.memory_info().rss
                # macOS has no such counters, and some sandboxes hide them.
                with contextlib.suppress(AttributeError, OSError, ValueError, RuntimeError):
                    transfers.append(process.io_counters())
        return Usage(
            cpu,
            memory,
            sum(counters.read_bytes for counters in transfers) if transfers else None,
            sum(counters.write_bytes for counters in transfers) if transfers else None,
            frozenset(process.pid for process in (self._root, *self._descendants)),
        )

    def _refresh(self) -> None:
        # One whose parent has ended is no longer found, and is still the job's.
        self._descendants = {process for process in self._descendants if process.is_running()}
        allowed = _SECONDS_FOR_FINDING + _SHARE_FOR_FINDING * (time.monotonic() - self._start)
        if self._finding_seconds <= allowed:
            start = time.thread_time()
            self._descendants.update(descendants(self._root))
            self._finding_seconds += time.thread_time() - start
