"""Rank channels for pruning, on data and across all layers at once.

A channel's saliency is what its consumers could not rebuild from the others, as in Optimal Brain Surgeon,
weighted by how much the outputs depend on each consumer. The least saliency for cost saved goes first.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.inference.scoring.metrics import are_probabilities
from tfspeed.inference.surgery.channels import (
    FIXED,
    Masks,
    Numbers,
    group_channels,
    makes_channels,
    require_prunable,
)
from tfspeed.inference.surgery.network import DEPTHWISE, Activation, LayerCall, Network, applied, kernel_of
from tfspeed.inference.surgery.refitting import subsample

_EXAMPLES = 500
_DAMPING = 1e-3
# In multiply-adds of an ordinary convolution: fetching a weight, and one of a depthwise convolution.
_WEIGHT_COST, _DEPTHWISE_COST = 2, 4


@dataclass
class _ConsumerStatistics:
    """Holds the group numbers, inverse covariance and effects of one layer's input channels."""

    numbers: np.ndarray
    inverse: np.ndarray
    effects: np.ndarray  # of a unit of error in each channel, on each example's outputs

    @functools.cached_property
    def saliencies(self) -> np.ndarray:
        return np.square(self.effects).sum(axis=1) / np.maximum(np.diag(self.inverse), 1e-30)

    def drop(self, number: int) -> None:
        for row in np.flatnonzero(self.numbers == number):
            column = self.inverse[:, row] / self.inverse[row, row]
            self.effects -= np.outer(column, self.effects[row])
            self.inverse -= np.outer(column, self.inverse[row])
            vars(self).pop("saliencies", None)


def masks_by_cost(
    network: Network, inputs: Sequence[np.ndarray], shares: Sequence[float], by_size: bool
) -> Mapping[float, Masks]:
    """Return the channels that stay, for each share of the work or the weights that can be reached."""
    numbers = group_channels(network, ())
    require_prunable(network, numbers)
    sample = subsample(network, [array[:_EXAMPLES] for array in inputs])
    consumers, places = _measure_consumers(network, numbers, sample)
    calls = [call for call in network.calls if kernel_of(call.operation)]
    widths = {tuple(np.unique(numbers[call.outputs[0]])) for call in calls if makes_channels(call)}
    groups = [np.array(group) for group in sorted(widths) if group[-1] != FIXED]
    kept = np.ones(max(group.max() for group in groups) + 1, bool)
    costs = [_call_cost(call, places[call], by_size) for call in calls]

    def cost(staying: np.ndarray) -> float:
        total = 0.0
        for call, full in zip(calls, costs, strict=True):
            reads, writes = (staying[numbers[value]].mean() for value in (call.inputs[0], call.outputs[0]))
            total += full * writes * (reads if makes_channels(call) else 1)
        return total

    def least_salient(group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the group's remaining channels and their saliencies, the least first."""
        saliency = np.zeros(len(kept))
        for consumer in consumers:
            np.add.at(saliency, consumer.numbers, consumer.saliencies)
        last = [other[kept[other]][0] for other in groups if kept[other].sum() == 1]
        left = group[kept[group] & ~np.isin(group, [FIXED, *last])]
        left = left[np.argsort(saliency[left], kind="stable")]
        return left, saliency[left]

    total_cost, found, wanted = cost(kept), {}, sorted(shares)
    while wanted:
        now, options = cost(kept), []
        for place, group in enumerate(groups):
            left, saliencies = least_salient(group)
            count, after = min(_removal_count(int(kept[group].sum())), len(left)), kept.copy()
            after[left[:count]] = False
            if count:
                options.append((saliencies[:count].sum() / (now - cost(after)), place, count))
        if not options:
            break
        _, place, count = min(options)
        # One by one, since a channel is spare only while those that resemble it stay.
        for _ in range(count):
            for number in least_salient(groups[place])[0][:1]:
                kept[number] = False
                for consumer in consumers:
                    consumer.drop(number)
        while wanted and cost(kept) <= wanted[-1] * total_cost:
            found[wanted.pop()] = {value: kept[each] for value, each in numbers.items()}
    return found


def _removal_count(width: int) -> int:
    """Return how many channels go at once. Kernels work on 8 at a time, so fewer would save nothing."""
    multiple = max(8, 2 ** (width.bit_length() - 5))
    return 0 if width <= 8 else width % multiple or multiple


def _call_cost(call: LayerCall, places: int, by_size: bool) -> float:
    weights = sum(array.size for array in call.arrays().values())
    each = _DEPTHWISE_COST if kernel_of(call.operation) is DEPTHWISE else 1
    return weights if by_size else weights * (places * each + _WEIGHT_COST)


def _measure_consumers(
    network: Network, numbers: Numbers, inputs: Sequence[np.ndarray]
) -> tuple[list[_ConsumerStatistics], Mapping[LayerCall, int]]:
    tensors: dict[Activation, Any] = dict(zip(network.inputs, map(tf.constant, inputs), strict=True))
    calls = [call for call in network.calls if makes_channels(call) and numbers[call.inputs[0]].any()]
    copies = []  # a copy of its input for each consumer, so that each has a gradient of its own
    with tf.GradientTape() as tape:
        for call in network.calls:
            given = tensors
            if call in calls:
                copies.append(tf.identity(tensors[call.inputs[0]]))
                tape.watch(copies[-1])
                given = {**tensors, call.inputs[0]: copies[-1]}
            tensors.update(zip(call.outputs, applied(call, given), strict=True))
        outputs = [tensors[value] for value in keras.tree.flatten(network.outputs)]
        projection = sum(_projected(output) for output in outputs if output.dtype.is_floating)
    gradients = tape.gradient(projection, copies, unconnected_gradients="zero")
    consumers = [
        _statistics(numbers[call.inputs[0]], copy.numpy(), gradient.numpy())
        for call, copy, gradient in zip(calls, copies, gradients, strict=True)
    ]
    return consumers, {call: math.prod(tensors[call.outputs[0]].shape[1:-1]) for call in network.calls}


def _projected(output: Any) -> Any:
    """Project an output on random signs, so that one backward pass weighs all of its entries."""
    # The root of a probability gives Fisher's weighting.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], output.shape).astype(np.float32)
    if are_probabilities(output.numpy()):
        return tf.reduce_sum(signs * tf.sqrt(output + 1e-12))
    return tf.reduce_sum(signs * output) / (float(np.std(output)) * math.sqrt(signs[0].size) or 1)


def _statistics(numbers: np.ndarray, values: np.ndarray, gradient: np.ndarray) -> _ConsumerStatistics:
    # After Flatten the same channels come again for each place.
    period = next(n for n in range(1, len(numbers) + 1) if _repeats(numbers, n))
    values, gradient = (array.reshape(len(array), -1, period) for array in (values, gradient))
    values = values - values.mean(axis=(0, 1))
    rows = values.reshape(-1, period)
    covariance = (rows.T @ rows).astype(np.float64) / len(rows)
    spread = np.diag(covariance)
    inverse = np.linalg.inv(covariance + np.diag(_DAMPING * spread + 1e-6 * spread.mean() + 1e-12))
    # Of each channel, the part that the others do not predict, scaled to a variance of 1.
    unexplained = values @ (inverse / np.sqrt(np.diag(inverse))).astype(np.float32)
    effects = (gradient * unexplained).sum(axis=1).T.astype(np.float64)
    return _ConsumerStatistics(numbers[:period], inverse, effects)


def _repeats(numbers: np.ndarray, period: int) -> bool:
    return len(numbers) % period == 0 and bool((numbers.reshape(-1, period) == numbers[:period]).all())
