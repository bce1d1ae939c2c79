"""Tell whether a split step gave what one device gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.cluster.replicas.tracing import Results, TracedStep
from tfspeed.internals.distribute import repeatable_step
from tfspeed.training.step.single_step import TrainStep

# As a share of the length of the vector. Rounding grows on its way back through a deep network.
_FORWARD, _BACKWARD, _HALF_PRECISION = 2e-3, 2e-2, 10


State = list[tuple[str, tf.Tensor]]  # what a step changes without a gradient, such as moving averages


@dataclass(frozen=True)
class Deterministic:
    """Transforms a step that draws or prints so that it gives the same result twice."""

    rows_draw_alike: bool

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        with repeatable_step.with_fixed_draws(self.rows_draw_alike):
            return step(batch)


def snapshot_variables(model: Any, traced: TracedStep) -> Callable[[], State]:
    """Return a function that puts the variables back, and returns the state that they had reached."""
    with tf.device("CPU"):
        saved = [tf.identity(variable) for variable in traced.variables]

    def rewind() -> State:
        reached = [(weight.path, tf.identity(weight.value)) for weight in model.non_trainable_weights]
        for variable, value in zip(traced.variables, saved, strict=True):
            variable.assign(value)
        return reached

    return rewind


def difference(
    traced: TracedStep, whole: Results, split: Results, after_whole: State, after_split: State
) -> str | None:
    """Describe how the split step's results differ from the whole step's, if they do."""
    slack = _HALF_PRECISION if traced.is_half_precision else 1
    if (error := _error(whole.gradients, split.gradients)) > _BACKWARD * slack:
        return f"its gradients differ by {error:.0%}"
    named = whole.outputs if isinstance(whole.outputs, dict) else {"output": whole.outputs}
    others = split.outputs if isinstance(whole.outputs, dict) else {"output": split.outputs}
    pairs = [(name, value, others[name]) for name, value in named.items()]
    pairs += [(name, old, new) for (name, old), (_, new) in zip(after_whole, after_split, strict=True)]
    for name, first, second in pairs:
        if (error := _error(first, second)) > _FORWARD * slack:
            return f"{name} differs" + (f" by {error:.1%}" if error < 1 else "")
    return None


def _error(first: Any, second: Any) -> float:
    expected, got = _arrays(first), _arrays(second)
    if [array.shape for array in expected] != [array.shape for array in got]:
        return np.inf
    size = distance = 0.0
    for one, other in zip(expected, got, strict=True):
        if one.dtype == object:
            distance += 0 if np.array_equal(one, other) else np.inf
            continue
        # An overflow is the loss scale's business, and may fall on either side.
        finite = np.isfinite(one) & np.isfinite(other)
        size += float(np.square(one[finite]).sum())
        distance += float(np.square(one[finite] - other[finite]).sum())
    return float(np.sqrt(distance) / (np.sqrt(size) + 1e-3))


def _arrays(value: Any) -> list[np.ndarray]:
    dense = tf.nest.map_structure(
        lambda v: tf.convert_to_tensor(v) if isinstance(v, tf.IndexedSlices) else v, value
    )
    tensors = [tensor for tensor in tf.nest.flatten(dense, expand_composites=True) if tensor is not None]
    return [np.asarray(t.numpy(), object if t.dtype == tf.string else np.float64) for t in tensors]
