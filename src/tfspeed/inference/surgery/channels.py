"""Remove whole channels: `Conv2D(64) | Conv2D(64)` becomes `Conv2D(32) | Conv2D(32)`."""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import layers

from tfspeed.inference.surgery.network import (
    DEPTHWISE,
    Activation,
    LayerCall,
    Network,
    build,
    channels_last,
    kernel_of,
    layers_named,
    read,
)
from tfspeed.internals.keras import model_graph

FIXED = 0

_ELEMENTWISE = {
    *("celu", "elu", "exponential", "gelu", "hard_sigmoid", "hard_silu", "hard_tanh", "leaky_relu", "linear"),
    *("mish", "relu", "relu6", "selu", "sigmoid", "silu", "softplus", "softsign", "tanh"),
}
_SPATIAL = (
    *("AveragePooling", "Cropping", "GlobalAveragePooling", "GlobalMaxPooling", "MaxPooling"),
    *("SpatialDropout", "UpSampling", "ZeroPadding"),
)
_CHANNELWISE = {
    *(getattr(layers, f"{name}{rank}D") for name in _SPATIAL for rank in (1, 2, 3)),
    *(layers.Activation, layers.ELU, layers.LeakyReLU, layers.PReLU, layers.ReLU, layers.Identity),
    *(layers.AlphaDropout, layers.Dropout, layers.GaussianDropout, layers.GaussianNoise),
    *(layers.Add, layers.Average, layers.Maximum, layers.Minimum, layers.Multiply, layers.Subtract),
}
# For each channel of each tensor: the number of its group, and whether it stays.
Numbers = Mapping[Activation, np.ndarray]
Masks = Mapping[Activation, np.ndarray]


class NothingToPrune(ValueError):
    """Says that no layer of the model can lose channels."""


def prune_channels(model: Any, *, keep: float = 0.5, skip: Iterable[str] = ()) -> Any:
    """Return a new, narrower model, which needs fine-tuning.

    Each convolution and dense layer keeps about the share `keep` of its channels, unless it is named in
    `skip`, makes an output, or feeds a layer whose use of channels is not known.
    """
    if not 0 < keep <= 1:
        raise ValueError(f"keep is the share of channels that stay, above 0 and at most 1, not {keep}")
    network = read(model)
    return build(narrowed(network, kept_channels(network, keep, layers_named(model, skip))))


def narrowed(network: Network, masks: Masks) -> Network:
    return network.with_calls(_pruned(call, masks) for call in network.calls)


def kept_channels(network: Network, keep: float, skipped: Container[int] = ()) -> Masks:
    numbers = group_channels(network, skipped)
    made = [np.unique(numbers[call.outputs[0]]) for call in network.calls if makes_channels(call)]
    require_prunable(network, numbers)
    importance = _importance(network, numbers)
    kept, decided = np.zeros(len(importance), bool), np.zeros(len(importance), bool)
    kept[FIXED] = decided[FIXED] = True
    # Narrow layers choose first: a wide one that is tied to several of them must not empty one.
    for channels in sorted(made, key=len):
        undecided = channels[~decided[channels]]
        room = max(_width(len(channels), keep) - kept[channels].sum(), 0)
        kept[undecided[np.argsort(-importance[undecided], kind="stable")[:room]]] = True
        decided[channels] = True
    return {value: kept[found] for value, found in numbers.items()}


def require_prunable(network: Network, numbers: Numbers) -> None:
    if not any(numbers[call.outputs[0]].any() for call in network.calls if makes_channels(call)):
        raise NothingToPrune(
            f"no convolution or dense layer of {network.name!r} can lose channels: each is skipped, makes an "
            "output, or feeds a layer whose use of channels is not known"
        )


def _width(channels: int, keep: float) -> int:
    """Round the kept width to a multiple of 4 or 8, since a width in between costs as much as the next."""
    wanted = channels * keep
    multiple = 8 if wanted >= 32 else 4 if wanted >= 8 else 1
    return channels if keep == 1 else min(max(round(wanted / multiple) * multiple, 1), channels)


def _importance(network: Network, numbers: Numbers) -> np.ndarray:
    """Return how strongly each channel is written, times how strongly it is read."""
    written, used = np.zeros((2, max(found.max() for found in numbers.values()) + 1))
    consumers = network.consumers()

    def add(total: np.ndarray, value: Activation, weights: np.ndarray, axis: int) -> None:
        rows = np.moveaxis(weights, axis, 0).reshape(len(numbers[value]), -1).astype(np.float64)
        energy = np.square(rows).sum(axis=1)
        np.add.at(total, numbers[value], energy / (energy.mean() or 1))

    for call in network.calls:
        output, kernel = call.outputs[0], kernel_of(call.operation)
        if _has_gamma(call) and numbers[output].any():
            add(written, output, call.arrays()["gamma"], 0)
        elif kernel is not None and makes_channels(call):
            weights = call.arrays()[kernel.name]
            if numbers[call.inputs[0]].any():
                add(used, call.inputs[0], weights, kernel.reads)
            # BatchNorm undoes the size of a filter, and its own scale counts instead.
            if numbers[output].any() and not all(map(_has_gamma, consumers[output])):
                add(written, output, weights, kernel.writes[0])
    return written * used


def _has_gamma(call: LayerCall | None) -> bool:
    layer: Any = call and call.operation
    return type(layer) is layers.BatchNormalization and layer.scale


def _pruned(call: LayerCall, masks: Masks) -> LayerCall:
    if all(masks[value].all() for value in (*call.inputs, *call.outputs)):
        return call
    layer, kernel = call.operation, kernel_of(call.operation)
    reads, writes = masks[call.inputs[0]], masks[call.outputs[0]]
    if type(layer) is layers.Reshape:
        return replace(call, changes={"target_shape": (*layer.target_shape[:-1], int(writes.sum()))})
    if not getattr(layer, "weights", None):
        return call
    weights, changes = call.arrays(), dict(call.changes)
    for name, array in weights.items():
        if name == "depthwise_kernel" or (kernel is DEPTHWISE and name == kernel.name):
            weights[name] = array.compress(reads, axis=-2)
        elif kernel is not None and name == kernel.name:
            rows = np.repeat(reads, getattr(layer, "depth_multiplier", 1))
            weights[name] = array.compress(rows, axis=kernel.reads).compress(writes, axis=kernel.writes[0])
        elif array.shape[-1] == len(writes):
            weights[name] = array.compress(writes, axis=-1)
    if kernel is not None and kernel.width is not None:
        changes[kernel.width] = int(writes.sum())
    return replace(call, changes=changes, weights=weights)


def group_channels(network: Network, skipped: Container[int]) -> dict[Activation, np.ndarray]:
    """Number the channels of each tensor. Channels with the same number stay or go together.

    Layers that work channel by channel pass the numbers on, a residual sum ties its operands' numbers
    together, and a layer that is not known here ties all that it touches to FIXED.
    """
    parents = [FIXED]

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    def tie(these: np.ndarray, those: Any) -> None:
        for pair in np.broadcast(these, those):
            low, high = sorted(map(root, pair))
            parents[high] = low

    numbers = {value: _fixed(value) for value in network.inputs}
    shared = network.shared()
    for call in network.calls:
        given = [numbers[value] for value in call.inputs]
        usable = call not in shared and _has_known_channels(call)
        if usable and makes_channels(call):
            width = call.outputs[0].shape[-1] or 0
            made = np.arange(len(parents), len(parents) + width)
            parents.extend(made.tolist())
        elif usable and (passed := _propagated(call, given)):
            made = passed[0]
            for other in passed[1:]:
                tie(made, other)
        else:
            for operand in given:
                tie(operand, FIXED)
            numbers.update({value: _fixed(value) for value in call.outputs})
            continue
        numbers[call.outputs[0]] = made
        if id(call.operation) in skipped or not _has_elementwise_activation(call.operation):
            tie(made, FIXED)
    for value in keras.tree.flatten(network.outputs):
        tie(numbers[value], FIXED)
    roots = np.array([root(number) for number in range(len(parents))])
    return {value: roots[found] for value, found in numbers.items()}


def makes_channels(call: LayerCall) -> bool:
    return kernel_of(call.operation) not in (None, DEPTHWISE) and getattr(call.operation, "groups", 1) == 1


def _fixed(value: Activation) -> np.ndarray:
    return np.full(value.shape[-1] or 1 if value.shape else 1, FIXED)


def _has_known_channels(call: LayerCall) -> bool:
    known = all(len(value.shape) > 1 and value.shape[-1] for value in (*call.inputs, *call.outputs))
    return known and len(call.outputs) == 1 and channels_last(call.operation)


def _has_elementwise_activation(layer: Any) -> bool:
    activation = getattr(layer, "activation", None)
    return activation is None or any(activation is getattr(keras.activations, n, None) for n in _ELEMENTWISE)


def _propagated(call: LayerCall, given: list[np.ndarray]) -> list[np.ndarray]:
    """Return the output's numbers: several sets if they must be tied, and none for an unknown layer."""
    layer, kind, shape = call.operation, type(call.operation), call.outputs[0].shape
    if kernel_of(layer) is DEPTHWISE:
        return [np.repeat(given[0], layer.depth_multiplier)]
    if kind is layers.BatchNormalization:
        return given[:1] if layer.axis % len(shape) == len(shape) - 1 else []
    if kind is layers.Flatten and shape[-1]:
        return [np.tile(given[0], shape[-1] // len(given[0]))]
    if kind is layers.Reshape:
        return given if shape[-1] == len(given[0]) else []
    if kind is layers.Concatenate:
        return [np.concatenate(given)] if layer.axis % len(shape) == len(shape) - 1 else given
    if kind is layers.Rescaling:
        return given if np.ndim(layer.scale) == np.ndim(layer.offset) == 0 else []
    if (getattr(layer, "noise_shape", None) or [None])[-1] not in (None, 1):
        return []
    if kind in _CHANNELWISE or _is_operator(call):
        # An operand of one channel is broadcast, and no layer loses its last channel.
        return [operand for operand in given if len(operand) == shape[-1]]
    return []


def _is_operator(call: LayerCall) -> bool:
    kind = type(call.operation)
    constants = [leaf for leaf in keras.tree.flatten(call.arguments) if not isinstance(leaf, Activation)]
    return (
        kind.__module__.startswith("keras.")
        and kind.__name__ in model_graph.ELEMENTWISE_OPERATORS
        and all(math.prod(getattr(constant, "shape", ())) == 1 for constant in constants)
        and not any(isinstance(argument, list | tuple) for argument in call.arguments[0])
    )
