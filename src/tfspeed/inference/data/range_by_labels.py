"""Rule out ranges of pixels by how well the model then predicts the labels.

Accuracy alone says little: a ReLU network that is fed 255 times too much keeps most of its answers. It does
become certain of the wrong ones. The loss would mislead, since the same fault lowers it where none is wrong.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.inference.data.examples import Examples, in_dtypes
from tfspeed.inference.data.pixels import Pixels, Range, as_target, rescaled
from tfspeed.inference.scoring.measures import are_probabilities, losses_of, name_of
from tfspeed.inference.sources import SourceModel

_CLEARLY, _LIKELY = 3, 1.5  # standard errors
_LEAST_GAIN = 0.1
_RULED_OUT = 1e-4  # a probability
_CALIBRATED = 0.15  # how far a model's mean confidence may lie from its accuracy


@dataclass(frozen=True)
class Marks:
    """Each array has one number an example."""

    errors: np.ndarray  # in units of the mean error of the best constant answer
    guess: np.ndarray  # the errors of that answer
    blunders: np.ndarray  # where the true class was ruled out
    is_calibrated: bool

    def beats(self, other: "Marks") -> bool:
        is_soberer = self.is_calibrated and not _is_lower(other.errors, self.errors)
        return _is_lower(self.errors, self.guess) and (
            _is_lower(self.errors, other.errors) or (is_soberer and _is_lower(self.blunders, other.blunders))
        )


def ranges_left(source: SourceModel, pixels: Pixels, data: Examples) -> dict[Range, Marks]:
    """Of the usual ranges, those that no other beats."""
    tried = {to: _scored(source, pixels.scaled(data.x, to), data, to) for to in pixels.ranges}
    found = {to: marks for to, marks in tried.items() if marks}
    return {to: marks for to, marks in found.items() if not any(each.beats(marks) for each in found.values())}


def centring_does_better(source: SourceModel, pixels: Pixels, data: Examples, best: Marks) -> bool:
    """Whether the best of the usual ranges is only the nearest to another scaling."""
    for centre in (_centred, _standardized, _around_zero):
        inputs = [centre(array, pixels) if n in pixels.inputs else array for n, array in enumerate(data.x)]
        rival = _scored(source, inputs, data, None)
        if rival and _is_lower(rival.errors, best.errors, _LIKELY, least_gain=0):
            return True
    return False


def _scored(
    source: SourceModel, inputs: Sequence[np.ndarray], data: Examples, to: Range | None
) -> Marks | None:
    """None if the model cannot take these inputs."""
    try:
        outputs = source.predict(in_dtypes(inputs, source.inputs, is_images=False))
    except tf.errors.OpError:
        return None
    if not all(np.isfinite(output).all() for output in outputs):
        return None
    targets = [as_target(label, output, to) for label, output in zip(data.y or (), outputs, strict=True)]
    each = list(map(_marks, targets, outputs, losses_of(source)))
    errors, guess, blunders = np.mean([(m.errors, m.guess, m.blunders) for m in each], axis=0)
    return Marks(errors, guess, blunders, all(m.is_calibrated for m in each))


def _centred(array: np.ndarray, pixels: Pixels) -> np.ndarray:
    return array - array.mean(_across_channels(array), np.float32)


def _standardized(array: np.ndarray, pixels: Pixels) -> np.ndarray:
    return _centred(array, pixels) / np.maximum(array.std(_across_channels(array), np.float32), 1)


def _around_zero(array: np.ndarray, pixels: Pixels) -> np.ndarray:
    return rescaled(array, (-0.5, 0.5), pixels.white)


def _across_channels(array: np.ndarray) -> tuple[int, ...] | None:
    return (0, 1, 2) if array.ndim == 4 else None


def _is_lower(
    ours: np.ndarray, theirs: np.ndarray, standard_errors: float = _CLEARLY, least_gain: float = _LEAST_GAIN
) -> bool:
    gains = theirs - ours
    return gains.mean() > max(standard_errors * gains.std() / len(gains) ** 0.5, least_gain * theirs.mean())


def _marks(label: np.ndarray, output: np.ndarray, loss: Any) -> Marks:
    label, nothing = label.astype(np.float64), np.zeros(len(label))
    if classified := _as_classes(label, output, loss):
        classes, chances = classified
        names, counts = np.unique(classes, return_counts=True)
        errors, guess = chances.argmax(-1) != classes, classes != names[counts.argmax()]
        of_truth = (chances * (classes[..., None] == np.arange(chances.shape[-1]))).sum(-1)
        blunders = _by_example(of_truth < _RULED_OUT)
        is_calibrated = abs(chances.max(-1).mean() - (1 - errors.mean())) < _CALIBRATED
    elif label.size == output.size:
        errors, guess = np.abs(output.reshape(label.shape) - label), np.abs(label - np.median(label, axis=0))
        blunders, is_calibrated = nothing, True
    else:
        return Marks(nothing, nothing, nothing, True)
    unit = guess.mean() or 1
    return Marks(_by_example(errors) / unit, _by_example(guess) / unit, blunders, is_calibrated)


def _as_classes(label: np.ndarray, output: np.ndarray, loss: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The true classes, and the probability of each class along the last axis. None for a regression."""
    if output.dtype.kind != "f":
        return None
    output = output.astype(np.float32)
    if output.ndim > 1 and output.shape[-1] > 1:
        is_spread = are_probabilities(output)
        chances = output if is_spread else tf.nn.softmax(output).numpy()
        if label.size * output.shape[-1] == output.size:
            return label.reshape(output.shape[:-1]), chances
        if label.shape == output.shape and (is_spread or "categorical" in name_of(loss)):
            return label.argmax(-1), chances
    if label.size != output.size or not np.isin(label, (0, 1)).all():
        return None
    is_logit = getattr(loss, "from_logits", False) or output.min() < 0 or output.max() > 1
    chance = tf.sigmoid(output).numpy() if is_logit else output
    return label.reshape(output.shape), np.stack([1 - chance, chance], axis=-1)


def _by_example(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).mean(axis=1)
