"""Find the channels of a network that can only be removed together.

Each place on the last axis of each tensor gets a number. Layers that work channel by channel pass the numbers
on, a residual sum ties its operands' numbers together, and a layer that is not known here ties all that it
touches to FIXED.
"""

import math
from collections.abc import Container
from typing import Any

import keras
import numpy as np
from keras import layers

from tfspeed.inference.surgery.kernels import DEPTHWISE, channels_last, kernel_of
from tfspeed.inference.surgery.network import Activation, LayerCall, Network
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


def group_channels(network: Network, skipped: Container[int]) -> dict[Activation, np.ndarray]:
    """Number the channels of each tensor. Channels with the same number stay or go together."""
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
