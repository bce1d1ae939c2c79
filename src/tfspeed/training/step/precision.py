"""Switch a model that is already built to mixed precision, whether functional, sequential or subclassed."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import devices
from tfspeed.internals.keras import keras_models
from tfspeed.internals.keras.keras_models import overridden
from tfspeed.machine import cpu
from tfspeed.refusal import Refusal
from tfspeed.training.step.single_step import RetracedStep, StepTransform, TrainStep

_FIRST_GPU_WITH = {"float16": (7, 0), "bfloat16": (8, 0)}


def why_not(model: keras.Model, dtype: str) -> Refusal | None:
    """Return a refusal if this machine or this model rules the type out."""
    if any(layer.compute_dtype in _FIRST_GPU_WITH for layer in keras_models.all_layers(model)):
        return Refusal("own-setting", "the script sets a precision itself")
    if accelerators := devices.accelerators(keras.backend.backend()):
        capability = accelerators[0].capability
        if capability is not None and tuple(capability) < _FIRST_GPU_WITH[dtype]:
            return Refusal("no-hardware", f"this GPU has no fast {dtype}")
    elif dtype == "float16":
        return Refusal("no-hardware", "float16 is slower than float32 on a CPU")
    elif not cpu.has_bfloat16():
        return Refusal("no-hardware", "this CPU has no bfloat16 instructions, so it would be slower")
    return None


class _CheckedLossScaling(keras.optimizers.LossScaleOptimizer):
    """Notices a step that does not scale its loss, whose gradients this would shrink 32,768 times."""

    scaled = False

    def scale_loss(self, loss: Any) -> Any:
        self.scaled = True
        return super().scale_loss(loss)


@dataclass(eq=False)
class MixedPrecision:
    """Transforms the step to mixed precision, from the first weights up to but not including the last."""

    model: keras.Model
    dtype: str
    layers: Sequence[keras.Layer]
    # Code that adds a layer's result to a float32 tensor needs each result cast back.
    casts_back: bool = False
    _scaling: dict[int, _CheckedLossScaling] = field(default_factory=dict)

    @classmethod
    def of(cls, model: keras.Model, dtype: str, spec: Any) -> "MixedPrecision":
        """Pick the layers by tracing the step for batches of this spec, or raise Refusal."""
        sources = _sources(model, spec)
        return cls.picked(model, dtype, sources, lambda made: RetracedStep(model, spec, made).trace)

    @classmethod
    def picked(
        cls,
        model: keras.Model,
        dtype: str,
        sources: Mapping[keras.Layer, set[keras.Layer]],
        trace: Callable[[Sequence[StepTransform]], object],
    ) -> "MixedPrecision":
        """Pick the layers by what each is fed by, in the order of their calls, or raise Refusal."""
        if not (layers := _inner_layers(sources)):
            raise Refusal("too-shallow", "the model has no layers before those that make its outputs")
        mixed = cls(model, dtype, layers)
        if _has_own_code(model):
            try:
                trace([mixed])
            except (TypeError, ValueError):
                return cls(model, dtype, layers, casts_back=True)
        return mixed

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for layer in self._switched():
                stack.enter_context(_with_policy(layer, f"mixed_{self.dtype}"))
            for layer in self.layers if self.casts_back else ():
                stack.enter_context(overridden(layer, call=_in_float32(layer.call, self.dtype)))
            if self.dtype != "float16":
                return step(batch)
            scaling = self.optimizer_for(self.model.optimizer)
            stack.enter_context(overridden(self.model, optimizer=scaling))
            logs = step(batch)
        if not scaling.scaled:
            raise Refusal("would-stall", "the model's own train_step does not call optimizer.scale_loss")
        return logs

    def optimizer_for(self, optimizer: Any) -> Any:
        """Return the optimizer that the step has in place of this one."""
        if self.dtype != "float16":
            return optimizer
        if optimizer is None or hasattr(optimizer, "inner_optimizer") or optimizer.loss_scale_factor:
            raise Refusal("own-setting", "the script has optimizers or a loss scale of its own")
        if id(optimizer) not in self._scaling:
            with tf.init_scope():
                self._scaling[id(optimizer)] = _CheckedLossScaling(optimizer, name="loss_scaling")
        return self._scaling[id(optimizer)]

    def _switched(self) -> list[keras.Layer]:
        """Return the picked layers with their sublayers, and the blocks that hold nothing else."""
        chosen = {id(part) for layer in self.layers for part in keras_models.all_layers(layer)}
        return [
            layer
            for layer in keras_models.all_layers(self.model)[1:]
            if layer.dtype_policy.name == "float32"
            and (id(layer) in chosen or not (self.casts_back or _has_unit_outside(layer, chosen)))
        ]


def _has_unit_outside(layer: keras.Layer, chosen: set[int]) -> bool:
    parts = list(units(layer))
    return not parts or any(id(unit) not in chosen for unit in parts)


@contextlib.contextmanager
def _with_policy(layer: keras.Layer, name: str) -> Iterator[None]:
    before, layer.dtype_policy = layer.dtype_policy, name
    try:
        yield
    finally:
        layer.dtype_policy = before


def _in_float32(call: Any, dtype: str) -> Any:
    def widened(value: Any) -> Any:
        return keras.ops.cast(value, "float32") if getattr(value, "dtype", None) == dtype else value

    return lambda *args, **kwargs: keras.tree.map_structure(widened, call(*args, **kwargs))


def _is_builtin(layer: keras.Layer) -> bool:
    return type(layer).__module__.startswith("keras.")


def _has_own_code(model: keras.Model) -> bool:
    layers = keras_models.all_layers(model)
    return any(not _is_builtin(layer) or hasattr(layer, "function") for layer in layers)


def units(layer: keras.Layer) -> Iterator[keras.Layer]:
    """Yield the layers that are switched whole: Keras's own, and those that are not just made of others."""
    parts = keras_models.sublayers(layer)
    only_holds_others = parts and not _is_builtin(layer) and not keras_models.has_own_weights(layer)
    if isinstance(layer, keras.Model) or only_holds_others:
        for part in parts:
            yield from units(part)
    elif not isinstance(layer, keras.layers.InputLayer):
        yield layer


def _sources(model: keras.Model, spec: Any) -> dict[keras.Layer, set[keras.Layer]]:
    """Return, for each layer in the order of its call, the layers whose results it takes in a trace."""
    made_by: dict[Any, keras.Layer] = {}
    fed_by: dict[keras.Layer, set[keras.Layer]] = {}

    def recording(layer: keras.Layer, call: Any) -> Any:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            results = call(*args, **kwargs)
            fed_by.setdefault(layer, set()).update(_makers(_tensors((args, kwargs)), made_by))
            made_by.update(dict.fromkeys((tensor.ref() for tensor in _tensors(results)), layer))
            return results

        return recorded

    with contextlib.ExitStack() as stack:
        for layer in dict.fromkeys(units(model)):
            stack.enter_context(overridden(layer, call=recording(layer, layer.call)))
        RetracedStep(model, spec).trace_for(spec)
    return fed_by


def _inner_layers(fed_by: Mapping[keras.Layer, set[keras.Layer]]) -> list[keras.Layer]:
    """Return the layers with weights in or before them, and weights after them."""
    weighted = {
        layer for layer in fed_by if any(map(keras_models.has_own_weights, keras_models.all_layers(layer)))
    }
    after_weights: set[keras.Layer] = set()
    for layer, sources in fed_by.items():
        if layer in weighted or sources & after_weights:
            after_weights.add(layer)
    before_weights: set[keras.Layer] = set()
    for layer in reversed(fed_by):
        if layer in weighted or layer in before_weights:
            before_weights |= fed_by[layer] - {layer}
    return [layer for layer in fed_by if layer in after_weights and layer in before_weights]


def _tensors(values: Any) -> list[tf.Tensor]:
    return [value for value in keras.tree.flatten(values) if tf.is_symbolic_tensor(value)]


def _makers(tensors: Sequence[tf.Tensor], made_by: dict[Any, keras.Layer]) -> Iterator[keras.Layer]:
    waiting, seen = list(tensors), set()
    while waiting:
        tensor = waiting.pop()
        if tensor.ref() in made_by:
            yield made_by[tensor.ref()]
        elif tensor.op not in seen:
            seen.add(tensor.op)
            waiting.extend(tensor.op.inputs)
