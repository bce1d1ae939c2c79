"""Keep decoded pictures as NumPy arrays, on the terms of every cache: its budget, and its proof of a file.

They are read in a thread of Keras's, perhaps under JAX or PyTorch, so TensorFlow's tables cannot hold them.
"""

import contextlib
import hashlib
import io
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tfspeed.runtime import memory
from tfspeed.runtime.cache import files
from tfspeed.runtime.pictures.threads import in_threads

SETTLE_SECONDS = 2.0  # for which a file must have been still to get a stamp
_ENTRY_BYTES = 512  # for a name, a digest and an array's header
_NO_ENTRY = (-1, 0, files.NO_STAMP)
_GROWTH, _MOST_OF_BUDGET = 1.25, 0.9


class _Kept(NamedTuple):
    picture: np.ndarray
    digest: bytes  # of the file's contents
    stamp: int


class DecodedPictures:
    """Holds what one way of decoding has made of each file, for as many files as the budget has room for."""

    def __init__(self, budget: int | None) -> None:
        self._budget = budget
        self._kept: dict[bytes, _Kept] = {}
        self.room = self._used = 0
        self._was_read = False
        self._began = memory.moment()  # Caches that have not been read since make way for this one.

    def add_reader(self) -> None:
        """Do nothing: the room grows with the pictures, whoever brings them."""

    def was_read(self) -> bool:
        read, self._was_read = self._was_read, False
        return read

    def vacate(self) -> None:
        self._kept, self.room, self._used = {}, 0, 0

    def read(
        self,
        paths: Sequence[str],
        decode: Callable[[io.BytesIO], np.ndarray | None],
        keeps: bool,
        threads: int,
    ) -> tuple[Sequence[np.ndarray | None], int]:
        """Return the pictures, which must not be written to, and how many of them were at hand.

        If a file cannot be read, or `decode` makes nothing of it, there are none.
        """
        self._was_read = True
        names = np.array([os.fsencode(path) for path in paths], object)
        old = [self._kept.get(name) for name in names]
        # Where `open` has been replaced, it may give another file than the one that a stamp is of.
        stamps_tell = type(open) is type(len)
        entries = np.array([(0, 0, kept.stamp) if kept and stamps_tell else _NO_ENTRY for kept in old])
        if files.unchanged(names, entries):
            return [kept.picture for kept in old if kept is not None], len(old)
        stamps, stamped = files.stamps(names, entries, SETTLE_SECONDS)

        def checked(number: int) -> _Kept | None:
            kept, stamp = old[number], int(stamps[number])
            if kept is not None and kept.stamp == stamp != files.NO_STAMP:
                return kept
            contents = _contents_of(paths[number]) if stamp == files.NO_STAMP else stamped[number, 0]
            digest = hashlib.sha256(contents).digest() if keeps or kept is not None else b""
            picture = kept.picture if kept and kept.digest == digest else decode(io.BytesIO(contents))
            return None if picture is None else _Kept(picture, digest, stamp)

        if len(new := list(filter(None, in_threads(checked, range(len(old)), threads)))) < len(old):
            return [None] * len(old), 0
        self._keep({name: now for name, was, now in zip(names, old, new, strict=True) if keeps or was})
        hits = sum(was is not None and was.picture is now.picture for was, now in zip(old, new, strict=True))
        return [kept.picture for kept in new], hits

    def _keep(self, found: dict[bytes, _Kept]) -> None:
        # Whoever holds the lock may be waiting for this thread. The next epoch brings the pictures again.
        if not found or not memory.lock.acquire(blocking=False):
            return
        try:
            wanted = self._used + sum(_size(new) - _size(self._kept.get(name)) for name, new in found.items())
            most = int(memory.total(self._budget) * _MOST_OF_BUDGET)
            if self.room < min(wanted, most):
                wanted = min(max(wanted, int(self.room * _GROWTH)), most)
                self.room = memory.take(self, wanted, self._budget, self._began, from_unread=False)
            for name, kept in found.items():
                self._used -= _size(self._kept.pop(name, None))
                if self._used + _size(kept) <= self.room:
                    self._kept[name] = kept
                    self._used += _size(kept)
        finally:
            memory.lock.release()


def _contents_of(path: str) -> bytes:
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        return file.read()
    return b""


def _size(kept: _Kept | None) -> int:
    return 0 if kept is None else kept.picture.nbytes + _ENTRY_BYTES
