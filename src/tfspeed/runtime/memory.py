"""Share one memory budget among all of a process's caches and buffers.

A cache that is no longer read, as that of a finished fold, loses its share to one that needs it.
"""

import contextlib
import ctypes
import gc
import itertools
import threading
import weakref
from collections.abc import Iterable
from typing import Protocol

import psutil

from tfspeed.machine import cgroups
from tfspeed.refusal import Refusal
from tfspeed.report import units

_DEFAULT_SHARE = 0.25
_ELEMENTS_HELD, _SURELY_FITS = 24, 16 << 20
_NEVER = 0
_WORTH_COLLECTING, _GROWTH_WORTH_COLLECTING = 32 << 20, 128 << 20
_MOST_HELD, _MOST_HELD_UNREAD = 8, 2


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
_resident_then: list[int] = []  # the size of the process after the last collection
# Caches that live on without a dataset, each with the moment at which it was last asked for or read.
_held: dict[Cache, int] = {}


def available() -> int:
    """Return what the machine has free, or the container if that is less."""
    return max(min([int(psutil.virtual_memory().available), *cgroups.free_memory()]), 0)


def require_room_to_search(element_bytes: int) -> None:
    """Raise a Refusal if elements of this size might exhaust the memory."""
    # Two versions read ahead, and their elements are held to be compared.
    if element_bytes > _SURELY_FITS and element_bytes * _ELEMENTS_HELD > available():
        size = units.size(element_bytes)
        raise Refusal("too-large", f"with elements of {size}, a search might run out of memory")


def total(budget: int | None) -> int:
    """Return `budget`, or by default a quarter of the bytes that were available when first asked."""
    with lock:
        if not _default:
            _default.append(int(available() * _DEFAULT_SHARE))
        return _default[0] if budget is None else budget


def unclaimed(budget: int | None, given_back: int = 0) -> int:
    """Return what is left of `budget` bytes."""
    with lock:
        return max(total(budget) - sum(_claims.values()) + given_back, 0)


def release_to_system() -> None:
    """Return freed memory to the system, if the process has grown much since that was last done."""
    if not _resident_then or _resident() - _resident_then[0] >= _GROWTH_WORTH_COLLECTING:
        _collect()


def _resident() -> int:
    return int(psutil.Process().memory_info().rss)


def _collect() -> None:
    # Graphs are freed only as cycles, and glibc keeps what is freed. A collection stops every thread.
    gc.collect()
    _trim()
    _resident_then[:] = [_resident()]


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
                _held.pop(other, None)
                _trim()
        _last_read.setdefault(cache, _NEVER)
        claim(cache, min(wanted, unclaimed(budget)))
        return claimed(cache)


def hold(cache: Cache) -> None:
    """Keep a cache alive for a later dataset, in place of the one that has been idle longest."""
    with lock:
        _held[cache] = moment()
        # One that has never been read does not make way, so few of those may outlive their datasets.
        unread = [other for other in _held if _last_read.get(other, _NEVER) == _NEVER]
        for other in sorted(unread, key=_last_use)[:-_MOST_HELD_UNREAD]:
            del _held[other]
        if len(_held) > _MOST_HELD:
            del _held[min(_held, key=_last_use)]


def hold_only_used(since: int, caches: Iterable[Cache]) -> int:
    """Hold those of `caches` that were used after the moment `since`. Return the bytes that were let go."""
    with lock:
        used = sorted((cache for cache in caches if _last_use(cache) > since), key=_last_use)[-_MOST_HELD:]
        let_go = sum(claimed(cache) for cache in _held if cache not in used)
        moments = {cache: _last_use(cache) for cache in used}
        _held.clear()
        _held.update(moments)
        return let_go


def _last_use(cache: Cache) -> int:
    return max(_held.get(cache, _NEVER), _last_read.get(cache, _NEVER))


def collect_for(size: int) -> None:
    """Collect garbage if it may hold caches of `size` bytes. Python's collector does not know their size."""
    if size >= _WORTH_COLLECTING:
        gc.collect()  # This frees a function, and only the next collection the graph that was kept for it.
        _collect()


def collect_dropped_caches() -> None:
    """Free the caches that neither a dataset nor `hold` keeps, if they take much of what budget is left."""
    with lock:
        _resident_then[:] = _resident_then or [_resident()]
        now = moment()
        size = sum(claimed(c) for c, read in list(_last_read.items()) if read != _NEVER and c not in _held)
        if 4 * size < unclaimed(None) or max(_last_read.values(), default=0) <= _last_collection[0]:
            return
        _last_collection[0] = now
    collect_for(size)
