"""The system calls of Linux that Python lacks. Each raises OSError."""

import contextlib
import ctypes
import os
import stat
import struct
from collections.abc import Iterable

NEW_MOUNTS, NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE, _DETACH = 1, 32, 4096, 1 << 14, 1 << 19, 2
_NO_SUID_DEVICES_OR_PROGRAMS = 2 | 4 | 8
_CAPABILITIES_VERSION, _MAY_MOUNT = 0x20080522, 1 << 21
_NO_NEW_PRIVILEGES = 38
# Landlock's calls have these numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE, _MAKE_REMOVE_AND_MOVE, _TRUNCATE = 1 << 1, (1 << 14) - (1 << 4), 1 << 14


def _call(name: str, *arguments: str | bytes | int | None) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    given = (os.fsencode(a) if isinstance(a, str) else a for a in arguments)
    result = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in given))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def unshare(namespaces: int) -> None:
    _call("unshare", namespaces)


def make_mounts_private() -> None:
    _call("mount", None, "/", None, _RECURSIVE | _SLAVE, None)


def mount(kind: str, target: str, options: str = "") -> None:
    _call("mount", kind, target, kind, 0, options)


def bind(source: str, target: str, read_only: bool = False) -> None:
    _call("mount", source, target, None, _BIND | _RECURSIVE, None)
    if read_only:
        locked = os.statvfs(source).f_flag & _NO_SUID_DEVICES_OR_PROGRAMS
        _call("mount", None, target, None, _REMOUNT | _BIND | _READ_ONLY | locked, None)


def unmount(target: str) -> None:
    _call("umount2", target, _DETACH)


def drop_capabilities_but_mounting() -> None:
    header = struct.pack("Ii", _CAPABILITIES_VERSION, 0)
    _call("capset", header, struct.pack("6I", _MAY_MOUNT, _MAY_MOUNT, 0, 0, 0, 0))


def write_only_within(paths: Iterable[str]) -> None:
    """Have Landlock refuse every other write, of this thread and all that it starts."""
    version = _call("syscall", _CREATE_RULESET, None, 0, 1)
    if version < 2:
        raise OSError("this Landlock would forbid moving a file to another folder")
    of_files = _WRITE | (_TRUNCATE if version > 2 else 0)
    of_folders = of_files | _MAKE_REMOVE_AND_MOVE
    with contextlib.ExitStack() as opened:
        rules = _call("syscall", _CREATE_RULESET, struct.pack("Q", of_folders), 8, 0)
        opened.callback(os.close, rules)
        for path in paths:
            with contextlib.suppress(OSError):  # It is missing, or a pipe, which needs no rule.
                opened.callback(os.close, descriptor := os.open(path, os.O_PATH))
                rights = of_folders if stat.S_ISDIR(os.fstat(descriptor).st_mode) else of_files
                _call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights, descriptor), 0)
        _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        _call("syscall", _RESTRICT_SELF, rules, 0)
