"""Keep cached examples in a folder, one file each, shared between runs and between jobs.

A file appears by a rename and carries a checksum, so there is nothing to lock, and a kill or a
damaged file costs one example's work.
"""

import contextlib
import itertools
import os
import shutil
import struct
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

FORMAT_VERSION = 2
_HEADER = struct.Struct("<8sIqI")  # magic, version, the hash of the example's files, CRC-32 of the rest
_MAGIC = b"tfspeed\0"
# Left free for the job's checkpoints: this much, or this share of a small disk.
_RESERVE_BYTES, _RESERVE_SHARE = 1 << 30, 0.05
_ABANDONED_SECONDS = 3600
_UNFINISHED = ".tfspeed-partial"  # The folder may hold files of the user's too.


class DiskCache:
    def __init__(self, root: Path, function: str, parts: int) -> None:
        # `function` names the cached work, and `parts` is the number of its results.
        self._entries, self._partial = (root / f"v{FORMAT_VERSION}" / name for name in (function, "partial"))
        self._lengths = struct.Struct(f"<{parts}Q")
        self._missing = np.array([b""] * parts, object)
        with contextlib.suppress(OSError):
            for file in self._partial.glob(f"*{_UNFINISHED}"):
                if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                    file.unlink()

    def _path(self, key: np.ndarray) -> Path:
        name = key.astype("<i8").tobytes().hex()
        return self._entries / name[:2] / name[2:]

    def load(self, key: np.ndarray, check: np.int64) -> tuple[bool, np.ndarray]:
        """Return whether there is a sound entry for files with the hash `check`, and its tensors."""
        try:
            content = self._path(key).read_bytes()
            body = memoryview(content)[_HEADER.size :]
            if _HEADER.unpack_from(content) != (_MAGIC, FORMAT_VERSION, int(check), zlib.crc32(body)):
                return False, self._missing
            ends = np.cumsum([self._lengths.size, *self._lengths.unpack_from(body)]).tolist()
        except (OSError, struct.error):
            return False, self._missing
        return True, np.array([bytes(body[start:end]) for start, end in itertools.pairwise(ends)], object)

    def save(self, key: np.ndarray, check: np.int64, parts: np.ndarray) -> bool:
        """Write an entry, in place of any for files that have since changed. Return whether that worked."""
        body, path = b"".join([self._lengths.pack(*map(len, parts)), *parts]), self._path(key)
        try:
            self._partial.mkdir(parents=True, exist_ok=True)
            disk = shutil.disk_usage(self._partial)
            if disk.free - len(body) < min(_RESERVE_BYTES, disk.total * _RESERVE_SHARE):
                return False
            path.parent.mkdir(parents=True, exist_ok=True)
            handle, partial = tempfile.mkstemp(_UNFINISHED, dir=self._partial)
        except OSError:
            return False
        try:
            with open(handle, "wb") as file:
                file.write(_HEADER.pack(_MAGIC, FORMAT_VERSION, int(check), zlib.crc32(body)))
                file.write(body)
            os.replace(partial, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            return False
        return True
