"""Make up for removed channels without training, as in He et al.'s "Channel pruning".

Layer by layer, least squares finds the weights with which the channels that are left come closest to what the
whole layer gave. It needs a few hundred inputs and no labels.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.inference.surgery.channels import Masks, makes_channels
from tfspeed.inference.surgery.network import Activation, LayerCall, Network, applied, channels_last

_MOST_NUMBERS = 2**28
_MOST_UNKNOWNS = 4608
_ROWS_AN_UNKNOWN = 50
_RIDGE = 1e-2  # the pull towards the weights as they were, which decides where the data does not


def refitted(wide: Network, narrow: Network, masks: Masks, inputs: Sequence[np.ndarray]) -> Network:
    """Return `narrow`, which is `wide` cut down to the channels in `masks`, with new weights."""
    wide_values = dict(zip(wide.inputs, map(tf.constant, subsample(wide, inputs)), strict=True))
    narrow_values, calls, consumers = dict(wide_values), [], wide.consumers()
    unread = Counter({value: len(found) for value, found in consumers.items()})
    for whole, cut in zip(wide.calls, narrow.calls, strict=True):
        output = whole.outputs[0]
        if _can_refit(cut) and not masks[cut.inputs[0]].all():
            [target] = applied(replace(whole, changes={**whole.changes, "activation": "linear"}), wide_values)
            target = target.numpy()[..., masks[output]]
            # A branch can also make up for what its shortcut has lost.
            if (shortcut := _shortcut(whole, consumers[output])) in narrow_values:
                target += wide_values[shortcut].numpy()[..., masks[output]] - narrow_values[shortcut].numpy()
            cut = _solved(cut, narrow_values[cut.inputs[0]], target)
        calls.append(cut)
        wide_values.update(zip(whole.outputs, applied(whole, wide_values), strict=True))
        narrow_values.update(zip(cut.outputs, applied(cut, narrow_values), strict=True))
        for value in whole.inputs:
            unread[value] -= 1
            if not unread[value]:
                del wide_values[value], narrow_values[value]
    return narrow.with_calls(calls)


def subsample(network: Network, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return as many of the examples as all of the network's tensors can be held in memory for."""
    open_size = max(max(array.shape[1:], default=1) for array in inputs)
    shapes = (value.shape[1:] for call in network.calls for value in call.outputs)
    each = sum(math.prod(size or open_size for size in shape) for shape in shapes)
    return [array[: max(_MOST_NUMBERS // each, 2)] for array in inputs]


def _can_refit(call: LayerCall) -> bool:
    layer = call.operation
    if type(layer) not in (keras.layers.Dense, keras.layers.Conv2D):
        return False
    unknowns = math.prod(call.arrays()["kernel"].shape[:-1])
    return makes_channels(call) and channels_last(layer) and unknowns <= _MOST_UNKNOWNS


def _shortcut(call: LayerCall, consumers: Sequence[LayerCall | None]) -> Activation | None:
    [consumer, *others] = consumers or [None]
    if others or consumer is None or type(consumer.operation) is not keras.layers.Add:
        return None
    rest = [value for value in consumer.inputs if value != call.outputs[0]]
    is_plain = call.operation.activation is keras.activations.linear
    return rest[0] if is_plain and len(rest) == 1 and rest[0].shape == call.outputs[0].shape else None


def _solved(call: LayerCall, inputs: Any, target: np.ndarray) -> LayerCall:
    weights = call.arrays()
    shape = weights["kernel"].shape
    old = weights["kernel"].reshape(-1, shape[-1]).astype(np.float64)
    examples = math.ceil(_ROWS_AN_UNKNOWN * max(len(old), 200) / math.prod(target.shape[1:-1]))
    rows = _patches(call.operation, inputs[:examples]).reshape(-1, len(old))
    target = target[:examples].reshape(-1, shape[-1])
    row_mean, target_mean = rows.mean(axis=0), target.mean(axis=0)
    rows = rows - row_mean
    gram = (rows.T @ rows).astype(np.float64)
    ridge = _RIDGE * np.diag(gram).mean() * max(10 * len(old) / len(rows), 0.1) + 1e-12
    new = np.linalg.solve(gram + ridge * np.eye(len(old)), rows.T @ (target - target_mean) + ridge * old)
    solved = {"kernel": new.reshape(shape), "bias": target_mean - row_mean @ new}
    return replace(call, changes={**call.changes, "use_bias": True}, weights=solved)


def _patches(layer: Any, inputs: Any) -> np.ndarray:
    if type(layer) is keras.layers.Dense:
        return inputs.numpy()
    pairs = (layer.kernel_size, layer.strides, layer.dilation_rate)
    sizes, strides, rates = ([1, *pair, 1] for pair in pairs)
    return tf.image.extract_patches(inputs, sizes, strides, rates, layer.padding.upper()).numpy()
