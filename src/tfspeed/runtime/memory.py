"""Share one memory budget among all of a process's caches and buffers.

A cache that is no longer read, as that of a finished fold, loses its share to one that needs it.
"""

import contextlib
import ctypes
import gc
import itertools
import threading
import weakref
from typing import Protocol

import psutil

from tfspeed.machine import cgroups
from tfspeed.refusal import Refusal
from tfspeed.report import units

_DEFAULT_SHARE = 0.25
_ELEMENTS_HELD, _SURELY_FITS = 24, 16 << 20
_NEVER = 0
_WORTH_COLLECTING = 32 << 20


class Cache(Protocol):
    def was_read(self) -> bool:
        """Return whether it has been read since this was last asked."""

    def vacate(self) -> None:
        """Free all that it holds."""


lock = threading.RLock()
_claims: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
_default: list[int] = []
_moments = itertools.count(1)
# The moment at which each cache was last found to have been read.
_last_read: weakref.WeakKeyDictionary[Cache, int] = weakref.WeakKeyDictionary()
_last_collection = [_NEVER]


def available() -> int:
    """Return what the machine has free, or the container if that is less."""
    return max(min([int(psutil.virtual_memory().available), *cgroups.free_memory()]), 0)


def require_room_to_search(element_bytes: int) -> None:
    """Raise a Refusal if elements of this size might exhaust the memory."""
    # Two versions read ahead, and their elements are held to be compared.
    if element_bytes > _SURELY_FITS and element_bytes * _ELEMENTS_HELD > available():
        size = units.size(element_bytes)
        raise Refusal("too-large", f"with elements of {size}, a search might run out of memory")


def unclaimed(budget: int | None, given_back: int = 0) -> int:
    """Return what is left of `budget` bytes, by default a quarter of what was available when first asked."""
    with lock:
        if not _default:
            _default.append(int(available() * _DEFAULT_SHARE))
        return max((_default[0] if budget is None else budget) - sum(_claims.values()) + given_back, 0)


def release_to_system() -> None:
    """Return freed memory to the system. Graphs are freed only as cycles, and glibc keeps what is freed."""
    gc.collect()
    _trim()


def _trim() -> None:
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def claimed(owner: object) -> int:
    with lock:
        return _claims.get(owner, 0)


def claim(owner: object, size: int) -> None:
    """Set `size` bytes aside for as long as `owner` lives."""
    with lock:
        _claims[owner] = size


def moment() -> int:
    """Return a number that is greater at each call. It notes which caches have been read since the last."""
    with lock:
        now = next(_moments)
        _last_read.update({cache: now for cache in list(_last_read) if cache.was_read()})
        return now


def reclaimable() -> int:
    """Return the bytes of the caches that have been read, which a new cache may take if they stay idle."""
    with lock:
        moment()
        return sum(claimed(cache) for cache, read in list(_last_read.items()) if read != _NEVER)


def take(cache: Cache, wanted: int, budget: int | None, idle_since: int, from_unread: bool) -> int:
    """Set aside as much of `wanted` as there is. Caches that were not read after `idle_since` make way.

    One that has never been read may be about to be, so it does that only if `from_unread`.
    """
    with lock:
        moment()
        claim(cache, 0)
        for other, read in sorted(_last_read.items(), key=lambda item: item[1]):
            idle = read <= idle_since and (from_unread or read != _NEVER)
            if idle and claimed(other) and unclaimed(budget) < wanted:
                other.vacate()
                claim(other, 0)
                _trim()
        _last_read.setdefault(cache, _NEVER)
        claim(cache, min(wanted, unclaimed(budget)))
        return claimed(cache)


def collect_dropped_caches() -> None:
    """Free the caches of datasets that the job has let go. Python's collector does not know their size."""
    with lock:
        due = reclaimable() >= _WORTH_COLLECTING and max(_last_read.values(), default=0) > _last_collection[0]
        if due:
            _last_collection[0] = moment()
    if due:
        gc.collect()  # This frees a function, and only the next collection the graph that was kept for it.
        release_to_system()
