"""Tell whether other iterators have drawn from an iterator's seeds, which no second reading repeats."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import tensorflow as tf

from tfspeed.internals.data import outlines


@dataclass
class _Counter:
    uses: int = 0


_counters: weakref.WeakValueDictionary[int, _Counter] = weakref.WeakValueDictionary()


def seeds_of(dataset: tf.data.Dataset) -> list[int]:
    """Return the ids of the seeds of the dataset's shuffles, and of those of its Keras layers."""
    shuffles = (parts.arguments["seed"] for _, parts in outlines.reshuffling(dataset))
    return list(map(id, (*shuffles, *outlines.seed_variables(dataset))))


def note_use_of(dataset: tf.data.Dataset) -> None:
    """Note that a reading of the dataset begins, watched or not."""
    if _counters:
        SeedUses(seeds_of(dataset)).note_use()


class SeedUses:
    """Counts the uses of one iterator's seeds. Each of its own reads is one."""

    def __init__(self, seeds: Iterable[int]) -> None:
        self._counters = {seed: _counters.setdefault(seed, _Counter()) for seed in seeds}
        self._earlier = {seed: counter.uses for seed, counter in self._counters.items()}
        self._own = 0

    def note_use(self) -> None:
        self._own += 1
        for counter in self._counters.values():
            counter.uses += 1

    def used_by_others(self) -> set[int]:
        return {seed for seed, uses in self._earlier.items() if self._counters[seed].uses > uses + self._own}
