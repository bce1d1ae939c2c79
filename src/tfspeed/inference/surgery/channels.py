"""Remove whole channels: `Conv2D(64) | Conv2D(64)` becomes `Conv2D(32) | Conv2D(32)`."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from tfspeed.inference.surgery.channel_ties import FIXED, makes_channels, tie_channels
from tfspeed.inference.surgery.kernels import DEPTHWISE, kernel_of
from tfspeed.inference.surgery.network import Activation, LayerCall, Network, build, layers_named, read

# Both have an entry for each channel of each tensor.
Numbers = Mapping[Activation, np.ndarray]
Masks = Mapping[Activation, np.ndarray]


class NothingToPrune(ValueError):
    pass


def prune_channels(model: Any, *, keep: float = 0.5, skip: Iterable[str] = ()) -> Any:
    """A new, narrower model, which needs fine-tuning.

    Each convolution and dense layer keeps about the share `keep` of its channels, unless it is named in
    `skip`, makes an output, or feeds a layer whose use of channels is not known.
    """
    if not 0 < keep <= 1:
        raise ValueError(f"keep is the share of channels that stay, above 0 and at most 1, not {keep}")
    network = read(model)
    return build(narrowed(network, kept_channels(network, keep, layers_named(model, skip))))


def narrowed(network: Network, masks: Masks) -> Network:
    return network.with_steps(_cut(step, masks) for step in network.steps)


def kept_channels(network: Network, keep: float, skipped: Container[int] = ()) -> Masks:
    numbers = tie_channels(network, skipped)
    made = [np.unique(numbers[step.outputs[0]]) for step in network.steps if makes_channels(step)]
    require_prunable(network, numbers)
    worth = _worth(network, numbers)
    kept, decided = np.zeros(len(worth), bool), np.zeros(len(worth), bool)
    kept[FIXED] = decided[FIXED] = True
    # Narrow layers choose first: a wide one that is tied to several of them must not empty one.
    for channels in sorted(made, key=len):
        undecided = channels[~decided[channels]]
        room = max(_width(len(channels), keep) - kept[channels].sum(), 0)
        kept[undecided[np.argsort(-worth[undecided], kind="stable")[:room]]] = True
        decided[channels] = True
    return {value: kept[found] for value, found in numbers.items()}


def require_prunable(network: Network, numbers: Numbers) -> None:
    if not any(numbers[step.outputs[0]].any() for step in network.steps if makes_channels(step)):
        raise NothingToPrune(
            f"no convolution or dense layer of {network.name!r} can lose channels: each is skipped, makes an "
            "output, or feeds a layer whose use of channels is not known"
        )


def _width(channels: int, keep: float) -> int:
    """Kernels work on 4 or 8 channels at a time, so a width in between costs as much as the next."""
    wanted = channels * keep
    multiple = 8 if wanted >= 32 else 4 if wanted >= 8 else 1
    return channels if keep == 1 else min(max(round(wanted / multiple) * multiple, 1), channels)


def _worth(network: Network, numbers: Numbers) -> np.ndarray:
    """How strongly each channel is written, times how strongly it is read."""
    written, used = np.zeros((2, max(found.max() for found in numbers.values()) + 1))
    readers = network.readers()

    def add(total: np.ndarray, value: Activation, weights: np.ndarray, axis: int) -> None:
        rows = np.moveaxis(weights, axis, 0).reshape(len(numbers[value]), -1).astype(np.float64)
        energy = np.square(rows).sum(axis=1)
        np.add.at(total, numbers[value], energy / (energy.mean() or 1))

    for step in network.steps:
        output, kernel = step.outputs[0], kernel_of(step.operation)
        if _has_gamma(step) and numbers[output].any():
            add(written, output, step.arrays()["gamma"], 0)
        elif kernel is not None and makes_channels(step):
            weights = step.arrays()[kernel.name]
            if numbers[step.inputs[0]].any():
                add(used, step.inputs[0], weights, kernel.reads)
            # BatchNorm undoes the size of a filter, and its own scale counts instead.
            if numbers[output].any() and not all(map(_has_gamma, readers[output])):
                add(written, output, weights, kernel.writes[0])
    return written * used


def _has_gamma(step: LayerCall | None) -> bool:
    return (
        step is not None and type(step.operation) is keras.layers.BatchNormalization and step.operation.scale
    )


def _cut(step: LayerCall, masks: Masks) -> LayerCall:
    if all(masks[value].all() for value in (*step.inputs, *step.outputs)):
        return step
    layer, kernel = step.operation, kernel_of(step.operation)
    reads, writes = masks[step.inputs[0]], masks[step.outputs[0]]
    if type(layer) is keras.layers.Reshape:
        return replace(step, changes={"target_shape": (*layer.target_shape[:-1], int(writes.sum()))})
    if not getattr(layer, "weights", None):
        return step
    weights, changes = step.arrays(), dict(step.changes)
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
    return replace(step, changes=changes, weights=weights)
