"""Keep the features of examples in the host's memory, under the budget that all caches share."""

import collections
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tfspeed.runtime import memory

_ENTRY_BYTES = 160  # for a key and its place in a dictionary
_GROWTH, _LEAST_BYTES = 1.25, 4 << 20
_MOST_HELD = 4
_by_work: weakref.WeakValueDictionary[bytes, "FeatureStore"] = weakref.WeakValueDictionary()
_held: collections.OrderedDict[bytes, "FeatureStore"] = collections.OrderedDict()


@dataclass
class Features:
    """Holds what a store has now. A step goes on with it if another thread empties the store meanwhile."""

    slots: dict[bytes, int] = field(default_factory=dict)
    columns: list[np.ndarray] = field(default_factory=list)
    room: int = 0  # in examples


class FeatureStore:
    """Holds the results of one frozen part with one set of weights, by the key of each example."""

    def __init__(self) -> None:
        self._features, self._was_read = Features(), False

    def read(self) -> Features:
        self._was_read = True
        return self._features

    @property
    def size(self) -> int:
        features = self._features
        return sum(column[: len(features.slots)].nbytes for column in features.columns)

    def add(self, keys: Sequence[bytes], made: Sequence[np.ndarray], budget: int | None, since: int) -> None:
        """Keep as many of the examples as fit. Caches that have been idle from `since` on make way."""
        row_bytes = sum(part[0].nbytes for part in made) + _ENTRY_BYTES
        with memory.lock:
            features = self._features
            if not features.columns:
                # The system commits a page only when a row is written.
                most = min(memory.total(budget), memory.available()) // row_bytes
                features.columns = [np.empty((most, *part.shape[1:]), part.dtype) for part in made]
            used, most = len(features.slots), len(features.columns[0])
            if used + len(keys) > features.room < most:
                wanted = min(max(int((used + len(keys)) * _GROWTH), _LEAST_BYTES // row_bytes), most)
                granted = memory.take(self, wanted * row_bytes, budget, since, from_unread=False)
                features.room = max(granted // row_bytes, used)
            # A training in another thread may have added some of them since they were looked for.
            new = [row for row, key in enumerate(keys) if key not in features.slots][: features.room - used]
            for column, part in zip(features.columns, made, strict=True):
                column[used : used + len(new)] = part[new]
            features.slots.update({keys[row]: slot for slot, row in enumerate(new, used)})

    def was_read(self) -> bool:
        was_read, self._was_read = self._was_read, False
        return was_read

    def vacate(self) -> None:
        self._features = Features()
        memory.claim(self, 0)


def store_for(work: bytes) -> FeatureStore:
    """Return the store of this work. The last few outlive their models, for the next trial of a sweep."""
    with memory.lock:
        store = _held[work] = _by_work.setdefault(work, FeatureStore())
        _held.move_to_end(work)
        while len(_held) > _MOST_HELD:
            _held.popitem(last=False)
        return store


def forget() -> None:
    """Free all features."""
    for store in list(_by_work.values()):
        store.vacate()
    _held.clear()
