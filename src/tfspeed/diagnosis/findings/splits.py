"""Find a shuffle that undoes a split in each epoch."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from tfspeed.compiler.analysis.barriers import is_cache
from tfspeed.compiler.ir import Filter, Kind, Stage, walk
from tfspeed.diagnosis import live_objects
from tfspeed.diagnosis.findings.subject import Examined, dependents, finding, is_reshuffle, line_that_made
from tfspeed.internals.data import datasets
from tfspeed.report.entries import Finding

_SPLITTING = {kind.op: kind.name.lower() for kind in (Kind.TAKE, Kind.SKIP, Kind.SHARD, Kind.FILTER)}
_MOST_PEEKED = 2


@dataclass(frozen=True, eq=False)
class SplitSide:
    """A `take`, `skip`, `shard` or `filter` by number that may be one side of a split of a dataset."""

    name: str
    numbers: tuple[int, ...]
    source: weakref.ref[tf.data.Dataset] = field(repr=False)

    @property
    def is_a_peek(self) -> bool:
        return self.name == "take" and 0 <= self.numbers[0] <= _MOST_PEEKED

    def complements(self, other: "SplitSide", both_are_read: bool) -> bool:
        """Return whether the two split one dataset.

        A `take` that is not known to be read may be a peek, unless it ends where the `skip` does.
        """
        if self.source() is None or self.source() is not other.source():
            return False
        if self.name == other.name == "shard":
            return self.numbers[0] == other.numbers[0] and self.numbers != other.numbers
        if self.name == other.name == "filter":
            return both_are_read and self.numbers != other.numbers
        take_and_skip = {self.name, other.name} == {"take", "skip"}
        return take_and_skip and (both_are_read or self.numbers == other.numbers)


def sides_of(pipeline: Examined) -> dict[SplitSide, Stage]:
    """Return the pipeline's possible sides of a split, each with the shuffle that undoes the split."""
    found = {}
    for stage in walk(pipeline.root):
        shuffle = _reshuffle_behind(stage) if stage.op in _SPLITTING and _goes_by_place(stage) else None
        if shuffle is not None and (side := _side(stage.owner)) is not None:
            found[side] = shuffle
    return found


def _goes_by_place(stage: Stage) -> bool:
    """Return False for a filter unless it reads nothing but the number that `enumerate` has added."""
    if not isinstance(stage, Filter):
        return True
    if stage.source.kind is not Kind.ZIP or stage.source.inputs[0].kind is not Kind.RANGE:
        return False
    return dependents(stage.function, stage.function.arguments[1:]).isdisjoint(stage.function.results)


def leaking_split(pipeline: Examined, earlier: Sequence[SplitSide] = ()) -> Iterator[Finding]:
    """Report a side whose other side exists, or is among those that the job has read `earlier`."""
    if not (sides := sides_of(pipeline)):
        return
    existing = list(filter(None, map(_side, live_objects.instances(tf.data.Dataset))))
    for side, shuffle in sides.items():
        other = next((other for other in earlier if side.complements(other, not side.is_a_peek)), None)
        if other := other or next((other for other in existing if side.complements(other, False)), None):
            names = " and ".join(f"{name}()" for name in sorted({side.name, other.name}, reverse=True))
            yield finding(
                "leaking-split",
                "wrong",
                line_that_made(shuffle) or pipeline.place_of(shuffle),
                f"a dataset that is shuffled anew in every epoch is split by {names}",
                "held-out examples are trained on, and their scores are too good",
                "Split before shuffling, or give the shuffle `reshuffle_each_iteration=False` and shuffle "
                "the training part again. Ask one of Keras's loaders for both parts at once, with "
                '`validation_split=0.2, seed=1, subset="both"`.',
            )


def _side(dataset: tf.data.Dataset) -> SplitSide | None:
    if not any(name in type(dataset).__name__ for name in _SPLITTING) or not datasets.is_eager(dataset):
        return None
    parts = datasets.take_apart(dataset)
    if parts is None or parts.op not in _SPLITTING:
        return None
    source, numbers = datasets.unwrapped(parts.inputs[0]), tuple(map(int, parts.arguments.values()))
    if parts.op == Kind.FILTER.op:  # Each side may call `enumerate` for itself.
        numbered = datasets.take_apart(source)
        if numbered is None or len(numbered.inputs) != 2:
            return None
        source, numbers = datasets.unwrapped(numbered.inputs[1]), (id(parts.code),)
    return SplitSide(_SPLITTING[parts.op], numbers, weakref.ref(source))


def _reshuffle_behind(stage: Stage) -> Stage | None:
    for source in stage.inputs:
        if is_reshuffle(source):
            return source
        if not is_cache(source) and (found := _reshuffle_behind(source)) is not None:
            return found
    return None
