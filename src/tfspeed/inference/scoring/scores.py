"""Score a file's outputs against the original model's, with confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfspeed.inference.errors import CannotCompress
from tfspeed.inference.scoring.metrics import OutputMetric
from tfspeed.inference.settings import CompressSettings
from tfspeed.refusal import Refusal
from tfspeed.report.parts.compress import Score

_GROUPS = 20
_ROUNDING = 1e-5

Arrays = Sequence[np.ndarray]  # one for each output


@dataclass(frozen=True)
class Scorer:
    """Scores outputs on one split of the data, and says whether their drop is within `max_drop`."""

    metrics: tuple[OutputMetric, ...]
    labels: Arrays
    original: Arrays  # the original model's outputs
    values: tuple[float, ...]  # the original model's scores
    settings: CompressSettings

    def drops(self, outputs: Arrays) -> tuple[float, ...]:
        """Return how much worse than the original's each output's score is."""
        found = zip(self.metrics, self.values, _values(self.metrics, self.labels, outputs), strict=True)
        drops = tuple(old - new if metric.higher_is_better else new - old for metric, old, new in found)
        if not np.isfinite(drops).all():
            raise Refusal("not-finite", "the file's score is NaN or infinite")
        return drops

    def fits(self, drops: Sequence[float]) -> bool:
        pairs = zip(drops, self.values, strict=True)
        return all(drop <= self.settings.drop_from(value) + _ROUNDING * abs(value) for drop, value in pairs)

    def scores(self, outputs: Arrays) -> tuple[Score, ...]:
        """Return each output's score, with margins from the spread over groups of examples."""
        found = []
        for i, (metric, drop) in enumerate(zip(self.metrics, self.drops(outputs), strict=True)):
            ours, theirs = (_by_group(metric, self.labels[i], side[i]) for side in (outputs, self.original))
            score = self.values[i] - drop if metric.higher_is_better else self.values[i] + drop
            found.append(Score(score, _margin(ours), drop, _margin(ours - theirs)))
        return tuple(found)


def make_scorer(
    metrics: tuple[OutputMetric, ...], labels: Arrays | None, original: Arrays, settings: CompressSettings
) -> Scorer:
    labels = original if labels is None else labels
    values = _values(metrics, labels, original)
    if not np.isfinite(values).all():
        raise CannotCompress(
            "the original's score is NaN or infinite: check the labels, or choose another metric"
        )
    return Scorer(metrics, labels, original, values, settings)


def _values(metrics: Sequence[OutputMetric], labels: Arrays, outputs: Arrays) -> tuple[float, ...]:
    return tuple(metric.compute(*pair) for metric, *pair in zip(metrics, labels, outputs, strict=True))


def _by_group(metric: OutputMetric, labels: np.ndarray, output: np.ndarray) -> np.ndarray:
    count = min(_GROUPS, len(labels) // 2)
    groups = zip(np.array_split(labels, count), np.array_split(output, count), strict=True)
    return np.array([metric.compute(*group) for group in groups])


def _margin(groups: np.ndarray) -> float | None:
    """Return half the width of a 95% interval for the mean of the groups."""
    groups = groups[np.isfinite(groups)]
    if len(groups) < 4:
        return None
    student = 1.96 + 2.4 / (len(groups) - 1.9)  # within 3% of Student's t from 5 groups on
    return float(student * groups.std(ddof=1) / math.sqrt(len(groups)))
