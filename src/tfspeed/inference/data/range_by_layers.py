"""Tell the range of pixels that a model takes from its first layers."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.inference.data.pixels import Pixels, Range
from tfspeed.inference.source_model import SourceModel
from tfspeed.inference.surgery import network
from tfspeed.internals.keras import keras_models, model_graph

_VALUES, _LEAST_EXAMPLES, _MOST_EXAMPLES = 2**20, 8, 256
_LARGEST_SCALED = 4  # what white may become in a model that scales its own input
# In standard deviations and their logarithm. The usual ranges lie log(2), or 0.69, apart at least.
_NEAR, _FAR = 0.3, 0.6
_NORMALIZING = keras.layers.Normalization | keras.layers.BatchNormalization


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
