"""Post-training quantization: the files that can be made from one float model without retraining it."""

import bisect
import functools
import math

import numpy as np

from tfspeed.inference.litert import int8
from tfspeed.inference.litert.convert import convert
from tfspeed.inference.search.model_search import FloatModel, ModelSearch
from tfspeed.refusal import Refusal

_CALIBRATION_EXAMPLES, _SENSITIVITY_EXAMPLES = 300, 128
_FEW_CHANNELS = 8
_WORTH_FOUR_BITS = 4096  # weights
_MOST_LAYERS_RETRIED = 8


def try_dynamic_range(search: ModelSearch, base: FloatModel) -> None:
    search.try_file("dynamic range", base, lambda: convert(base.exported, "int8"))


def try_int8(search: ModelSearch, base: FloatModel, recover: bool) -> bool:
    """Add int8 files, and return whether a plain one fits. If none does, `recover` tries gentler ones."""
    model, settings = search.model, search.settings
    sample = model.splits.calibration[:_CALIBRATION_EXAMPLES].x
    calibration = search.attempt(
        f"{base.prefix}int8",
        lambda: int8.calibrate(base.content, sample, model.batch_size, model.input_ranges),
    )
    if calibration is None:
        return False

    def fits(recipe: str, ranges: int8.Ranges, in_float: list[str], four_bits: tuple[str, ...] = ()) -> bool:
        make = functools.partial(int8.quantize, base.content, ranges, in_float, settings.io_dtype, four_bits)
        return search.try_file(recipe, base, make, f"in float: {', '.join(in_float)}" if in_float else "")

    kernels, whole = int8.kernels(base.content), calibration.whole
    plain_fits = fits("int8", whole, [])
    # int8 kernels pad their input channels, so a convolution of grey or RGB pixels is slower than in float.
    stem = [layer for layer, kind, shape in kernels[:1] if kind == "CONV_2D" and shape[-1] < _FEW_CHANNELS]
    if stem and len(kernels) > 1:
        plain_fits |= fits("int8, first layer in float", whole, stem)
    if plain_fits:
        large = tuple(
            layer
            for layer, kind, shape in kernels
            if kind != "DEPTHWISE_CONV_2D" and math.prod(shape) >= _WORTH_FOUR_BITS
        )
        if large and (settings.goal == "size" or settings.max_size is not None):
            fits("int8, 4-bit weights", whole, [], large)
    elif recover:
        fits("int8, outliers clipped", calibration.clipped, [])
        name = "int8, sensitive layers in float"
        if found := search.attempt(base.prefix + name, lambda: _sensitive(search, base.content, whole)):
            fits(name, whole, found)
    return plain_fits


def _sensitive(search: ModelSearch, content: bytes, ranges: int8.Ranges) -> list[str]:
    """Return the fewest layers that must stay in float for int8 to fit, in the order in which they run."""
    layers, sample = int8.layers(content), search.model.splits.calibration[:_SENSITIVITY_EXAMPLES]
    exact = search.predict(content, sample)

    def error_of(layer: str) -> float:
        search.budget.check()
        only = int8.quantize(content, ranges, [other for other in layers if other != layer])
        try:
            pairs = zip(search.predict(only, sample), exact, strict=True)
        except Refusal:
            return np.inf
        return sum(np.mean(np.square(a.astype(float) - b)) / (b.astype(float).var() or 1) for a, b in pairs)

    @functools.cache
    def fits(in_float: tuple[str, ...]) -> bool:
        search.budget.check()
        try:
            file = int8.quantize(content, ranges, in_float, search.settings.io_dtype)
            return search.scorer.fits(search.drops(file))
        except Refusal:
            return False

    worst_first = tuple(sorted(layers, key=error_of, reverse=True))
    count = bisect.bisect_left(range(len(layers)), True, lo=1, key=lambda count: fits(worst_first[:count]))
    if count >= len(layers):
        raise Refusal("over-budget", "it fits only with every layer in float")
    # The last one is needed. Some of those before it may not be, now that it is in float.
    chosen = worst_first[:count]
    for layer in chosen[-2::-1][:_MOST_LAYERS_RETRIED]:
        if fits(without := tuple(other for other in chosen if other != layer)):
            chosen = without
    return [layer for layer in layers if layer in chosen]
