"""Read a Keras model into a flat, frozen list of layer calls, and build a new model from such a list.

Nested models are opened, so a rewrite sees a pretrained base's layers as it sees any others.
"""

import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers

from tfspeed.internals.keras import keras_models, model_graph


@dataclass(frozen=True)
class Kernel:
    """Says where the channels lie in the weights of a convolution or dense layer."""

    name: str  # of the weight that makes the output channels
    reads: int  # its axis of input channels
    writes: tuple[int, ...]  # its axes of output channels
    width: str | None  # the config's key for the number of output channels


_PLAIN = Kernel("kernel", -2, (-1,), "filters")
_TRANSPOSED = Kernel("kernel", -1, (-2,), "filters")
_SEPARABLE = Kernel("pointwise_kernel", -2, (-1,), "filters")
DEPTHWISE = Kernel("kernel", -2, (-2, -1), None)

_KERNELS = {
    layers.Dense: Kernel("kernel", -2, (-1,), "units"),
    **dict.fromkeys((layers.Conv1D, layers.Conv2D, layers.Conv3D), _PLAIN),
    **dict.fromkeys((layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose), _TRANSPOSED),
    **dict.fromkeys((layers.SeparableConv1D, layers.SeparableConv2D), _SEPARABLE),
    **dict.fromkeys((layers.DepthwiseConv1D, layers.DepthwiseConv2D), DEPTHWISE),
}


def kernel_of(layer: Any) -> Kernel | None:
    """Return the layout of a plain convolution or dense layer's kernel, and None for any other layer."""
    # A subclass, LoRA or Keras's own quantization may compute anything.
    if getattr(layer, "lora_enabled", False) or getattr(layer, "quantization_mode", None):
        return None
    return _KERNELS.get(type(layer))


def channels_last(layer: Any) -> bool:
    return getattr(layer, "data_format", "channels_last") == "channels_last"


class NotAGraph(ValueError):
    """Says that a model's layers are hidden in a `call` of its own."""


@dataclass(frozen=True, eq=False)
class Activation:
    """Stands for a tensor between two layers."""

    shape: tuple[int | None, ...]
    dtype: str


@dataclass(frozen=True, eq=False)
class LayerCall:
    operation: Any  # a layer or a keras.ops operation; it is only read
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # with an Activation for each tensor
    outputs: tuple[Activation, ...]
    changes: Mapping[str, Any] = field(default_factory=dict)  # to the layer's config
    weights: Mapping[str, np.ndarray] | None = None  # by name, in place of the layer's own

    @property
    def inputs(self) -> list[Activation]:
        return [leaf for leaf in keras.tree.flatten(self.arguments) if isinstance(leaf, Activation)]

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(self.weights or {weight.name: weight.numpy() for weight in self.operation.weights})


@dataclass(frozen=True)
class Network:
    name: str
    keras_inputs: Any  # Keras's own input tensors, nested as the model takes them
    inputs: tuple[Activation, ...]
    calls: tuple[LayerCall, ...]
    outputs: Any  # Activations, nested as the model returns them
    output_names: tuple[str, ...]

    def consumers(self) -> Mapping[Activation, list[LayerCall | None]]:
        """Return the calls that read each tensor. None stands for the model's caller."""
        consumers: dict[Activation, list[LayerCall | None]] = defaultdict(list)
        for call in self.calls:
            for value in call.inputs:
                consumers[value].append(call)
        for value in keras.tree.flatten(self.outputs):
            consumers[value].append(None)
        return consumers

    def shared(self) -> set[LayerCall]:
        """Return the calls of layers that are called more than once."""
        counts = Counter(id(call.operation) for call in self.calls)
        return {call for call in self.calls if counts[id(call.operation)] > 1}

    def with_calls(self, calls: Iterable[LayerCall]) -> "Network":
        return replace(self, calls=tuple(calls))


def read(model: Any) -> Network:
    if not isinstance(model, keras.Model):
        raise TypeError(f"expected a Keras 3 model, not {type(model).__name__}")
    graph = model_graph.functional(model)
    if graph is None:
        raise NotAGraph(
            f"the layers of {model.name!r} cannot be rewritten: that takes a Functional model, or a "
            "Sequential one that has been built, with no call() of its own"
        )
    calls: list[LayerCall] = []

    def record(node: Any, args: Any, kwargs: dict[str, Any], inferring: bool = False) -> Any:
        """Record a call, or those of a nested model. `inferring` holds under training=False."""
        if inferring and "training" in inspect.signature(node.operation.call).parameters:
            kwargs = {**kwargs, "training": False}
        inner = model_graph.functional(node.operation)
        # A mask or a forced training mode reaches the inner layers only through the inner model.
        if inner is not None and len(args) == 1 and not any(keras.tree.flatten(kwargs)):
            given = args[0]
            if isinstance(given, dict) and not isinstance(model_graph.input_structure(inner), dict):
                given = [given[tensor.name] for tensor in inner.inputs]
            given = keras.tree.flatten(given)
            if [len(value.shape) for value in given] == [len(tensor.shape) for tensor in inner.inputs]:
                return model_graph.replay(
                    inner, given, partial(record, inferring=kwargs.get("training") is False)
                )
        outputs = tuple(Activation(tensor.shape, tensor.dtype) for tensor in node.outputs)
        calls.append(LayerCall(node.operation, (tuple(args), kwargs), outputs))
        return outputs

    inputs = [Activation(tensor.shape, tensor.dtype) for tensor in graph.inputs]
    outputs = model_graph.replay(graph, inputs, record)
    keras_inputs = model_graph.input_structure(graph)
    return Network(model.name, keras_inputs, tuple(inputs), tuple(calls), outputs, tuple(graph.output_names))


def build(network: Network) -> Any:
    """Return a new model, not compiled, with weights of its own."""
    inputs = keras.tree.map_structure(
        lambda tensor: keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype, name=tensor.name),
        network.keras_inputs,
    )
    tensors = dict(zip(network.inputs, keras.tree.flatten(inputs), strict=True))
    names, copies = _names(network), {}
    for call in network.calls:
        key = id(call.operation)
        first = key not in copies
        if first:
            copies[key] = copy_of(call, names[key])
        args, kwargs = _filled(call.arguments, tensors)
        tensors.update(zip(call.outputs, keras.tree.flatten(copies[key](*args, **kwargs)), strict=True))
        if first and copies[key] is not call.operation:
            _set_weights(copies[key], call)
    return keras.Model(inputs, _filled(network.outputs, tensors), name=network.name)


def applied(call: LayerCall, tensors: Mapping[Activation, Any]) -> list[Any]:
    """Run a call on real tensors, with its changes and its new weights."""
    layer, (args, kwargs) = copy_of(call, call.operation.name), _filled(call.arguments, tensors)
    if layer is not call.operation and call.operation.weights:
        first, options = _filled(call.arguments, {value: tensors[value][:1] for value in call.inputs})
        layer(*first, **options)
        _set_weights(layer, call)
    return keras.tree.flatten(layer(*args, **kwargs))


def inferred(call: LayerCall, tensors: Mapping[Activation, Any]) -> list[Any]:
    """Run a call's unchanged layer on real tensors, outside training."""
    args, kwargs = _filled(call.arguments, tensors)
    if "training" in inspect.signature(call.operation.call).parameters:
        kwargs = {**kwargs, "training": False}
    return keras.tree.flatten(call.operation(*args, **kwargs))


def _filled(structure: Any, tensors: Mapping[Activation, Any]) -> Any:
    return keras.tree.map_structure(
        lambda leaf: tensors[leaf] if isinstance(leaf, Activation) else leaf, structure
    )


def _names(network: Network) -> dict[int, str]:
    """Name each layer uniquely. One that makes an output takes its name, as losses are matched by that."""
    wanted = dict(zip(keras.tree.flatten(network.outputs), network.output_names, strict=True))
    names: dict[int, str] = {}
    taken = {tensor.name for tensor in keras.tree.flatten(network.keras_inputs)}
    for call in sorted(network.calls, key=lambda call: not any(value in wanted for value in call.outputs)):
        if id(call.operation) not in names:
            stem = next((wanted[value] for value in call.outputs if value in wanted), call.operation.name)
            options = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
            names[id(call.operation)] = name = next(name for name in options if name not in taken)
            taken.add(name)
    return names


def copy_of(call: LayerCall, name: str) -> Any:
    layer = call.operation
    if not isinstance(layer, keras.Layer):
        return layer
    # These hold code or tables that a config does not carry, and nothing that training changes.
    is_custom = not type(layer).__module__.startswith(("keras.", "tfspeed."))
    holds_code = is_custom or isinstance(layer, keras.layers.Lambda)
    if (holds_code and not layer.weights) or hasattr(layer, "get_vocabulary"):
        return layer
    config = {**layer.get_config(), **call.changes, "name": name}
    if type(layer) is keras.layers.Activation or (kernel_of(layer) and "activation" not in call.changes):
        config["activation"] = layer.activation  # a lambda has no name to be found by
    with keras.saving.custom_object_scope(custom_objects(layer)):
        return type(layer).from_config(config)


def _set_weights(layer: Any, call: LayerCall) -> None:
    if call.weights is None:
        layer.set_weights(call.operation.get_weights())
    else:
        layer.set_weights([call.weights[weight.name] for weight in layer.weights])
    for inner in keras_models.all_layers(layer):
        if isinstance(inner, keras.layers.Normalization):
            inner.finalize_state()  # it computes with copies of its weights


def custom_objects(model: Any) -> dict[str, Any]:
    """Return the classes and functions in a model that Keras could not find by name."""
    found = []
    for layer in keras_models.all_layers(model):
        found.append(type(layer))
        for part in vars(layer).values():
            if isinstance(part, keras.Regularizer | keras.Initializer | keras.constraints.Constraint):
                found.append(type(part))
        if hasattr(getattr(layer, "activation", None), "__name__"):
            found.append(layer.activation)
    return {thing.__name__: thing for thing in found if not thing.__module__.startswith("keras.")}


def layers_named(model: Any, names: Iterable[str]) -> set[int]:
    """Return the ids of the layers that have these names, and of all layers inside them."""
    names = {names} if isinstance(names, str) else set(names)
    layers = [layer for layer in keras_models.all_layers(model) if layer.name in names]
    if unknown := names - {layer.name for layer in layers}:
        raise ValueError(f"{model.name!r} has no layer named {min(unknown)!r}")
    return {id(inner) for layer in layers for inner in keras_models.all_layers(layer)}


def is_half_precision(layer: Any) -> bool:
    return getattr(layer, "compute_dtype", None) in ("float16", "bfloat16")


def in_float32(network: Network) -> Network:
    """Undo mixed precision, for which LiteRT has no kernels."""

    def widened(config: Any) -> Any:
        if isinstance(config, list):
            return [widened(item) for item in config]
        if not isinstance(config, dict):
            return config
        return {
            key: "float32" if key == "dtype" and "float16" in str(item) else widened(item)
            for key, item in config.items()
        }

    def changes(call: LayerCall) -> Mapping[str, Any]:
        layer = call.operation
        inside = keras_models.all_layers(layer) if isinstance(layer, keras.Layer) else []
        config = widened(layer.get_config()) if any(map(is_half_precision, inside)) else {}
        return {**config, **call.changes}

    return network.with_calls(replace(call, changes=changes(call)) for call in network.calls)
