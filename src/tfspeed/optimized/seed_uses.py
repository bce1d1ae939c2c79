"""Tell whether other iterators have drawn from an iterator's seeds, which no second reading repeats."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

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

    def uses_by_others(self, seeds: Iterable[int]) -> int:
        """Return how often other iterators have used these of its seeds since it was made."""
        known = (seed for seed in seeds if seed in self._counters)
        return sum(self._counters[seed].uses - self._earlier[seed] - self._own for seed in known)


def uses_of(iterator: object, seeds: Iterable[int]) -> SeedUses:
    """Return the iterator's one count, in which all who follow it note its reads."""
    if "_seed_uses" not in vars(iterator):
        vars(iterator)["_seed_uses"] = SeedUses(seeds)
    return cast(SeedUses, vars(iterator)["_seed_uses"])
