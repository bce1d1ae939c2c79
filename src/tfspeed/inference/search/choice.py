"""Pick among the files that fit. The smallest stands until the engine shows another to be faster."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tfspeed.experiment import engine
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.policy import Sampler
from tfspeed.inference.scoring import timing
from tfspeed.inference.search.trials import Candidate

Option = TypeVar("Option")

_SAME_SIZE = 1.02


@dataclass(frozen=True)
class _Race(Generic[Option]):
    """Each move is an option, made and checked beforehand."""

    options: Sequence[Option]
    calls: Mapping[Option, timing.TimedCall]

    def apply(self, move: str, version: Option) -> Option:
        return self.options[int(move)]

    def check(self, candidate: Option) -> None:
        pass

    def samplers(self, baseline: Option, candidate: Option) -> tuple[Sampler, Sampler]:
        return timing.sampler(self.calls[baseline]), timing.sampler(self.calls[candidate])


def fastest(options: Sequence[Option], calls: Mapping[Option, timing.TimedCall]) -> Option:
    """Of options that cannot be told apart, the earliest."""
    best, moves = options[0], [engine.Move(str(number)) for number in range(1, len(options))]
    for trial in engine.improve(_Race(options, calls), best, moves, Budget(math.inf)):
        best = options[int(trial.move)] if trial.kept else best
    return best


def best_of(
    candidates: Sequence[Candidate], goal: str, calls: Mapping[Candidate, timing.TimedCall]
) -> Candidate:
    ordered = sorted(candidates, key=lambda candidate: candidate.gzipped)
    if goal == "size":
        sizes: tuple[Callable[[Candidate], int], ...] = (lambda c: len(c.content), lambda c: c.gzipped)
        for size in sizes:
            limit = _SAME_SIZE * min(map(size, ordered))
            ordered = [candidate for candidate in ordered if size(candidate) <= limit]
    return fastest(ordered, calls)
