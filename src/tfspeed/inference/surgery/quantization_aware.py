"""Train with int8's rounding: `conv | batch_norm | relu` becomes `rounded(conv) | relu | round`."""

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

import keras
from keras import layers

from tfspeed.inference.surgery.fake_quantization import RoundedActivation, RoundedKernel
from tfspeed.inference.surgery.folding import folded
from tfspeed.inference.surgery.kernels import kernel_of
from tfspeed.inference.surgery.network import (
    Activation,
    LayerCall,
    Network,
    build,
    copy_of,
    in_float32,
    layers_named,
    read,
)
from tfspeed.internals.keras import keras_models

_FUSED = (keras.activations.relu, keras.activations.relu6)
_LOOK_UPS = (layers.Embedding, layers.CategoryEncoding, layers.IntegerLookup, layers.Hashing)
# In int8 these hand on their input's levels, so nothing is rounded again.
_MOVERS = (
    *(layers.Dropout, layers.Flatten, layers.Identity, layers.Permute, layers.Reshape),
    *(
        getattr(layers, f"{name}{rank}D")
        for name in ("Cropping", "MaxPooling", "ZeroPadding")
        for rank in (1, 2)
    ),
)


def quantization_aware(model: Any, *, skip: Iterable[str] = ()) -> Any:
    """A new model that rounds its kernels and activations as int8 will. Compile it and fine-tune it.

    BatchNorm is folded first, so start from a trained model. Layers named in `skip` are not rounded.
    """
    network = read(model)
    if is_quantization_aware(model):
        raise ValueError(f"{model.name!r} is quantization-aware already")
    return build(with_rounding(folded(in_float32(network)), layers_named(model, skip)))


def is_quantization_aware(model: Any) -> bool:
    return any(isinstance(layer, RoundedActivation) for layer in keras_models.all_layers(model))


def with_rounding(network: Network, skipped: Container[int] = ()) -> Network:
    network = network.with_steps(
        part for step in network.steps for part in ([step] if id(step.operation) in skipped else _split(step))
    )
    readers, ids = network.readers(), _identifiers(network)

    def rounding(raw: Activation, rounded: Activation, name: str) -> LayerCall:
        layer = RoundedActivation(name=f"{name}_rounded", dtype="float32")
        layer.build(raw.shape)
        return LayerCall(layer, ((raw,), {}), (rounded,))

    def is_wanted(value: Activation) -> bool:
        read_by = [id(step.operation) for step in readers[value] if step is not None]
        return (
            "float" in value.dtype
            and value not in ids
            and not (read_by and all(layer in skipped for layer in read_by))
        )

    steps, inputs, wrappers = [], [], {}
    for value, tensor in zip(network.inputs, keras.tree.flatten(network.sources), strict=True):
        inputs.append(Activation(value.shape, value.dtype) if is_wanted(value) else value)
        if inputs[-1] is not value:
            steps.append(rounding(inputs[-1], value, tensor.name))
    for step in network.steps:
        layer = step.operation
        if id(layer) in skipped:
            steps.append(step)
            continue
        if kernel_of(layer) is not None:
            if id(layer) not in wrappers:
                wrappers[id(layer)] = _wrapped(step)
            step = LayerCall(wrappers[id(layer)], step.arguments, step.outputs, weights=step.arrays())
        raw = tuple(
            Activation(value.shape, value.dtype)
            if "float" in value.dtype and value not in ids and _needs_rounding(layer, readers[value])
            else value
            for value in step.outputs
        )
        steps.append(replace(step, outputs=raw))
        steps += [rounding(a, b, layer.name) for a, b in zip(raw, step.outputs, strict=True) if a is not b]
    return replace(network, inputs=tuple(inputs), steps=tuple(steps))


def _identifiers(network: Network) -> set[Activation]:
    """Keras's inputs are floats by default, also where they number tokens. Rounded, they would be others."""
    found: set[Activation] = set()
    for step in reversed(network.steps):
        layer = step.operation
        inside = keras_models.all_layers(layer) if isinstance(layer, keras.Layer) else []
        passes_on = not any(each.weights for each in inside) and any(
            value in found or "int" in value.dtype for value in step.outputs
        )
        if passes_on or any(isinstance(each, _LOOK_UPS) for each in inside):
            found.update(step.inputs)
    return found


def _split(step: LayerCall) -> list[LayerCall]:
    """An activation that LiteRT runs as an op of its own reads a rounded tensor, as any other op does."""
    layer, [output, *_] = step.operation, step.outputs
    if kernel_of(layer) is None or layer.activation in (keras.activations.linear, *_FUSED):
        return [step]
    between = Activation(output.shape, output.dtype)
    activation = layers.Activation(layer.activation, name=f"{layer.name}_activation", dtype="float32")
    return [
        replace(step, outputs=(between,), changes={**step.changes, "activation": "linear"}),
        LayerCall(activation, ((between,), {}), (output,)),
    ]


def _wrapped(step: LayerCall) -> Any:
    layer = step.operation
    return RoundedKernel(copy_of(step, layer.name), name=layer.name, dtype="float32")


def _needs_rounding(layer: Any, readers: list[LayerCall | None]) -> bool:
    if isinstance(layer, _MOVERS):
        return False
    fuses = kernel_of(layer) is not None or isinstance(layer, layers.Add | layers.Multiply)
    return not (fuses and len(readers) == 1 and readers[0] is not None and _is_relu(readers[0].operation))


def _is_relu(layer: Any) -> bool:
    """LiteRT applies these inside the op before them, ahead of its rounding."""
    if type(layer) is layers.ReLU:
        return layer.max_value in (None, 6) and not layer.negative_slope and not layer.threshold
    return type(layer) is layers.Activation and layer.activation in _FUSED
