"""Give all the datasets of a process that do the same work one cache, which outlives them for a while.

A cache lives as long as a dataset uses it. The trials of a sweep leave gaps in which none does, so the
caches that were read last are also *held* here, until they have been idle for two minutes.
"""

import _thread
import atexit
import threading
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar, cast

from tfspeed.runtime import memory

_CHECK_SECONDS, _MOST_EXIT_SECONDS = 20, 5
IDLE_CHECKS = 6  # after which a cache is no longer held


class SharedCache(memory.Cache, Protocol):
    room: int  # bytes

    def add_reader(self) -> None:
        """Note that one more dataset may use it."""


_Kind = TypeVar("_Kind", bound=SharedCache)
_by_work: weakref.WeakValueDictionary[tuple[str, object], SharedCache] = weakref.WeakValueDictionary()
_checks: list[int] = []  # the moments of the last few
_checker: list[int] = []  # its thread, while there is any cache
_checking, _exiting = threading.Lock(), threading.Event()


def storage_for(work: str, folder: object, new: Callable[[], _Kind]) -> _Kind:
    """Return the cache of the work with this name, for one more dataset."""
    with memory.lock:
        if (storage := _by_work.get((work, folder))) is None:
            storage = _by_work[work, folder] = new()
        storage.add_reader()
        memory.hold(storage)
        if not _checker:
            # Not a threading.Thread, which a script that joins all its threads would wait for.
            _checker.append(_thread.start_new_thread(_check_regularly, ()))
        return cast(_Kind, storage)


def claims() -> dict[str, int]:
    """Return the bytes that each cache with any room has, by the name of its work."""
    with memory.lock:
        return {work: storage.room for (work, _), storage in _by_work.items() if storage.room}


def check() -> None:
    """Hold the caches that are being read, and free those that are idle and that no dataset uses."""
    with _checking:
        if _exiting.is_set():
            return
        with memory.lock:
            _checks[:] = *_checks[-IDLE_CHECKS:], memory.moment()
            idle_since = _checks[0] if len(_checks) > IDLE_CHECKS else 0
            let_go = memory.hold_only_used(idle_since, _by_work.values())
        memory.collect_for(let_go)


def forget() -> None:
    """Share no cache that exists now with a later dataset. Each is freed with its last dataset."""
    with memory.lock:
        _by_work.clear()
        memory.hold_only_used(memory.moment(), ())


def _check_regularly() -> None:
    while not _exiting.wait(_CHECK_SECONDS):
        check()
        with memory.lock:
            if not _by_work:
                _checker.clear()
                return


@atexit.register
def _stop_checking() -> None:
    # Python aborts if it has to end a thread that is inside TensorFlow.
    _exiting.set()
    # A forked child may have inherited the lock without the thread.
    if _checking.acquire(timeout=_MOST_EXIT_SECONDS):
        _checking.release()
