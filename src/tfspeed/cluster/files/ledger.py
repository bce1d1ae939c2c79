"""Record the files that the chief has changed, and notice when it stands still. Imports no TensorFlow.

All workers run one script, so most of a worker's writes repeat one of the chief's. A write is such a repeat
if the chief has changed that path in the same phase (between the same two messages), or from the same line.
"""

import contextlib
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tfspeed.cluster.files.folders import FolderIdentity, folder_at
from tfspeed.cluster.transport.team import Team
from tfspeed.internals.frames import module_of, outwards
from tfspeed.internals.patches import Undo, patch

_TICK_SECONDS = 0.25
# A stall is so many ticks in `time.sleep`, or so many samples in one native call, such as an MPI barrier.
_TICKS_ASLEEP, _TICKS_A_SAMPLE, _SAMPLES_IN_ONE_CALL = 6, 40, 6
# Code in these waits for work to be done, and not for a worker's file.
_WORKING = {"http.client", "subprocess", "tfspeed.cluster.transport.team"}
_STALL_LASTS_SECONDS, _THREAD_PATIENCE_SECONDS = 1.0, 2.0


@dataclass
class Entry:
    """What the chief has done to one path."""

    folder: FolderIdentity | None = None  # that holds the path
    phase: int = -1  # of the last change
    in_phase: int = 0  # how many changes that phase had
    changes: int = 0
    sites: set[int] = field(default_factory=set)


def call_site() -> int:
    """Return a hash of the calling stack, without tfspeed's own frames, which differ between the workers."""
    frames = (each for each in outwards(sys._getframe()) if not module_of(each).startswith("tfspeed."))
    return zlib.crc32(repr([(each.f_code.co_name, each.f_lineno) for each in frames]).encode())


def report_change(team: Team, path: str) -> None:
    team.note([path, folder_at(os.path.dirname(path)), team.phase, call_site()])


@dataclass(eq=False)
class Ledger:
    """Holds the chief's changes on another worker."""

    team: Team
    _by_path: dict[str, Entry] = field(default_factory=dict)
    # Hosts may mount one share at different paths.
    _by_inode: dict[tuple[int, str], Entry] = field(default_factory=dict)
    _stalls: int = 0
    _own_stalls: int = 0  # A sleep that both make is no wait for the other.
    _stalled_until: float = 0.0
    _own_sites: set[int] = field(default_factory=set)
    _updated: threading.Condition = field(default_factory=threading.Condition)

    def add(self, note: Any) -> None:
        """Take in a change, or None for a stall of the chief."""
        with self._updated:
            if note is None:
                self._stalls += 1
                return
            path, folder, phase, site = note
            entry = self._by_path.setdefault(path, Entry())
            entry.in_phase = entry.in_phase * (entry.phase == phase) + 1
            entry.folder, entry.phase = folder and FolderIdentity(*folder), phase
            entry.changes += 1
            entry.sites.add(site)
            if entry.folder is not None:
                self._by_inode[entry.folder.inode, os.path.basename(path)] = entry
            self._stalled_until = 0.0
            self._updated.notify_all()

    def count_own_stall(self) -> None:
        self._own_stalls += 1

    def entry_of(self, path: str) -> Entry | None:
        if path in self._by_path or (folder := folder_at(os.path.dirname(path))) is None:
            return self._by_path.get(path)
        entry = self._by_inode.get((folder.inode, os.path.basename(path)))
        return entry if entry and entry.folder and entry.folder.is_same_as(folder) else None

    def wait_for_chief(self) -> None:
        """Let the chief get to the end of this phase, unless it stands still from one stall to the next."""
        stalls = max(self._stalls, self._own_stalls)

        def stands_still() -> bool:
            if has_stalled := self._stalls >= stalls + 2 or time.monotonic() < self._stalled_until:
                self._stalled_until = time.monotonic() + _STALL_LASTS_SECONDS
            return has_stalled

        self.team.wait_for_chief(stands_still)

    def find_repeated(self, path: str) -> Entry | None:
        """Find the chief's change that a change of this path, from the calling line, would repeat."""
        site, phase = call_site(), self.team.phase

        def repeated() -> Entry | None:
            entry = self.entry_of(path)
            return entry if entry and (entry.phase >= phase or site in entry.sites) else None

        if threading.current_thread() is threading.main_thread():
            self.wait_for_chief()
            return repeated()
        # The chief may need this thread's work to get ahead, as inside a step. So it waits only a little.
        with self._updated:
            entry = self._updated.wait_for(repeated, _THREAD_PATIENCE_SECONDS * (site not in self._own_sites))
        (self._own_sites.discard if entry else self._own_sites.add)(site)
        return entry


def watch_stalls(on_stall: Callable[[], None]) -> Undo:
    """Call back after each stall of the main thread, as when it polls for a file that a worker must write."""
    main, is_asleep, stopped = threading.main_thread(), False, threading.Event()

    def sleep(original: Callable[[float], None], seconds: float) -> None:
        nonlocal is_asleep
        if threading.current_thread() is not main:
            return original(seconds)
        is_asleep = True
        try:
            return original(seconds)
        finally:
            is_asleep = False

    def tick() -> None:
        last, ticks, asleep, samples = None, 0, 0, 0
        while not stopped.wait(_TICK_SECONDS):
            ticks, asleep = ticks + 1, asleep + 1 if is_asleep and _stack_of(main) else 0
            if ticks % _TICKS_A_SAMPLE == 0:
                stack = _stack_of(main)
                last, samples = stack, samples + 1 if stack and stack == last else 0
            if asleep >= _TICKS_ASLEEP or samples >= _SAMPLES_IN_ONE_CALL:
                asleep = samples = 0
                on_stall()

    undo = contextlib.ExitStack()
    undo.callback(stopped.set)
    undo.callback(patch(time, "sleep", sleep))
    threading.Thread(target=tick, daemon=True).start()
    return undo.close


def _stack_of(thread: threading.Thread) -> list[tuple[int, int]]:
    """List the thread's frames and their instructions. The list is empty while it waits for work."""
    frames = list(outwards(sys._current_frames().get(thread.ident or 0)))
    is_waiting = not _WORKING.isdisjoint(map(module_of, frames))
    return [] if is_waiting else [(id(each), each.f_lasti) for each in frames]
