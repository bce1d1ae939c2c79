"""The files that can be made from one float model without changing its weights."""

import math
from dataclasses import dataclass
from typing import Any

from tfspeed.inference.litert import int8
from tfspeed.inference.litert.convert import Exported, convert, export
from tfspeed.inference.search.sensitivity import sensitive_layers
from tfspeed.inference.search.trials import Candidate, ModelTrials, any_fits
from tfspeed.inference.sources import as_source

_EXAMPLES = 300
_FEW_CHANNELS = 8
_WORTH_FOUR_BITS = 4096  # weights


@dataclass(frozen=True)
class Base:
    label: str  # what was done to the original, ending in a comma; or nothing
    exported: Exported
    content: bytes  # in float, and labelled


def base_of(trials: ModelTrials, label: str, model: Any, like: Base) -> Base:
    source = as_source(trials.original.name, model, trials.original.structure)
    exported = export(source, like.exported.shapes, trials.scratch)
    return Base(f"{label}, ", exported, convert(exported))


def smaller_weights(trials: ModelTrials, base: Base, with_float16: bool = False) -> None:
    source = base.exported.source
    if with_float16:
        trials.attempt(f"{base.label}float16", source, convert, base.exported, "float16")
    trials.attempt(f"{base.label}dynamic range", source, convert, base.exported, "int8")


def integers(trials: ModelTrials, base: Base, rescue: bool) -> bool:
    """Whether int8 fits without the help of `rescue`."""
    sample = trials.parts.calibration[:_EXAMPLES].x
    calibration = trials.guarded(
        f"{base.label}int8",
        lambda: int8.calibrate(base.content, sample, trials.batch_size, trials.input_ranges),
    )
    if calibration is None:
        return False
    whole, source, io_dtype = calibration.whole, base.exported.source, trials.settings.io_dtype

    def attempt(
        name: str, ranges: int8.Ranges, in_float: list[str], four_bits: tuple[str, ...] = ()
    ) -> Candidate | None:
        detail = f"in float: {', '.join(in_float)}" if in_float else ""
        arguments = (base.content, ranges, in_float, io_dtype, four_bits)
        return trials.attempt(base.label + name, source, int8.quantize, *arguments, detail=detail)

    kernels = int8.kernels(base.content)
    # int8 kernels pad their input channels, so a convolution of grey or RGB pixels is slower than in float.
    stem = [layer for layer, kind, shape in kernels[:1] if kind == "CONV_2D" and shape[-1] < _FEW_CHANNELS]
    plain = [attempt("int8", whole, [])]
    if stem and len(kernels) > 1:
        plain.append(attempt("int8, first layer in float", whole, stem))
    if any_fits(plain):
        large = tuple(
            layer
            for layer, kind, shape in kernels
            if kind != "DEPTHWISE_CONV_2D" and math.prod(shape) >= _WORTH_FOUR_BITS
        )
        if large and (trials.settings.goal == "size" or trials.settings.max_size is not None):
            attempt("int8, 4-bit weights", whole, [], large)
        return True
    if rescue:
        attempt("int8, outliers clipped", calibration.clipped, [])
        name = "int8, sensitive layers in float"
        if found := trials.guarded(base.label + name, lambda: sensitive_layers(trials, base.content, whole)):
            attempt(name, whole, found)
    return False
