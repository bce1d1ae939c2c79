"""Keep what a generator gives, and replay it once two whole epochs have agreed."""

import hashlib
from collections.abc import Callable, Iterator

import numpy as np

from tfspeed.runtime import memory
from tfspeed.runtime.loaders.examination import digest_of
from tfspeed.runtime.loaders.reach import Reach, reach_of

Parts = list[np.ndarray]
Chunk = tuple[np.ndarray, ...]  # several elements, stacked

_CHUNK_ELEMENTS, _CHUNK_BYTES = 256, 1 << 20
_OBJECT_BYTES = 128  # that Python spends on an array or a string, besides its contents


class _RecordedEpoch:
    """Records one epoch. It claims its memory as it grows, so no estimate of the length can be wrong."""

    def __init__(self, budget_bytes: int | None) -> None:
        self.chunks: list[Chunk] = []
        self._budget_bytes, self._bytes = budget_bytes, 0
        self._open: list[Parts] = []
        self._open_bytes = 0

    def add(self, parts: Parts) -> bool:
        """Add an element, or return false if it does not fit."""
        full = len(self._open) >= _CHUNK_ELEMENTS or self._open_bytes >= _CHUNK_BYTES
        if self._open and (full or [p.shape for p in parts] != [p.shape for p in self._open[0]]):
            self.close()
        size = sum(map(_bytes_of, parts)) + (0 if self._open else _OBJECT_BYTES * len(parts))
        if size > memory.unclaimed(self._budget_bytes):
            return False
        self._bytes, self._open_bytes = self._bytes + size, self._open_bytes + size
        memory.claim(self, self._bytes)
        self._open.append([part.copy() for part in parts])
        return True

    def close(self) -> None:
        if self._open:
            self.chunks.append(tuple(map(np.stack, zip(*self._open, strict=True))))
        self._open, self._open_bytes = [], 0


class Recording:
    def __init__(
        self, generator: object, read: Callable[[], Iterator[Parts]], budget_bytes: int | None
    ) -> None:
        self._generator, self._read, self._budget_bytes = generator, read, budget_bytes
        self._reach: Reach | None = None
        self._tape: _RecordedEpoch | None = None
        self._digest = b""
        self._confirmed = self._given_up = False

    def chunks(self) -> Iterator[Chunk]:
        """Yield one epoch. An epoch that is cut short leaves nothing behind."""
        if self._reach is None:
            self._reach = reach_of(self._generator)
        elif not self._given_up and self._reach.changed():
            self._give_up()  # The script has set something that the generator reads.
        if self._given_up:
            yield from map(alone, self._read())
        elif self._confirmed and self._tape is not None:
            yield from self._tape.chunks
        else:
            yield from self._live()

    def _live(self) -> Iterator[Chunk]:
        tape, digest = _RecordedEpoch(self._budget_bytes) if self._tape is None else None, hashlib.sha256()
        for parts in self._read():
            if tape is not None and not tape.add(parts):
                tape = None
                self._give_up()
            if not self._given_up:
                digest.update(digest_of(parts))
            yield alone(parts)
        if self._given_up:
            return
        if self._tape is None and tape is not None:
            tape.close()
            self._tape, self._digest = tape, digest.digest()
        elif digest.digest() == self._digest:
            self._confirmed = True
        else:
            self._give_up()

    def _give_up(self) -> None:
        self._given_up, self._tape, self._reach = True, None, Reach()

    def typical_chunks(self, live: int, epochs: int) -> Iterator[Chunk]:
        """Yield, for timing, as many live elements to each replayed one as there will be in `epochs`."""
        for number, parts in enumerate(self._read(), 1):
            yield alone(parts)
            if number % live == 0:
                yield tuple(np.stack([part] * (epochs - live)) for part in parts)


def alone(parts: Parts) -> Chunk:
    return tuple(part[None] for part in parts)


def _bytes_of(part: np.ndarray) -> int:
    return part.nbytes + (sum(len(text) + _OBJECT_BYTES for text in part.flat) if part.dtype == object else 0)
