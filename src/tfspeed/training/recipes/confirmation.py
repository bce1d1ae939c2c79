"""Tell whether a recipe keeps the script's result, from seeds that did not choose it. Imports no TensorFlow.

The winner of a search owes part of its result to luck, and so does a script that was trained once or twice.
So the mean shortfall is bounded from above, by Welch's t at 90%.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tfspeed.experiment.statistics import t_at_90

LEAST_SEEDS, MOST_SEEDS = 3, 6
# A few trainings can agree by luck, so their spread counts as at least this share of what may be lost.
_LEAST_SPREAD = 0.2
# A script that was trained once is taken to vary this much more than the recipe, whose rate often ends lower.
_ASSUMED_RATIO = 2.0


@dataclass(frozen=True)
class Evidence:
    """Holds the results of trainings, signed so that more is better."""

    script: Sequence[float]
    recipe: Sequence[float]
    promised: float  # the most by which the recipe's mean may fall short

    @property
    def shortfall(self) -> float:
        return statistics.fmean(self.script) - statistics.fmean(self.recipe)

    @property
    def variances(self) -> tuple[float, float]:
        """Those of one training of the script, and of one by the recipe."""
        least = (_LEAST_SPREAD * self.promised) ** 2
        of_recipe = max(statistics.variance(self.recipe) if len(self.recipe) > 1 else 0, least)
        if len(self.script) == 1:
            return _ASSUMED_RATIO**2 * of_recipe, of_recipe
        return max(statistics.variance(self.script), least), of_recipe

    def bound(self, counts: tuple[int, int] | None = None) -> float:
        """Return the most that the shortfall is likely to be, or would be if so many trainings showed it."""
        counts = counts or (len(self.script), len(self.recipe))
        terms = [variance / count for variance, count in zip(self.variances, counts, strict=True)]
        if not any(terms):
            return self.shortfall
        degrees = [count - 1 or max(counts[1] - 1, 1) for count in counts]
        freedom = sum(terms) ** 2 / sum(term**2 / each for term, each in zip(terms, degrees, strict=True))
        return self.shortfall + t_at_90(freedom) * math.sqrt(sum(terms))

    @property
    def holds(self) -> bool:
        return len(self.recipe) >= LEAST_SEEDS and self.bound() <= self.promised

    @property
    def is_hopeless(self) -> bool:
        """Whether all the trainings that may still be made would not show that it holds."""
        if len(self.recipe) < LEAST_SEEDS:
            return self.shortfall > 2 * self.promised
        return self.bound((MOST_SEEDS, MOST_SEEDS)) > self.promised
