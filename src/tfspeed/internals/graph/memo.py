"""Remember the results of pure work for the whole process, in bounded memory."""

from collections.abc import Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Result = TypeVar("_Result")


class Memo(Generic[_Key, _Result]):
    """Holds the latest results. Threads that race may both do the work, and neither waits for the other."""

    def __init__(self, most_entries: int, most_bytes: int = 0) -> None:
        self._most_entries, self._most_bytes = most_entries, most_bytes
        self._entries = dict[_Key, tuple[_Result, int]]()  # the latest last
        self._outlines: set[int] = set()

    def has_met(self, outline: Hashable) -> bool:
        """Note a rough outline of some work, and return whether it was noted before.

        Naming work exactly takes a good part of the time of doing it, and most work is never repeated.
        """
        if len(self._outlines) > 16 * self._most_entries:
            self._outlines.clear()
        met = hash(outline) in self._outlines
        self._outlines.add(hash(outline))
        return met

    def get(self, key: _Key) -> _Result | None:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self._entries[key] = entry
        return entry[0]

    def put(self, key: _Key, result: _Result, size: int = 0) -> None:
        """Keep a result of `size` bytes, and drop those that have gone unused the longest to make room."""
        if size > self._most_bytes:
            return
        self._entries[key] = result, size
        held = self._entries.copy().items()
        total = sum(size for _, (_, size) in held)
        for dropped, (oldest, (_, size)) in enumerate(held):
            if total <= self._most_bytes and len(held) - dropped <= self._most_entries:
                break
            self._entries.pop(oldest, None)
            total -= size
