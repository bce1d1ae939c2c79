"""Find the fewest layers that must stay in float for int8 to fit the budget."""

import bisect
import functools

import numpy as np

from tfspeed.inference.litert import int8
from tfspeed.inference.search.trials import ModelTrials
from tfspeed.refusal import Refusal

_EXAMPLES = 128
_MOST_SECOND_CHANCES = 8


def sensitive_layers(trials: ModelTrials, content: bytes, ranges: int8.Ranges) -> list[str]:
    """In the order in which they run."""
    layers, sample = int8.layers(content), trials.parts.calibration[:_EXAMPLES]
    exact = trials.outputs(content, sample)

    def error_of(layer: str) -> float:
        trials.budget.check()
        only = int8.quantize(content, ranges, [other for other in layers if other != layer])
        try:
            pairs = zip(trials.outputs(only, sample), exact, strict=True)
        except Refusal:
            return np.inf
        return sum(np.mean(np.square(a.astype(float) - b)) / (b.astype(float).var() or 1) for a, b in pairs)

    @functools.cache
    def fits(in_float: tuple[str, ...]) -> bool:
        trials.budget.check()
        try:
            file = int8.quantize(content, ranges, in_float, trials.settings.io_dtype)
            return trials.scale.fits(trials.drops(file))
        except Refusal:
            return False

    worst_first = tuple(sorted(layers, key=error_of, reverse=True))
    count = bisect.bisect_left(range(len(layers)), True, lo=1, key=lambda count: fits(worst_first[:count]))
    if count >= len(layers):
        raise Refusal("over-budget", "it fits only with every layer in float")
    # The last one is needed. Some of those before it may not be, now that it is in float.
    chosen = worst_first[:count]
    for layer in chosen[-2::-1][:_MOST_SECOND_CHANCES]:
        if fits(without := tuple(other for other in chosen if other != layer)):
            chosen = without
    return [layer for layer in layers if layer in chosen]
