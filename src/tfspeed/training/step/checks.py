"""Check that a variant of a train step may be used: first by its ops, then by what one step does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.adapters import step_effects
from tfspeed.adapters.state import Snapshot
from tfspeed.internals.keras import step_traces
from tfspeed.plan.settings import StepSettings
from tfspeed.refusal import Refusal
from tfspeed.training.step.single_step import synchronized

# Loss scaling skips the steps that overflow, and halves its scale each time.
MOST_SKIPPED_STEPS = 16
_KEYED_DRAWS = ("StatelessRandom", "StatelessTruncated", "StatelessMultinomial", "StatelessShuffle", "Rng")
# Of the loss, relative: for float32's rounding, for half precision, and for other random draws.
EXACT, HALF_PRECISION, OTHER_DRAWS = 1e-4, 0.05, 0.3
# Adam makes a full step of a gradient that is only rounding, so even exact updates differ in places.
_UPDATES_DIFFER_BY, _SIZES_DIFFER_BY = 0.05, 2.0


@dataclass(frozen=True)
class TraceContents:
    """Lists the nodes of a traced step, and tells which kinds of random draws it makes."""

    nodes: list[tuple[str, Any]] = field(repr=False)
    seeded: bool  # it has draws whose place in their stream is held by a kernel of this very trace
    unseeded: bool
    keyed: bool  # it draws from a key, as Keras does, of which half precision makes other numbers

    @classmethod
    def of(cls, trace: Any) -> "TraceContents":
        nodes = step_effects.nodes_of(trace.graph)
        seeds = step_effects.seeds(node for _, node in nodes)
        return cls(nodes, any(seeds), not all(seeds), any(n.op.startswith(_KEYED_DRAWS) for _, n in nodes))


def require_loopable(trace: Any, contents: TraceContents) -> None:
    """Raise Refusal where the step would not do the same inside another graph."""
    step_effects.require_repeatable(contents.nodes)
    if contents.seeded:
        raise Refusal("seeded-draws", "the step has seeded tf.random ops, which would give other numbers")
    if step_traces.reads_python_at_each_call(trace):
        raise Refusal("side-effects", "the step takes a value from Python at each call")
    if not all(isinstance(value, tf.Tensor) for value in tf.nest.flatten(trace.structured_outputs)):
        raise Refusal("cannot-trace", "the step logs something that is not a dense tensor")


def tolerance_for(step: StepSettings, contents: TraceContents) -> float:
    halved = step.precision != "float32"
    if contents.seeded or contents.unseeded or (contents.keyed and halved):
        return OTHER_DRAWS
    return HALF_PRECISION if halved else EXACT


@dataclass(frozen=True)
class StepResult:
    """Holds the losses and the update of one step from a snapshot."""

    losses: Sequence[float]
    update: np.ndarray
    # For each weight that is not trainable, whether it changed. A trace holds the `trainable` of its time.
    others_changed: Sequence[bool] = ()

    @classmethod
    def of(cls, model: keras.Model, step: Callable[[], Any], snapshot: Snapshot) -> "StepResult":
        snapshot.rewind()
        # Keras logs a loss as the mean so far. A metric of another class would run the script's Python.
        for metric in model.metrics:
            if type(metric) is keras.metrics.Mean and all(snapshot.holds(v.value) for v in metric.variables):
                metric.reset_state()
        before, others = _weights(model), _samples(model.non_trainable_weights)
        logs = synchronized(step())
        for _ in range(MOST_SKIPPED_STEPS):
            if (update := _weights(model) - before).any():
                break
            step()
        pairs = zip(others, _samples(model.non_trainable_weights), strict=True)
        changed = [not np.array_equal(old, new) for old, new in pairs]
        return cls(losses_in(logs), update, changed)


def _weights(model: keras.Model) -> np.ndarray:
    return np.concatenate([[], *_samples(model.trainable_variables)])


def _samples(variables: Sequence[keras.Variable]) -> list[np.ndarray]:
    """Return some values of each variable, so that a large model is not held several times over."""
    parts = (tf.reshape(variable.value, [-1]) for variable in variables)
    return [part[:: 1 + len(part) // 100_000].numpy() for part in parts]


def require_alike(new: StepResult, old: StepResult, tolerance: float) -> None:
    """Raise Refusal unless the losses agree and the updates are of one size, or for EXACT the same."""
    require_alike_losses(new.losses, old.losses, tolerance)
    if new.others_changed != old.others_changed:
        raise Refusal("other-results", "a step changed other weights, as after a change of `trainable`")
    size, expected = np.linalg.norm(new.update), np.linalg.norm(old.update)
    if tolerance == EXACT and not np.linalg.norm(new.update - old.update) <= _UPDATES_DIFFER_BY * expected:
        raise Refusal("other-results", "a step changed the weights in another way")
    require_alike_sizes("update", float(size), float(expected))


def losses_in(logs: Any) -> list[float]:
    named = logs.items() if isinstance(logs, dict) else ()
    return [float(np.mean(np.asarray(value))) for name, value in named if "loss" in name]


def require_alike_losses(new: Sequence[float], old: Sequence[float], tolerance: float) -> None:
    for ours, theirs in zip(new, old, strict=True):
        if not math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=tolerance / 100):
            raise Refusal("other-results", f"a step's loss was {ours:.6g}, and as written {theirs:.6g}")


def require_alike_sizes(what: str, size: float, expected: float) -> None:
    if not expected / _SIZES_DIFFER_BY <= size <= expected * _SIZES_DIFFER_BY:
        raise Refusal("other-results", f"a step's {what} had the size {size:.3g}, not {expected:.3g}")
