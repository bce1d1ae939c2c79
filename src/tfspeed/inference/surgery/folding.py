"""Fold BatchNorm into the layer before it: `conv | batch_norm` becomes one `conv` with a bias."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np

from tfspeed.inference.surgery.network import LayerCall, Network, build, channels_last, kernel_of, read


def fold_batch_norm(model: Any) -> Any:
    """Return a new model that predicts the same, without the BatchNormalization layers that can be folded.

    One is folded if it alone reads a convolution or dense layer that has no activation and is called once.
    """
    return build(folded(read(model)))


def folded(network: Network) -> Network:
    consumers, shared = network.consumers(), network.shared()
    calls, gone = [], set()
    for call in network.calls:
        if call in gone:
            continue
        after = consumers[call.outputs[0]]
        if call not in shared and len(after) == 1 and after[0] is not None and _can_fold(call, after[0]):
            gone.add(after[0])
            call = _fold(call, after[0])
        calls.append(call)
    return network.with_calls(calls)


def _can_fold(call: LayerCall, after: LayerCall) -> bool:
    layer, norm, rank = call.operation, after.operation, len(call.outputs[0].shape)
    return (
        kernel_of(layer) is not None
        and layer.activation in (None, keras.activations.linear)
        and type(norm) is keras.layers.BatchNormalization
        and norm.axis % rank == (rank - 1 if channels_last(layer) else 1)
        and not after.arguments[1].get("training")
    )


def _fold(call: LayerCall, norm: LayerCall) -> LayerCall:
    kernel = kernel_of(call.operation)
    assert kernel is not None
    weights = call.arrays()
    moments = {name: array.astype(np.float64) for name, array in norm.arrays().items()}
    scale = moments.get("gamma", 1.0) / np.sqrt(moments["moving_variance"] + norm.operation.epsilon)
    shape = [1] * weights[kernel.name].ndim
    for axis in kernel.writes:
        shape[axis] = weights[kernel.name].shape[axis]
    weights[kernel.name] = weights[kernel.name] * scale.reshape(shape)
    weights["bias"] = (weights.get("bias", 0.0) - moments["moving_mean"]) * scale + moments.get("beta", 0.0)
    # A constraint or a penalty was meant for the weights before they were scaled.
    keys = (key for key in call.operation.get_config() if key.endswith(("_constraint", "_regularizer")))
    changes = {**call.changes, **dict.fromkeys(keys), "use_bias": True}
    return replace(call, outputs=norm.outputs, changes=changes, weights=weights)
