"""What a pass yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tfspeed.pipeline.facts import Facts
from tfspeed.pipeline.stages import Stage
from tfspeed.report.record import Place


@dataclass(frozen=True)
class Rewrite:
    """`new` gives the same elements as the stage that the pass was shown."""

    new: Stage
    summary: str
    place: Place | None = None


@dataclass(frozen=True)
class Refusal:
    code: str  # stable, and listed in docs/rewrites.md
    reason: str
    place: Place | None = None


OTHER_DRAWS = ("ignore-errors", "a bad example could use up other seeded draws than before")

Proposals = Iterator[Rewrite | Refusal]
Pass = Callable[[Stage, Facts], Proposals]
