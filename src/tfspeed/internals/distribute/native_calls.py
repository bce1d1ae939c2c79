"""Redirect the calls that loaded libraries make to a C function. For Linux with glibc, on 64 bits.

A shared library calls another's function through a table of addresses, which the dynamic linker fills in.
Writing another address there changes that library's calls, and nobody else's.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

# The numbers of <dlfcn.h> and <elf.h>.
_RTLD_DI_LINKMAP = 2
_DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ, _DT_JMPREL = 2, 5, 6, 7, 8, 23
_DT_RELACOUNT = 0x6FFFFFF9
_RELOCATION = np.dtype([("offset", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_SYMBOL = np.dtype([("name", "<u4"), ("kind", "<u2"), ("section", "<u2"), ("value", "<u8"), ("size", "<u8")])


class _Library(ctypes.Structure):
    """The dynamic linker's `link_map`."""

    _fields_ = (
        ("base", ctypes.c_uint64),
        ("path", ctypes.c_char_p),
        ("dynamic", ctypes.POINTER(ctypes.c_uint64)),
        ("next", ctypes.c_void_p),
    )


def slots_of(function: str, is_wanted: Callable[[Path], bool]) -> list[int]:
    """Return the addresses at which the wanted libraries keep the address of this imported function."""
    program, link = ctypes.CDLL(None), ctypes.c_void_p()
    program.dlinfo(ctypes.c_void_p(program._handle), _RTLD_DI_LINKMAP, ctypes.byref(link))
    slots, address = [], link.value
    while address:
        library = _Library.from_address(address)
        if library.path and is_wanted(Path(os.path.realpath(os.fsdecode(library.path)))):
            slots += _slots_in(library, function.encode())
        address = library.next
    return slots


def _slots_in(library: _Library, function: bytes) -> list[int]:
    tags, at = {}, 0
    while tag := library.dynamic[at]:
        tags[tag], at = library.dynamic[at + 1], at + 2
    # The first relocations, of which there may be millions, name no symbol.
    tables = ((_DT_JMPREL, _DT_PLTRELSZ, 0), (_DT_RELA, _DT_RELASZ, tags.get(_DT_RELACOUNT, 0)))
    slots = []
    for start, size, skipped in (table for table in tables if table[0] in tags):
        each = _RELOCATION.itemsize
        relocations = _array(tags[start] + skipped * each, tags[size] // each - skipped, _RELOCATION)
        numbers = np.unique(relocations["symbol"])
        symbols = _array(tags[_DT_SYMTAB], int(numbers.max(initial=0)) + 1, _SYMBOL)
        for number in numbers[symbols["section"][numbers] == 0]:  # those that it does not define itself
            if ctypes.string_at(tags[_DT_STRTAB] + int(symbols["name"][number])) == function:
                slots += (library.base + relocations["offset"][relocations["symbol"] == number]).tolist()
    return slots


def _array(address: int, length: int, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(ctypes.string_at(address, length * dtype.itemsize), dtype)


@contextlib.contextmanager
def redirected(slots: list[int], callback: Any) -> Iterator[None]:
    """Send the calls through these slots to a ctypes callback. Raises OSError if one cannot be written."""
    with contextlib.ExitStack() as undo:
        for slot in slots:
            original = ctypes.c_uint64.from_address(slot).value
            _write(slot, ctypes.cast(callback, ctypes.c_void_p).value or 0)
            undo.callback(_write, slot, original)
        yield


def _write(slot: int, value: int) -> None:
    # The linker may have made the table read-only.
    was_writable = _is_writable(slot)
    if not was_writable:
        _protect(slot, mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.c_uint64.from_address(slot).value = value
    if not was_writable:
        _protect(slot, mmap.PROT_READ)


def _is_writable(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _ = line.split(maxsplit=2)
        start, stop = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < stop:
            return b"w" in permissions
    return False


def _protect(address: int, protection: int) -> None:
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    if ctypes.CDLL(None, use_errno=True).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), protection):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
