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
from tfspeed.inference.scoring.metrics import are_probabilities, losses_of, name_of
from tfspeed.inference.source_model import SourceModel

_CLEARLY, _LIKELY = 3, 1.5  # standard errors
_LEAST_GAIN = 0.1
_RULED_OUT = 1e-4  # a probability
_CALIBRATED = 0.15  # how far a model's mean confidence may lie from its accuracy


@dataclass(frozen=True)
class LabelErrors:
    """Holds a model's error on each example, under one range of pixels."""

    errors: np.ndarray  # in units of the mean error of the best constant answer
    baseline: np.ndarray  # the errors of that answer
    confident_errors: np.ndarray  # where the true class was ruled out
    is_calibrated: bool

    def beats(self, other: "LabelErrors") -> bool:
        is_no_worse = self.is_calibrated and not _is_lower(other.errors, self.errors)
        return _is_lower(self.errors, self.baseline) and (
            _is_lower(self.errors, other.errors)
            or (is_no_worse and _is_lower(self.confident_errors, other.confident_errors))
        )


def plausible_ranges(source: SourceModel, pixels: Pixels, data: Examples) -> dict[Range, LabelErrors]:
    """Return those of the usual ranges that no other beats."""
    tried = {to: _scored(source, pixels.scaled(data.x, to), data, to) for to in pixels.ranges}
    found = {to: errors for to, errors in tried.items() if errors}
    return {
        to: errors for to, errors in found.items() if not any(each.beats(errors) for each in found.values())
    }


def centring_does_better(source: SourceModel, pixels: Pixels, data: Examples, best: LabelErrors) -> bool:
    """Return whether centred or standardized pixels beat the best of the usual ranges."""
    for centre in (_centred, _standardized, lambda array: rescaled(array, (-0.5, 0.5), pixels.white)):
        inputs = [centre(array) if n in pixels.inputs else array for n, array in enumerate(data.x)]
        found = _scored(source, inputs, data, None)
        if found and _is_lower(found.errors, best.errors, _LIKELY, least_gain=0):
            return True
    return False


def _scored(
    source: SourceModel, inputs: Sequence[np.ndarray], data: Examples, to: Range | None
) -> LabelErrors | None:
    """Return the model's errors on these inputs, or None if it cannot take them."""
    try:
        outputs = source.predict(in_dtypes(inputs, source.inputs, is_images=False))
    except tf.errors.OpError:
        return None
    if not all(np.isfinite(output).all() for output in outputs):
        return None
    targets = [as_target(label, output, to) for label, output in zip(data.y or (), outputs, strict=True)]
    each = list(map(_label_errors, targets, outputs, losses_of(source)))
    errors, baseline, confident_errors = np.mean(
        [(m.errors, m.baseline, m.confident_errors) for m in each], axis=0
    )
    return LabelErrors(errors, baseline, confident_errors, all(m.is_calibrated for m in each))


def _centred(array: np.ndarray) -> np.ndarray:
    return array - array.mean(_across_channels(array), np.float32)


def _standardized(array: np.ndarray) -> np.ndarray:
    return _centred(array) / np.maximum(array.std(_across_channels(array), np.float32), 1)


def _across_channels(array: np.ndarray) -> tuple[int, ...] | None:
    return (0, 1, 2) if array.ndim == 4 else None


def _is_lower(
    ours: np.ndarray, theirs: np.ndarray, standard_errors: float = _CLEARLY, least_gain: float = _LEAST_GAIN
) -> bool:
    gains = theirs - ours
    return gains.mean() > max(standard_errors * gains.std() / len(gains) ** 0.5, least_gain * theirs.mean())


def _label_errors(label: np.ndarray, output: np.ndarray, loss: Any) -> LabelErrors:
    label, nothing = label.astype(np.float64), np.zeros(len(label))
    if classified := _as_classes(label, output, loss):
        classes, probabilities = classified
        names, counts = np.unique(classes, return_counts=True)
        errors, baseline = probabilities.argmax(-1) != classes, classes != names[counts.argmax()]
        of_truth = (probabilities * (classes[..., None] == np.arange(probabilities.shape[-1]))).sum(-1)
        confident_errors = _by_example(of_truth < _RULED_OUT)
        is_calibrated = abs(probabilities.max(-1).mean() - (1 - errors.mean())) < _CALIBRATED
    elif label.size == output.size:
        errors, baseline = (
            np.abs(output.reshape(label.shape) - label),
            np.abs(label - np.median(label, axis=0)),
        )
        confident_errors, is_calibrated = nothing, True
    else:
        return LabelErrors(nothing, nothing, nothing, True)
    unit = baseline.mean() or 1
    return LabelErrors(
        _by_example(errors) / unit, _by_example(baseline) / unit, confident_errors, is_calibrated
    )


def _as_classes(label: np.ndarray, output: np.ndarray, loss: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the true classes and the predicted probabilities, or None for a regression."""
    if output.dtype.kind != "f":
        return None
    output = output.astype(np.float32)
    if output.ndim > 1 and output.shape[-1] > 1:
        is_distribution = are_probabilities(output)
        probabilities = output if is_distribution else tf.nn.softmax(output).numpy()
        if label.size * output.shape[-1] == output.size:
            return label.reshape(output.shape[:-1]), probabilities
        if label.shape == output.shape and (is_distribution or "categorical" in name_of(loss)):
            return label.argmax(-1), probabilities
    if label.size != output.size or not np.isin(label, (0, 1)).all():
        return None
    is_logit = getattr(loss, "from_logits", False) or output.min() < 0 or output.max() > 1
    probability = tf.sigmoid(output).numpy() if is_logit else output
    return label.reshape(output.shape), np.stack([1 - probability, probability], axis=-1)


def _by_example(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).mean(axis=1)
