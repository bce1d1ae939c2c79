"""Infer the range of pixels that a model takes, where the user has not given it."""

from dataclasses import dataclass

from tfspeed.inference.data.examples import Examples
from tfspeed.inference.data.pixels import PixelLikelihood, Pixels, Range
from tfspeed.inference.data.range_by_labels import centring_does_better, plausible_ranges
from tfspeed.inference.data.range_by_layers import range_by_layers
from tfspeed.inference.errors import CannotCompress
from tfspeed.inference.source_model import SourceModel

_SAMPLES = (256, 2048)  # examples. The second is used only where the first leaves a doubt


@dataclass(frozen=True)
class PixelScaling:
    pixels: Pixels
    to: Range
    evidence: str = ""  # empty where the user gave the range


def infer_scaling(source: SourceModel, pixels: Pixels, data: Examples) -> PixelScaling | None:
    """Return how to scale the pixels, or None if the values may be fed as they are. Raise if in doubt."""
    is_float = all(source.inputs[number].dtype.is_floating for number in pixels.inputs)
    if not is_float or pixels.likelihood == PixelLikelihood.IF_TOLD:
        return None
    by_layers = range_by_layers(source, pixels, data.x)
    for count in _SAMPLES:
        errors = plausible_ranges(source, pixels, data[:count]) if data.y else {}
        left = list(errors or pixels.ranges)
        if by_layers and by_layers[0] in left:
            left = [by_layers[0]]
        if pixels.likelihood == PixelLikelihood.POSSIBLE and pixels.ranges[0] in left:
            return None
        if by_layers and by_layers[0] in left:
            return PixelScaling(pixels, *by_layers)
        if len(left) == 1 and not centring_does_better(source, pixels, data[:count], errors[left[0]]):
            return PixelScaling(pixels, left[0], "it predicts the labels best so")
        if count >= len(data):
            break
    if data.y is None:
        why = "Its layers do not show it, and the data has no labels"
    elif len(left) == 1:
        why = "The labels suggest centred or standardized pixels"
    else:
        why = f"The labels do not tell {' from '.join(f'{low:g},{high:g}' for low, high in left)}"
    raise CannotCompress(
        f"the data holds pixels from 0 to {pixels.white}, and {source.name} takes floats, in a range that "
        f"cannot be told. {why}. Give the range that it was trained on: --pixel-range 0,1 for "
        f"x / {pixels.white}, --pixel-range 0,{pixels.white} for pixels as they are, or in Python "
        "pixel_range=(0, 1). For any other scaling, give the data already scaled"
    )
