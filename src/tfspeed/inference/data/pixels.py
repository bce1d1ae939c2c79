"""Find the arrays that hold pixels, and scale them to the range that a model takes."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Range = tuple[float, float]  # what black and white become

WHITE = 255
_WIDE_ENOUGH = 64  # values an example, for a flattened image
_LEAST_IN_A_TARGET = 16
_BRIGHT, _DIM = 127, 31


class PixelLikelihood(enum.IntEnum):
    """Says how surely an array holds pixels that have not been scaled yet."""

    NONE = 0
    IF_TOLD = 1  # bytes that are all 0 or 1
    POSSIBLE = 2  # floats or wide integers, within the range of pixels
    FLAT = 3
    IMAGE = 4


@dataclass(frozen=True)
class Pixels:
    """Says which of a model's inputs hold raw pixels."""

    inputs: tuple[int, ...]  # their places among the model's inputs
    likelihood: PixelLikelihood
    white: int

    @property
    def ranges(self) -> tuple[Range, ...]:
        """Return the ranges that models are usually trained on. The first changes nothing."""
        return (0, self.white), (0, 1), (-1, 1)

    def scaled(self, arrays: Sequence[np.ndarray], to: Range) -> list[np.ndarray]:
        return [rescaled(a, to, self.white) if n in self.inputs else a for n, a in enumerate(arrays)]


def pixels_in(arrays: Sequence[np.ndarray], is_images: bool) -> Pixels | None:
    """Find the arrays that hold pixels. Only the likeliest count, so columns beside an image do not."""
    found = [_likelihood(array, is_images) for array in arrays]
    if not max(found):
        return None
    inputs = tuple(number for number, each in enumerate(found) if each == max(found))
    return Pixels(inputs, max(found), max(_white(arrays[number]) for number in inputs))


def rescaled(pixels: np.ndarray, to: Range, white: int) -> np.ndarray:
    low, high = to
    return pixels.astype(np.float32) * np.float32((high - low) / white) + np.float32(low)


def as_target(label: np.ndarray, output: np.ndarray, input_range: Range | None) -> np.ndarray:
    """Scale a target image as the input is, unless the first examples' `output` has another scale."""
    pixels = pixels_in([label], is_images=False)
    is_picture = label[0].size == output[0].size >= _LEAST_IN_A_TARGET and output.dtype.kind == "f"
    if pixels is None or not is_picture or pixels.likelihood == PixelLikelihood.IF_TOLD:
        return label
    if input_range is None and (pixels.likelihood == PixelLikelihood.POSSIBLE or label.max() <= _DIM):
        return label
    first = label[: len(output)].reshape(output.shape)
    usual = input_range or pixels.ranges[0]
    errors = {to: np.abs(rescaled(first, to, pixels.white) - output).mean() for to in (usual, *pixels.ranges)}
    nearest = min(errors, key=errors.__getitem__)
    return rescaled(label, nearest if errors[nearest] < errors[usual] / 2 else usual, pixels.white)


def _likelihood(array: np.ndarray, is_images: bool) -> PixelLikelihood:
    is_image = array.ndim > 2
    sure = PixelLikelihood.IMAGE if is_image else PixelLikelihood.FLAT
    if is_images and is_image:
        return sure
    if array.dtype == np.uint8:
        return sure if array.max() > 1 else PixelLikelihood.IF_TOLD
    is_large = is_image or array[0].size >= _WIDE_ENOUGH
    if not is_large or array.min() < 0 or not _DIM < array.max() <= _white(array):
        return PixelLikelihood.NONE
    return sure if array.dtype.kind in "iu" and array.max() > _BRIGHT else PixelLikelihood.POSSIBLE


def _white(array: np.ndarray) -> int:
    return 2**16 - 1 if array.dtype == np.uint16 and array.ndim > 2 and array.max() > WHITE else WHITE
