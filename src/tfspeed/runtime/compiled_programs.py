"""Keep the programs that XLA has compiled from one run to the next.

A program is machine code. So it is read only from a file that nobody else could have written, and only on the
kind of machine that made it. Each file appears in one step and carries a checksum, so processes need no lock.
One that is missing, damaged or unwritable means another compilation.
"""

import contextlib
import functools
import hashlib
import os
import platform
import uuid
from pathlib import Path

from tfspeed.experiment import remembered
from tfspeed.machine import cpu

MOST_BYTES = 1 << 30
_SHARE_FOR_ONE, _SHARE_BETWEEN_TRIMS = 1 / 8, 1 / 16
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def default_folder() -> Path:
    return remembered.folder().absolute().with_name("xla")


class CompiledPrograms:
    """A folder of programs, from which those that were used longest ago are deleted."""

    def __init__(self, folder: Path, most_bytes: int = MOST_BYTES) -> None:
        self.folder, self._most_bytes = folder, most_bytes
        self.found = self.added = 0
        self._bytes_to_trim = 0.0

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            if not _is_private(self.folder.stat()):
                return None
            with path.open("rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    return None
                checksum, program = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(path, program):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        self.found += 1
        return program

    def put(self, key: str, program: bytes) -> None:
        if len(program) > _SHARE_FOR_ONE * self._most_bytes:
            return
        path, partial = self._path(key), self.folder / f"{uuid.uuid4().hex}.partial"
        with contextlib.suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if not _is_private(self.folder.stat()):
                return
            try:
                partial.touch(0o600, exist_ok=False)
                partial.write_bytes(_checksum(path, program) + program)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            self.added += 1
            self._bytes_to_trim -= len(program)
            if self._bytes_to_trim < 0:
                self.trim()

    def trim(self) -> None:
        """Delete files until there is room for what a process adds before it trims again."""
        self._bytes_to_trim = _SHARE_BETWEEN_TRIMS * self._most_bytes
        files = []
        for pattern in ("*.program", "*.partial"):
            for path in self.folder.glob(pattern):
                with contextlib.suppress(OSError):  # Another process may be trimming too.
                    status = path.stat()
                    files.append((status.st_mtime_ns, status.st_size, path))
        room = self._most_bytes - self._bytes_to_trim
        for _, size, path in sorted(files, reverse=True):
            if (room := room - size) < 0:
                with contextlib.suppress(OSError):
                    path.unlink()

    @functools.cached_property
    def _machine(self) -> str:
        # A key holds the framework's version and the accelerator, but not all that XLA knows of the CPU.
        system = platform.system(), platform.machine(), platform.libc_ver()
        return repr((system, cpu.name(), sorted(cpu.features()), cpu.usable_cores()))

    def _path(self, key: str) -> Path:
        return self.folder / f"{hashlib.sha256((self._machine + key).encode()).hexdigest()[:40]}.program"


def _checksum(path: Path, program: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + program).digest()


def _is_private(status: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
