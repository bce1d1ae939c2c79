"""Tell whether a gain clears the noise, from times that were taken in pairs."""

import math
import statistics
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["faster", "not-faster", "inconclusive"]

WORTHWHILE_GAIN = 1.04
# Student's t, one-sided, by the number of pairs from 2. The level is 99%, not 95%, because the test is
# repeated after every pair. Giving up is the harmless error, and takes 90%.
_T_TO_KEEP = (31.82, 6.96, 4.54, 3.75, 3.36, 3.14, 3.00, 2.90, 2.82, 2.76, 2.72)
_T_TO_GIVE_UP = (3.08, 1.89, 1.64, 1.53, 1.48, 1.44, 1.41, 1.40, 1.38, 1.37, 1.36)
MOST_PAIRS = len(_T_TO_KEEP) + 1
# A few pairs can agree by luck, and no machine is quieter than this.
_LEAST_SPREAD = 0.03


def t_at_90(freedom: float) -> float:
    """Return Student's one-sided t at 90% for so many degrees of freedom, erring on the large side."""
    whole = min(max(int(freedom), 1), len(_T_TO_GIVE_UP) - 1)
    return _T_TO_GIVE_UP[whole - 1] + min(max(freedom - whole, 0), 1) * (
        _T_TO_GIVE_UP[whole] - _T_TO_GIVE_UP[whole - 1]
    )


@dataclass(frozen=True)
class Comparison:
    baseline: tuple[float, ...] = ()
    candidate: tuple[float, ...] = ()

    @property
    def _log_ratios(self) -> list[float]:
        return [math.log(old / new) for old, new in zip(self.baseline, self.candidate, strict=True)]

    @property
    def gain(self) -> float | None:
        return math.exp(statistics.fmean(self._log_ratios)) if self.baseline else None

    @property
    def verdict(self) -> Verdict:
        ratios = self._log_ratios
        if len(ratios) < 2:
            return "inconclusive"
        mean, row = statistics.fmean(ratios), min(len(ratios), MOST_PAIRS) - 2
        error = max(statistics.stdev(ratios), _LEAST_SPREAD) / math.sqrt(len(ratios))
        if mean - _T_TO_KEEP[row] * error > 0 and mean >= math.log(WORTHWHILE_GAIN):
            return "faster"
        if mean + _T_TO_GIVE_UP[row] * error < math.log(WORTHWHILE_GAIN):
            return "not-faster"
        return "inconclusive"

    @property
    def could_win(self) -> bool:
        """Whether this gain, at this noise, would be shown if every remaining pair were taken."""
        ratios = self._log_ratios
        if len(ratios) >= 4 and statistics.fmean(ratios) < math.log(WORTHWHILE_GAIN):
            return False
        if len(ratios) < 5:
            return True
        needed = _T_TO_KEEP[-1] * statistics.stdev(ratios) / math.sqrt(MOST_PAIRS)
        return statistics.fmean(ratios) > needed / 2
