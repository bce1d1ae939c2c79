"""A pipeline as the rules of the findings see it, and the helpers with which they word a finding."""

from dataclasses import dataclass
from typing import Literal

from tfspeed.compiler.ir import Opaque, Shuffle, Stage, Trait, walk
from tfspeed.compiler.ir.places import place_in_stack
from tfspeed.diagnosis import origins
from tfspeed.internals.data import datasets
from tfspeed.place import Place, file_and_line, line_in_words
from tfspeed.report.entries import Finding


@dataclass(frozen=True)
class Examined:
    """A pipeline, and how the script reads it."""

    root: Stage
    place: Place | None  # of the call or the loop that reads it
    trains: bool
    recurs: bool = True  # whether it is read for more than one epoch

    def place_of(self, stage: Stage) -> Place | None:
        """Return the line that made the stage, or else the nearest one that is known."""
        nearby = (earlier.place for earlier in walk(stage))
        return line_that_made(stage) or next(filter(None, nearby), self.place)

    def stages_after(self, stage: Stage) -> list[Stage]:
        """Return the stages between this one and the reader, nearest first."""
        consumers = {source: later for later in walk(self.root) for source in later.inputs}
        found = []
        while stage in consumers:
            found.append(stage := consumers[stage])
        return found

    def is_read_again(self, stage: Stage) -> bool:
        return self.recurs or any(later.has(Trait.REPEATS) for later in self.stages_after(stage))


def is_reshuffle(stage: Stage) -> bool:
    """Return whether the stage is a `shuffle` or a `global_shuffle` with another order in each epoch."""
    if isinstance(stage, Opaque):
        return datasets.reshuffles_globally(stage.owner)
    reshuffles = isinstance(stage, Shuffle) and bool(stage.arguments["reshuffle_each_iteration"])
    return reshuffles and stage.number("buffer_size") != 1


def line_that_made(stage: Stage) -> Place | None:
    return place_in_stack(origins.stack_of(stage.owner)) or stage.place


def mention(words: str, place: Place | None) -> str:
    return words if place is None else f"{words} ({line_in_words(place)})"


def finding(
    code: str, kind: Literal["wrong", "slow"], place: Place | None, cause: str, cost: str, cure: str
) -> Finding:
    return Finding(code, kind, *file_and_line(place), cause, cost, cure)
