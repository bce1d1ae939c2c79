"""Train with int8's rounding: `conv | batch_norm | relu` becomes `rounded(conv) | relu | round`."""

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

import keras
from keras import layers

from tfspeed.inference.surgery.fake_quantization import RoundedActivation, RoundedKernel
from tfspeed.inference.surgery.folding import folded
from tfspeed.inference.surgery.network import (
    Activation,
    LayerCall,
    Network,
    build,
    copy_of,
    in_float32,
    kernel_of,
    layers_named,
    read,
)
from tfspeed.internals.keras import keras_models

_FUSED = (keras.activations.relu, keras.activations.relu6)
_LOOK_UPS = (layers.Embedding, layers.CategoryEncoding, layers.IntegerLookup, layers.Hashing)
# In int8 these hand on their input's levels, so nothing is rounded again.
_DATA_MOVEMENT = (
    *(layers.Dropout, layers.Flatten, layers.Identity, layers.Permute, layers.Reshape),
    *(layers.Cropping1D, layers.MaxPooling1D, layers.ZeroPadding1D),
    *(layers.Cropping2D, layers.MaxPooling2D, layers.ZeroPadding2D),
)


def quantization_aware(model: Any, *, skip: Iterable[str] = ()) -> Any:
    """Return a new model that rounds its kernels and activations as int8 will. Compile and fine-tune it.

    BatchNorm is folded first, so start from a trained model. Layers named in `skip` are not rounded.
    """
    network = read(model)
    if is_quantization_aware(model):
        raise ValueError(f"{model.name!r} is quantization-aware already")
    return build(_with_rounding(folded(in_float32(network)), layers_named(model, skip)))


def is_quantization_aware(model: Any) -> bool:
    return any(isinstance(layer, RoundedActivation) for layer in keras_models.all_layers(model))


def _with_rounding(network: Network, skipped: Container[int]) -> Network:
    network = network.with_calls(
        part
        for call in network.calls
        for part in ([call] if id(call.operation) in skipped else _split_activation(call))
    )
    consumers, ids = network.consumers(), _index_tensors(network)

    def rounding(raw: Activation, rounded: Activation, name: str) -> LayerCall:
        layer = RoundedActivation(name=f"{name}_rounded", dtype="float32")
        layer.build(raw.shape)
        return LayerCall(layer, ((raw,), {}), (rounded,))

    def rounds_input(value: Activation) -> bool:
        read_by = [id(call.operation) for call in consumers[value] if call is not None]
        is_skipped = read_by and all(layer in skipped for layer in read_by)
        return "float" in value.dtype and value not in ids and not is_skipped

    calls, inputs, wrappers = [], [], {}
    for value, tensor in zip(network.inputs, keras.tree.flatten(network.keras_inputs), strict=True):
        inputs.append(Activation(value.shape, value.dtype) if rounds_input(value) else value)
        if inputs[-1] is not value:
            calls.append(rounding(inputs[-1], value, tensor.name))
    for call in network.calls:
        layer = call.operation
        if id(layer) in skipped:
            calls.append(call)
            continue
        if kernel_of(layer) is not None:
            if id(layer) not in wrappers:
                inner = copy_of(call, layer.name)
                wrappers[id(layer)] = RoundedKernel(inner, name=layer.name, dtype="float32")
            call = LayerCall(wrappers[id(layer)], call.arguments, call.outputs, weights=call.arrays())
        raw = tuple(
            Activation(value.shape, value.dtype)
            if "float" in value.dtype and value not in ids and _needs_rounding(layer, consumers[value])
            else value
            for value in call.outputs
        )
        calls.append(replace(call, outputs=raw))
        calls += [rounding(a, b, layer.name) for a, b in zip(raw, call.outputs, strict=True) if a is not b]
    return replace(network, inputs=tuple(inputs), calls=tuple(calls))


def _index_tensors(network: Network) -> set[Activation]:
    """Find the tensors that hold token numbers. They may be floats, and must not be rounded."""
    found: set[Activation] = set()
    for call in reversed(network.calls):
        layer = call.operation
        inside = keras_models.all_layers(layer) if isinstance(layer, keras.Layer) else []
        gives_indices = any(value in found or "int" in value.dtype for value in call.outputs)
        passes_on = gives_indices and not any(each.weights for each in inside)
        if passes_on or any(isinstance(each, _LOOK_UPS) for each in inside):
            found.update(call.inputs)
    return found


def _split_activation(call: LayerCall) -> list[LayerCall]:
    """Split off an activation that LiteRT runs as an op of its own, so that its input is rounded."""
    layer, [output, *_] = call.operation, call.outputs
    if kernel_of(layer) is None or layer.activation in (keras.activations.linear, *_FUSED):
        return [call]
    between = Activation(output.shape, output.dtype)
    activation = layers.Activation(layer.activation, name=f"{layer.name}_activation", dtype="float32")
    return [
        replace(call, outputs=(between,), changes={**call.changes, "activation": "linear"}),
        LayerCall(activation, ((between,), {}), (output,)),
    ]


def _needs_rounding(layer: Any, consumers: list[LayerCall | None]) -> bool:
    if isinstance(layer, _DATA_MOVEMENT):
        return False
    fuses = kernel_of(layer) is not None or isinstance(layer, layers.Add | layers.Multiply)
    only = consumers[0] if len(consumers) == 1 else None
    return not (fuses and only is not None and _is_relu(only.operation))


def _is_relu(layer: Any) -> bool:
    """Return whether LiteRT fuses this layer into the op before it, ahead of that op's rounding."""
    if type(layer) is layers.ReLU:
        return layer.max_value in (None, 6) and not layer.negative_slope and not layer.threshold
    return type(layer) is layers.Activation and layer.activation in _FUSED
