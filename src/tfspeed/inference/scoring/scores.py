"""Scores with their uncertainty, and whether a drop is within the budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfspeed.inference.errors import CannotCompress
from tfspeed.inference.scoring.measures import Measure
from tfspeed.inference.settings import CompressSettings
from tfspeed.refusal import Refusal
from tfspeed.report.parts.compress import Score

_GROUPS = 20
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Scale:
    """One part of the data, and what the original scores on it."""

    measures: tuple[Measure, ...]
    labels: Sequence[np.ndarray]
    original: Sequence[np.ndarray]  # its outputs
    values: tuple[float, ...]
    allowed: tuple[float, ...]

    def drops(self, outputs: Sequence[np.ndarray]) -> tuple[float, ...]:
        drops = tuple(
            _worse_by(measure, value, measure.compute(self.labels[measure.output], outputs[measure.output]))
            for measure, value in zip(self.measures, self.values, strict=True)
        )
        if not np.isfinite(drops).all():
            raise Refusal("not-finite", "the file's score is NaN or infinite")
        return drops

    def fits(self, drops: Sequence[float]) -> bool:
        limits = zip(drops, self.allowed, self.values, strict=True)
        return all(drop <= allowed + _ROUNDING * abs(value) for drop, allowed, value in limits)

    def scores(self, outputs: Sequence[np.ndarray]) -> tuple[Score, ...]:
        """Any metric's spread shows in separate groups of examples. A drop's is that of paired groups."""
        found = []
        for measure, value, drop in zip(self.measures, self.values, self.drops(outputs), strict=True):
            labels = self.labels[measure.output]
            ours, theirs = (
                _by_group(measure, labels, side[measure.output]) for side in (outputs, self.original)
            )
            score = value - drop if measure.higher_is_better else value + drop
            found.append(Score(score, _margin(ours), drop, _margin(ours - theirs)))
        return tuple(found)


def scale_of(
    measures: tuple[Measure, ...],
    labels: Sequence[np.ndarray] | None,
    original: Sequence[np.ndarray],
    settings: CompressSettings,
) -> Scale:
    labels = original if labels is None else labels
    values = tuple(measure.compute(labels[measure.output], original[measure.output]) for measure in measures)
    if not np.isfinite(values).all():
        raise CannotCompress(
            "the original's score is NaN or infinite: check the labels, or choose another metric"
        )
    allowed = tuple(settings.max_drop * (abs(value) if settings.relative else 1) for value in values)
    return Scale(measures, labels, original, values, allowed)


def _worse_by(measure: Measure, original: float, value: float) -> float:
    return original - value if measure.higher_is_better else value - original


def _by_group(measure: Measure, labels: np.ndarray, output: np.ndarray) -> np.ndarray:
    count = min(_GROUPS, len(labels) // 2)
    groups = zip(np.array_split(labels, count), np.array_split(output, count), strict=True)
    return np.array([measure.compute(*group) for group in groups])


def _margin(groups: np.ndarray) -> float | None:
    """Half the width of a 95% interval."""
    groups = groups[np.isfinite(groups)]
    if len(groups) < 4:
        return None
    student = 1.96 + 2.4 / (len(groups) - 1.9)  # within 3% of Student's t from 5 groups on
    return float(student * groups.std(ddof=1) / math.sqrt(len(groups)))
