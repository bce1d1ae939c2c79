"""Prove that a file is as it was, without reading it.

A cached example is valid for the contents of its files. Reading and hashing those is always right, and a
*stamp* only spares that: a number that is sure to change when the contents do. A file's times alone are
no stamp. They tick coarsely, a network's are out of date, and a write through a memory map sets them only
if it finds its page clean. So a file is given one only on a local disk, once it has been still for a
while and its pages have been written out.
"""

import contextlib
import ctypes
import io
import os
import re
import stat
import struct
import sys
import time
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

NO_STAMP = 0
_LOCAL_DISKS = (0xEF53, 0x58465342, 0x9123683E)  # ext4, XFS and Btrfs, by the numbers of statfs(2)
_WAIT_WRITE_AND_WAIT = 7  # the flags of sync_file_range(2)
_WORKING_FOLDER, _BASIC_FIELDS, _THE_OPEN_FILE = -100, 0x7FF, 0x1000  # for statx(2)
# Of its record: the inode and size; then the times of birth, change and modification, and the device.
_RECORD = struct.Struct("32x 16s 32x 64s 112x")
_STEPS_BACK = re.compile(rb"(^|/)(?!\.\.?/)[^/]+/+(\./+)*\.\./")

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
# os.stat gives up Python's lock for each file, and getting it back takes longer than the call.
_statx = getattr(ctypes.PyDLL(None), "statx", None) if _libc else None
_other_devices: set[int] = set()  # known not to be local disks
_spare: list[tuple[bytearray, list[Any]]] = []  # room for records, and a pointer to each


def unchanged(names: np.ndarray, entries: np.ndarray, salts: np.ndarray | None = None) -> bool:
    """Return whether the files of a batch all have the stamps of their entries.

    `names` has a name or a row of them for each example. A salt stands for whatever else its key holds.
    """
    old = entries[:, 2].tolist()
    return NO_STAMP not in old and _stamps(names, salts) == old


def stamps(
    names: np.ndarray, entries: np.ndarray, settle: float, salts: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return a stamp for each example whose files have been still for `settle` seconds, and their contents.

    A new stamp is valid only for those contents. They are empty where the entry's stamp still holds.
    An example that is not in the cache gets none, so that a file that is never kept costs nothing here.
    """
    found = np.full(len(names), NO_STAMP, np.int64)
    contents = np.full((len(names), names[:1].size), b"", object)
    for row, (slot, _, old) in enumerate(entries.tolist()):
        files, salt = names[row : row + 1], None if salts is None else salts[row : row + 1]
        if slot < 0:
            continue
        if old != NO_STAMP and _stamps(files, salt) == [old]:
            found[row] = old
        elif all(_may_be_stamped(name, settle) for name in files.flat):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                opened = [stack.enter_context(io.FileIO(name)) for name in files.flat]
                numbers = [file.fileno() for file in opened]
                stamp = _stamps(files, salt, numbers)
                # A change from here on gives another stamp, or is too recent to pass.
                if stamp and all(_flush(number, settle) for number in numbers):
                    contents[row], found[row] = [file.readall() for file in opened], stamp[0]
    return found, contents


def _stamps(names: np.ndarray, salts: np.ndarray | None, opened: Sequence[int] = ()) -> list[int]:
    """Return a stamp for each example, or none at all if a file cannot be found.

    If the files have been `opened`, those are asked, wherever their names may lead by now.
    """
    # This runs for every batch, so no line of it runs for each file.
    if _statx is None:
        return []
    records, pointers = _records(names.size)
    by_name = repeat(_WORKING_FOLDER), names.flat, repeat(0)
    files: Any = (opened, repeat(b""), repeat(_THE_OPEN_FILE)) if opened else by_name
    calls = map(_statx, *files, repeat(_BASIC_FIELDS), pointers)
    fields: Any = () if any(calls) else _RECORD.iter_unpack(records[: names.size * _RECORD.size])
    _spare.append((records, pointers))
    if names.ndim > 1:
        fields = zip(*[iter(fields)] * names.shape[1], strict=True)
    return list(map(hash, fields if salts is None else zip(fields, salts.tolist(), strict=False)))


def _records(count: int) -> tuple[bytearray, list[Any]]:
    with contextlib.suppress(IndexError):
        if len((spare := _spare.pop())[1]) >= count:
            return spare
    records = bytearray(count * _RECORD.size)
    start = ctypes.c_char.from_buffer(records)
    return records, [ctypes.byref(start, number * _RECORD.size) for number in range(count)]


def _may_be_stamped(name: bytes, settle: float) -> bool:
    # TensorFlow resolves `link/..` by its spelling, and the system by following the link.
    if _statx is None or b"://" in name or _STEPS_BACK.search(name):
        return False
    try:
        found = os.stat(name)  # Merely opening a pipe would wake its writer.
    except (OSError, ValueError):
        return False
    return _is_still(found, settle) and found.st_dev not in _other_devices


def _is_still(found: os.stat_result, settle: float) -> bool:
    now = time.clock_gettime(time.CLOCK_REALTIME)
    return stat.S_ISREG(found.st_mode) and now - found.st_ctime > settle


def _flush(file: int, settle: float) -> bool:
    """Write the open file's pages out, after which the next write to any of them sets its times."""
    assert _libc is not None
    system = (ctypes.c_long * 32)()
    if _libc.fstatfs(file, system) or system[0] & 0xFFFFFFFF not in _LOCAL_DISKS:
        _other_devices.add(os.fstat(file).st_dev)
        return False
    whole = ctypes.c_int64(0), ctypes.c_int64(0)
    return not _libc.sync_file_range(file, *whole, _WAIT_WRITE_AND_WAIT) and _is_still(os.fstat(file), settle)
