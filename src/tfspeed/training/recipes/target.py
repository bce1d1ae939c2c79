"""Choose the validation metric, and its value, by which recipes are judged. Imports no TensorFlow."""

import math
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tfspeed.refusal import Refusal

_HIGHER = re.compile(
    r"acc|auc|precision|recall|f1|fbeta|iou|io_u|r2|psnr|ssim|dice|cosine|sensitivity|specificity"
)
_LOWER = re.compile(r"loss|error|mse|mae|mape|msle|entropy|hinge|divergence|poisson|logcosh")
# What a recipe may fall short of the script's own result in a search: of a score up to 1, and as a share of
# any other. Twice as much is promised of the winner, which leaves room for chance.
_POINTS, _SHARE = 0.0025, 0.01


def _direction(metric: str) -> int:
    """Return 1 where higher is better, -1 where lower is, and 0 where the name does not tell.

    The last word counts, since Keras puts an output's name first, as in "val_error_kind_accuracy".
    """
    words = ((_HIGHER, 1), (_LOWER, -1))
    found = ((word.start(), sign) for known, sign in words for word in known.finditer(metric.lower()))
    return max(found, default=(0, 0))[1]


@dataclass(frozen=True)
class TargetRequest:
    """Holds the metric and the value that the user has asked for, if any."""

    metric: str | None = None
    value: float | None = None

    @classmethod
    def parsed(cls, given: str | float | None, allow: Collection[str] = ("recipe",)) -> "TargetRequest":
        """Parse 0.9, "90%", "val_accuracy=0.9" or "val_mae", or raise ValueError."""
        if given is None:
            return cls()
        if "recipe" not in allow:
            raise ValueError("a target is for judging recipes, so allow recipe too")
        name, _, number = str(given).strip().lower().rpartition("=")
        if not name and re.fullmatch(r"[a-z_]\w*", number) and number not in ("nan", "inf", "true", "false"):
            name, number = number, ""
        metric = "val_" + name.strip().removeprefix("val_") if name else None
        try:
            value = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1) if number else None
        except ValueError:
            value = math.nan
        if not math.isfinite(value or 0) or (metric is None and value is None):
            raise ValueError(f"target must be like 0.9, val_accuracy=0.9 or val_mae, not {given!r}")
        if metric is not None and not _direction(metric):
            raise ValueError(f"cannot tell from its name whether a higher {metric} is better; use val_loss")
        return cls(metric, value)


@dataclass(frozen=True)
class Target:
    metric: str
    value: float
    allowance: float = 0.0

    @classmethod
    def of(cls, request: TargetRequest, results: Sequence[Mapping[str, float]]) -> "Target":
        """Fill in the request from the validation metrics of the script's own runs, or raise Refusal."""
        names = {name.lower(): name for name in results[0]}
        known = (n for n in names if not n.endswith("loss") and _direction(n))
        wanted = request.metric or next(known, "val_loss")
        if wanted not in names:
            raise Refusal("no-metric", f"the script logs no {wanted}, only: {', '.join(names) or 'nothing'}")
        if request.value is not None:
            return cls(names[wanted], request.value)
        if not math.isfinite(value := statistics.fmean(result[names[wanted]] for result in results)):
            raise Refusal("no-metric", f"as written, the script ends at a {wanted} of {value}")
        is_score = _direction(wanted) > 0 and 0 <= value <= 1
        return cls(names[wanted], value, _POINTS if is_score else _SHARE * abs(value))

    @property
    def promised(self) -> float:
        """The most by which a recipe's mean result may fall short of the script's."""
        return 2 * self.allowance

    def signed(self, metrics: Mapping[str, float]) -> float:
        """Return the metric's value, with a sign that makes more better."""
        return metrics.get(self.metric, math.nan) * _direction(self.metric)

    def shortfall(self, metrics: Mapping[str, float]) -> float:
        """Return by how much the metrics miss the target. It is above 0 only for a miss."""
        gap = self.value * _direction(self.metric) - self.signed(metrics)
        return math.inf if math.isnan(gap) else gap - self.allowance
