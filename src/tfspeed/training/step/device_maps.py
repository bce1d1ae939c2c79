"""Move a pipeline's last batched maps into the train step, so that the smaller form crosses the bus."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tfspeed.adapters.inputs import has_steady_shapes
from tfspeed.compiler.backend.emit import replay
from tfspeed.compiler.backend.lower import lower
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir import Kind, Map, Stage, Trait
from tfspeed.compiler.ir.effects import Effect, calls_python, function_effect
from tfspeed.compiler.ir.ops import CACHED, Function
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal
from tfspeed.training.step.single_step import graph_function


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


@dataclass(frozen=True, eq=False)
class SplitPipeline:
    """Holds a pipeline that ends early, and the maps that are left to do on each of its batches."""

    dataset: tf.data.Dataset
    functions: tuple[Function, ...]
    spec: Any  # of the whole pipeline

    @functools.cached_property
    def complete(self) -> Callable[[Any], Any]:
        """The function from a batch of `dataset` to one of the whole pipeline."""

        def finish(batch: Any) -> Any:
            tensors = datasets.flattened(self.dataset.element_spec, batch)
            for function in self.functions:
                tensors = replay(function, tensors)
            return datasets.structured(self.spec, tensors)

        return graph_function(finish).get_concrete_function(self.dataset.element_spec)


def split_pipeline(root: Stage | None, arguments: Mapping[str, Any]) -> SplitPipeline:
    """Cut x where its batches are smallest, or raise Refusal. `root` is its rewritten form, if any."""
    if not isinstance(arguments.get("x"), tf.data.Dataset) or arguments.get("class_weight"):
        raise Refusal("nothing-to-move", "it needs a tf.data pipeline, and no class_weight")
    root = root or lift(arguments["x"]).root
    smallest, functions = min(_cuts(root), key=lambda cut: _bytes_per_example(cut[0]))
    if not functions:
        raise Refusal("nothing-to-move", "no batched map at the pipeline's end makes its batches larger")
    # As a tuple, since Keras would otherwise take the parts for inputs, targets and weights.
    dataset = lower(smallest, {}).map(lambda *parts: (tuple(tf.nest.flatten(parts)),)).prefetch(2)
    return SplitPipeline(dataset, functions, root.spec)


def _cuts(stage: Stage) -> list[tuple[Stage, tuple[Function, ...]]]:
    """Return each way to end the pipeline, with the functions that are then left. The first cuts nothing."""
    if stage.has(Trait.KEEPS_ORDER) or (stage.kind is Kind.ZIP and len(stage.inputs) == 1):
        earlier = _cuts(stage.inputs[0])[1:]
        return [(stage, ()), *((replace(stage, inputs=(s,), spec=s.spec), left) for s, left in earlier)]
    if isinstance(stage, Map) and _can_move(stage.function):
        return [(stage, ()), *((s, (*left, stage.function)) for s, left in _cuts(stage.source))]
    return [(stage, ())]


def _can_move(function: Function) -> bool:
    # A seeded stream starts again with each iterator, which a train step cannot do.
    ops = list(function.all_ops())
    values = (value for op in ops for value in (*op.inputs, *op.outputs) if value.constant is None)
    return (
        function_effect(function) in (Effect.PURE, Effect.RANDOM)
        and not any(CACHED in op.attrs or calls_python(op) for op in ops)
        and all(value.dtype not in (tf.string, tf.resource) for value in (*function.arguments, *values))
    )


def _bytes_per_example(stage: Stage) -> float:
    if not has_steady_shapes(stage.spec):
        return float("inf")
    return sum(part.shape[1:].num_elements() * part.dtype.size for part in tf.nest.flatten(stage.spec))
