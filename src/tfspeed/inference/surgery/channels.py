"""Remove whole channels: `Conv2D(64) | Conv2D(64)` becomes `Conv2D(32) | Conv2D(32)`."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from tfspeed.inference.surgery.channel_groups import FIXED, group_channels, makes_channels
from tfspeed.inference.surgery.kernels import DEPTHWISE, kernel_of
from tfspeed.inference.surgery.network import Activation, LayerCall, Network, build, layers_named, read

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
    return (
        call is not None and type(call.operation) is keras.layers.BatchNormalization and call.operation.scale
    )


def _pruned(call: LayerCall, masks: Masks) -> LayerCall:
    if all(masks[value].all() for value in (*call.inputs, *call.outputs)):
        return call
    layer, kernel = call.operation, kernel_of(call.operation)
    reads, writes = masks[call.inputs[0]], masks[call.outputs[0]]
    if type(layer) is keras.layers.Reshape:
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
