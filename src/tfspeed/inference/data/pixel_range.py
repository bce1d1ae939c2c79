"""Infer the range of pixels that a model takes, from its first layers and from how it predicts labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.inference.data.examples import Examples, in_dtypes
from tfspeed.inference.data.pixels import PixelLikelihood, Pixels, Range, as_target, rescaled
from tfspeed.inference.scoring.metrics import are_probabilities, losses_of, name_of
from tfspeed.inference.settings import CannotCompress
from tfspeed.inference.source_model import SourceModel
from tfspeed.inference.surgery import network
from tfspeed.internals.keras import keras_models, model_graph

_CLEARLY, _LIKELY = 3, 1.5  # standard errors
_LEAST_GAIN = 0.1
_RULED_OUT = 1e-4  # a probability
_CALIBRATED = 0.15  # how far a model's mean confidence may lie from its accuracy
_VALUES, _LEAST_EXAMPLES, _MOST_EXAMPLES = 2**20, 8, 256
_LARGEST_SCALED = 4  # what white may become in a model that scales its own input
# In standard deviations and their logarithm. The usual ranges lie log(2), or 0.69, apart at least.
_NEAR, _FAR = 0.3, 0.6
_NORMALIZING = keras.layers.Normalization | keras.layers.BatchNormalization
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
            return PixelScaling(pixels, left[0], "that range predicts the labels best")
        if count >= len(data):
            break
    if data.y is None:
        why = "Its layers do not show the range, and the data has no labels"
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
    """Return those of the usual ranges that no other beats.

    Accuracy alone says little: a ReLU network that is fed 255 times too much keeps most of its answers, and
    only becomes certain of the wrong ones. The loss would mislead: that fault lowers it where none is wrong.
    """
    tried = {to: _scored(source, pixels.scaled(data.x, to), data, to) for to in pixels.ranges}
    found = {to: errors for to, errors in tried.items() if errors}
    return {to: own for to, own in found.items() if not any(other.beats(own) for other in found.values())}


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
    stacked = [(m.errors, m.baseline, m.confident_errors) for m in each]
    errors, baseline, confident_errors = np.mean(stacked, axis=0)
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
        errors = np.abs(output.reshape(label.shape) - label)
        baseline = np.abs(label - np.median(label, axis=0))
        confident_errors, is_calibrated = nothing, True
    else:
        return LabelErrors(nothing, nothing, nothing, True)
    unit = baseline.mean() or 1
    errors, baseline = _by_example(errors) / unit, _by_example(baseline) / unit
    return LabelErrors(errors, baseline, confident_errors, is_calibrated)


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


def range_by_layers(source: SourceModel, pixels: Pixels, x: Sequence[np.ndarray]) -> tuple[Range, str] | None:
    """Return the range that the first layers show, if any, with the evidence in words."""
    unchanged = pixels.ranges[0]
    if not source.is_keras:
        return None
    if not model_graph.functional(source.runnable):
        for layer in keras_models.all_layers(source.runnable):
            is_rescaling = isinstance(layer, keras.layers.Rescaling)
            if is_rescaling and np.abs(layer.scale).max() * pixels.white <= _LARGEST_SCALED:
                return unchanged, f"its layer {layer.name!r} scales them"
        return None
    graph = network.read(source.runnable)
    count = min(max(_VALUES // x[pixels.inputs[0]][0].size, _LEAST_EXAMPLES), _MOST_EXAMPLES)
    sample = [array[:count] for array in x]
    try:
        seen = {to: _layer_inputs(graph, pixels, pixels.scaled(sample, to)) for to in pixels.ranges}
    except (ValueError, TypeError, tf.errors.OpError):  # a layer may take only some values
        return None
    for layer in seen[unchanged]:
        if isinstance(layer, keras.layers.Embedding):
            return unchanged, f"its layer {layer.name!r} looks them up"
        if isinstance(layer, _NORMALIZING):
            (near, to), (far, _) = sorted((_distance(layer, seen[to][layer]), to) for to in seen)[:2]
            if near < _NEAR and far > _FAR:
                return to, f"the statistics in its layer {layer.name!r} show it"
    for layer, whole in list(seen[unchanged].items())[:1]:
        # A model that standardizes each image gives small values too, whatever its range.
        if np.abs(whole).max() <= _LARGEST_SCALED and whole.std() > 10 * seen[0, 1][layer].std():
            return unchanged, f"it scales them itself, before its layer {layer.name!r}"
    return None


def _layer_inputs(graph: network.Network, pixels: Pixels, x: Sequence[np.ndarray]) -> dict[Any, np.ndarray]:
    """Return the values that reach the first layers with weights, and the next such layers."""
    tensors = {graph.inputs[n]: tf.constant(x[n], tf.float32) for n in pixels.inputs}
    trained: set[network.Activation] = set()
    found: dict[Any, np.ndarray] = {}
    for call in graph.calls:
        if not call.inputs or not all(value in tensors for value in call.inputs):
            continue
        layer, is_late = call.operation, not trained.isdisjoint(call.inputs)
        has_weights = bool(getattr(layer, "weights", None)) or isinstance(layer, _NORMALIZING)
        if has_weights:
            found.setdefault(layer, np.asarray(tensors[call.inputs[0]], np.float32))
        if (has_weights and is_late) or isinstance(layer, keras.layers.Embedding):
            continue
        tensors.update(zip(call.outputs, network.inferred(call, tensors), strict=True))
        if has_weights or is_late:
            trained.update(call.outputs)
    return found


def _distance(layer: Any, values: np.ndarray) -> float:
    """Return how far the statistics of `values` lie from the layer's own, for most of its channels."""
    is_batch_norm = isinstance(layer, keras.layers.BatchNormalization)
    stored = (layer.moving_mean, layer.moving_variance) if is_batch_norm else (layer.mean, layer.variance)
    mean, variance = (np.asarray(each, np.float64).ravel() for each in stored)
    if not mean.any() and (variance == 1).all():  # as it was made, before any data
        return np.inf
    kept = {axis % values.ndim for axis in keras.tree.flatten(layer.axis) if axis is not None}
    others = tuple(axis for axis in range(values.ndim) if axis not in kept)
    found_mean, found = values.mean(others, np.float64).ravel(), values.std(others, np.float64).ravel()
    spread = np.sqrt(variance) + 1e-12
    gaps = np.abs(found_mean - mean) / spread + np.abs(np.log((found + 1e-12) / spread))
    return float(np.quantile(gaps, 0.75))
