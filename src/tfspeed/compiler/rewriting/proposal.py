"""Define what a pass takes and what it yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Stage
from tfspeed.place import Place
from tfspeed.refusal import Refusal


@dataclass(frozen=True)
class Rewrite:
    """Proposes `new`, which gives the same elements as the stage that the pass was shown."""

    new: Stage
    summary: str
    place: Place | None = None


OTHER_DRAWS = Refusal(
    "ignore-errors", "after a bad example, later ones could get other seeded random numbers"
)

Proposals = Iterator[Rewrite | Refusal]
# It is shown one stage, and the facts of the whole pipeline.
Pass = Callable[[Stage, Facts], Proposals]
# It is shown the pipeline before a pass and the facts after it, and returns the whole new pipeline.
CleanupPass = Callable[[Stage, Facts], Stage]
