"""One memory budget for all of a process's caches and buffers."""

import contextlib
import ctypes
import gc
import threading
import weakref

import psutil

from tfspeed.experiment.engine import Rejected
from tfspeed.machine import cgroups
from tfspeed.report import units

_DEFAULT_SHARE = 0.25
_ELEMENTS_HELD, _SURELY_FITS = 24, 16 << 20

_lock = threading.RLock()
_claims: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
_default: list[int] = []


def available() -> int:
    """What the machine has free, or the container if that is less."""
    return max(min([int(psutil.virtual_memory().available), *cgroups.free_memory()]), 0)


def require_room_to_search(element_bytes: int) -> None:
    """Raises Rejected. Two versions read ahead, and their elements are held to be compared."""
    if element_bytes > _SURELY_FITS and element_bytes * _ELEMENTS_HELD > available():
        size = units.size(element_bytes)
        raise Rejected("too-large", f"with elements of {size}, a search might run out of memory")


def unclaimed(budget: int | None) -> int:
    """What is left of `budget` bytes; by default of a quarter of what was available when first asked."""
    with _lock:
        if not _default:
            _default.append(int(available() * _DEFAULT_SHARE))
        return max((_default[0] if budget is None else budget) - sum(_claims.values()), 0)


def hand_back() -> None:
    """Return freed memory to the system. Graphs are freed only as cycles, and glibc keeps what is freed."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def claimed(owner: object) -> int:
    with _lock:
        return _claims.get(owner, 0)


def claim(owner: object, size: int) -> None:
    """Set `size` bytes aside for as long as `owner` lives."""
    with _lock:
        _claims[owner] = size
