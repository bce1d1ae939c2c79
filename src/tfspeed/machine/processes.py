"""Measure what a process and all its descendants use."""

import collections
import contextlib
import time
from dataclasses import dataclass

import psutil

# Finding descendants reads every process of the machine, so on a crowded one it is done less often.
_SHARE_FOR_FINDING = 0.003
_SECONDS_FOR_FINDING = 0.05  # to begin with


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
