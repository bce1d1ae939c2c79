"""Which channels to give up first, judged on data, across all layers at once.

A channel's harm is what its readers could not rebuild from the other channels, as in Optimal Brain Surgeon,
weighted by how much the model's outputs feel each reader. Channels go in the order of harm for cost saved.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.inference.scoring.measures import are_probabilities
from tfspeed.inference.surgery.channel_ties import FIXED, makes_channels, tie_channels
from tfspeed.inference.surgery.channels import Masks, require_prunable
from tfspeed.inference.surgery.kernels import DEPTHWISE, kernel_of
from tfspeed.inference.surgery.network import Activation, LayerCall, Network, applied
from tfspeed.inference.surgery.refitting import affordable

_EXAMPLES = 500
_DAMPING = 1e-3
# In multiply-adds of an ordinary convolution: fetching a weight, and one of a depthwise convolution.
_WEIGHT_COST, _DEPTHWISE_COST = 2, 4


@dataclass
class _Reader:
    """A layer's input channels: their numbers, the inverse of their covariance, and what they do."""

    numbers: np.ndarray
    inverse: np.ndarray
    effects: np.ndarray  # of a unit of error in each channel, on each example's outputs

    @functools.cached_property
    def harms(self) -> np.ndarray:
        return np.square(self.effects).sum(axis=1) / np.maximum(np.diag(self.inverse), 1e-30)

    def drop(self, number: int) -> None:
        for row in np.flatnonzero(self.numbers == number):
            column = self.inverse[:, row] / self.inverse[row, row]
            self.effects -= np.outer(column, self.effects[row])
            self.inverse -= np.outer(column, self.inverse[row])
            vars(self).pop("harms", None)


def masks_by_cost(
    network: Network, inputs: Sequence[np.ndarray], shares: Sequence[float], by_size: bool
) -> Mapping[float, Masks]:
    """For each share of the model's work, or of its weights, that can be reached: the channels that stay."""
    numbers = tie_channels(network, ())
    require_prunable(network, numbers)
    readers, places = _readers(network, numbers, affordable(network, [array[:_EXAMPLES] for array in inputs]))
    steps = [step for step in network.steps if kernel_of(step.operation)]
    widths = {tuple(np.unique(numbers[step.outputs[0]])) for step in steps if makes_channels(step)}
    groups = [np.array(group) for group in sorted(widths) if group[-1] != FIXED]
    kept = np.ones(max(group.max() for group in groups) + 1, bool)
    prices = [_price(step, places[step], by_size) for step in steps]

    def cost(staying: np.ndarray) -> float:
        total = 0.0
        for step, price in zip(steps, prices, strict=True):
            reads, writes = (staying[numbers[value]].mean() for value in (step.inputs[0], step.outputs[0]))
            total += price * writes * (reads if makes_channels(step) else 1)
        return total

    def least_missed(group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The group's remaining channels and their harms, the least first."""
        harm = np.zeros(len(kept))
        for reader in readers:
            np.add.at(harm, reader.numbers, reader.harms)
        last = [other[kept[other]][0] for other in groups if kept[other].sum() == 1]
        left = group[kept[group] & ~np.isin(group, [FIXED, *last])]
        left = left[np.argsort(harm[left], kind="stable")]
        return left, harm[left]

    whole, found, wanted = cost(kept), {}, sorted(shares)
    while wanted:
        now, options = cost(kept), []
        for place, group in enumerate(groups):
            left, harms = least_missed(group)
            count, after = min(_bite(int(kept[group].sum())), len(left)), kept.copy()
            after[left[:count]] = False
            if count:
                options.append((harms[:count].sum() / (now - cost(after)), place, count))
        if not options:
            break
        _, place, count = min(options)
        # One by one, since a channel is spare only while those that resemble it stay.
        for _ in range(count):
            for number in least_missed(groups[place])[0][:1]:
                kept[number] = False
                for reader in readers:
                    reader.drop(number)
        while wanted and cost(kept) <= wanted[-1] * whole:
            found[wanted.pop()] = {value: kept[each] for value, each in numbers.items()}
    return found


def _bite(width: int) -> int:
    """How many channels go at once. Kernels work on 8 at a time, so a width in between saves nothing."""
    multiple = max(8, 2 ** (width.bit_length() - 5))
    return 0 if width <= 8 else width % multiple or multiple


def _price(step: LayerCall, places: int, by_size: bool) -> float:
    weights = sum(array.size for array in step.arrays().values())
    each = _DEPTHWISE_COST if kernel_of(step.operation) is DEPTHWISE else 1
    return weights if by_size else weights * (places * each + _WEIGHT_COST)


def _readers(
    network: Network, numbers: Masks, inputs: Sequence[np.ndarray]
) -> tuple[list[_Reader], Mapping[LayerCall, int]]:
    tensors: dict[Activation, Any] = dict(zip(network.inputs, map(tf.constant, inputs), strict=True))
    steps = [step for step in network.steps if makes_channels(step) and numbers[step.inputs[0]].any()]
    taps = []  # a copy of its input for each reader, so that each has a gradient of its own
    with tf.GradientTape() as tape:
        for step in network.steps:
            given = tensors
            if step in steps:
                taps.append(tf.identity(tensors[step.inputs[0]]))
                tape.watch(taps[-1])
                given = {**tensors, step.inputs[0]: taps[-1]}
            tensors.update(zip(step.outputs, applied(step, given), strict=True))
        outputs = [tensors[value] for value in keras.tree.flatten(network.outputs)]
        felt = sum(_projected(output) for output in outputs if output.dtype.is_floating)
    gradients = tape.gradient(felt, taps, unconnected_gradients="zero")
    readers = [
        _reader(numbers[step.inputs[0]], tap.numpy(), gradient.numpy())
        for step, tap, gradient in zip(steps, taps, gradients, strict=True)
    ]
    return readers, {step: math.prod(tensors[step.outputs[0]].shape[1:-1]) for step in network.steps}


def _projected(output: Any) -> Any:
    """On random signs, so that one backward pass weighs every output. The root gives Fisher's weighting."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], output.shape).astype(np.float32)
    if are_probabilities(output.numpy()):
        return tf.reduce_sum(signs * tf.sqrt(output + 1e-12))
    return tf.reduce_sum(signs * output) / (float(np.std(output)) * math.sqrt(signs[0].size) or 1)


def _reader(numbers: np.ndarray, values: np.ndarray, gradient: np.ndarray) -> _Reader:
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
    return _Reader(numbers[:period], inverse, (gradient * unexplained).sum(axis=1).T.astype(np.float64))


def _repeats(numbers: np.ndarray, period: int) -> bool:
    return len(numbers) % period == 0 and bool((numbers.reshape(-1, period) == numbers[:period]).all())
