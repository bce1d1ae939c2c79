"""Whether another version of a train step may be used: first by its ops, then by what one step does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.experiment.engine import Rejected
from tfspeed.internals import keras_models
from tfspeed.models import state
from tfspeed.pipeline.graph import families
from tfspeed.training.plan import Step
from tfspeed.training.stepper import finished

# Loss scaling skips the steps that overflow, and halves its scale each time.
_MOST_SKIPPED_STEPS = 16
_KEYED_DRAWS = ("StatelessRandom", "StatelessTruncated", "StatelessMultinomial", "StatelessShuffle", "Rng")
# Of the loss, relative: for float32's rounding, for half precision, and for other random draws.
EXACT, HALF_PRECISION, OTHER_DRAWS = 1e-4, 0.05, 0.3
# Adam makes a full step of a gradient that is only rounding, so even exact updates differ in places.
_UPDATES_DIFFER_BY, _SIZES_DIFFER_BY = 0.05, 2.0


@dataclass(frozen=True)
class Contents:
    """Of a traced step."""

    seeded: bool  # it has draws whose place in their stream is held by a kernel of this very trace
    unseeded: bool
    keyed: (
        bool  # it has Keras's draws, from a seed variable, which XLA and half precision make in another way
    )
    seeds_matter: bool  # the script has set a seed
    observable: bool  # it calls Python, prints, or writes a summary or a table
    raises: bool  # on bad values, where XLA would go on

    @classmethod
    def of(cls, traced: Any, model: keras.Model) -> "Contents":
        nodes = nodes_of(traced)
        seeds = [n.attr["seed"].i or n.attr["seed2"].i for _, n in nodes if n.op in families.DRAWS]
        return cls(
            any(seeds),
            not all(seeds),
            any(node.op.startswith(_KEYED_DRAWS) for _, node in nodes),
            keras_models.operation_seeds() is not None
            or any(vars(layer).get("seed") is not None for layer in keras_models.all_layers(model))
            or any(map(keras_models.was_given_a_seed, state.held_by(model))),
            any(is_observable(node.op) for _, node in nodes),
            any(_raises(function + node.name, node.op) for function, node in nodes),
        )


def nodes_of(traced: Any) -> list[tuple[str, Any]]:
    """Each with the name of the inner function that holds it, if any."""
    graph = traced.graph.as_graph_def()
    inner = ((function.signature.name, n) for function in graph.library.function for n in function.node_def)
    return [*(("", node) for node in graph.node), *inner]


def is_observable(op: str) -> bool:
    return op in families.PYTHON | families.PRINTS or op.startswith(("Write", "LookupTableInsert"))


def _raises(name: str, op: str) -> bool:
    # That loss's assertion is of shapes, which XLA checks too.
    return op in families.CHECKS and "SparseSoftmaxCrossEntropyWithLogits" not in name


def require_legal(step: Step, contents: Contents) -> None:
    """Raises Rejected."""
    if contents.seeded and (step.steps_per_execution > 1 or step.xla is not None):
        raise Rejected("seeded-draws", "the step has seeded tf.random ops, whose draws would be others")
    if contents.keyed and contents.seeds_matter and step.xla is not None:
        raise Rejected("seeded-draws", "the script sets a seed, and XLA would make other draws of it")
    if step.xla and contents.observable:
        raise Rejected("not-compilable", "the step calls Python or writes, which XLA cannot")
    if step.xla and contents.raises:
        raise Rejected("hides-errors", "XLA would drop the step's assertions")


def tolerance(step: Step, contents: Contents) -> float:
    halved = step.precision != "float32"
    if (
        contents.seeded
        or contents.unseeded
        or step.augment_on_device
        or (contents.keyed and (halved or step.xla is not None))
    ):
        return OTHER_DRAWS
    return HALF_PRECISION if halved else EXACT


@dataclass(frozen=True)
class Effect:
    """Of one step from a given state."""

    losses: Sequence[float]
    update: np.ndarray
    # For each weight that is not trainable, whether it changed. A trace holds the `trainable` of its time.
    others_changed: Sequence[bool] = ()

    @classmethod
    def of(cls, model: keras.Model, step: Callable[[], Any], rewind: Callable[[], None]) -> "Effect":
        rewind()
        model.reset_metrics()
        before, others = _weights(model), _samples(model.non_trainable_weights)
        logs = finished(step())
        for _ in range(_MOST_SKIPPED_STEPS):
            if (update := _weights(model) - before).any():
                break
            step()
        losses = [value for name, value in logs.items() if "loss" in name] if isinstance(logs, dict) else []
        pairs = zip(others, _samples(model.non_trainable_weights), strict=True)
        changed = [not np.array_equal(old, new) for old, new in pairs]
        return cls([float(np.mean(loss)) for loss in losses], update, changed)


def _weights(model: keras.Model) -> np.ndarray:
    return np.concatenate([[], *_samples(model.trainable_variables)])


def _samples(variables: Sequence[keras.Variable]) -> list[np.ndarray]:
    """Some of each, so that a large model is not held several times over."""
    parts = (tf.reshape(variable.value, [-1]) for variable in variables)
    return [part[:: 1 + len(part) // 100_000].numpy() for part in parts]


def require_alike(new: Effect, old: Effect, tolerance: float) -> None:
    """Raises Rejected. The updates must be of one size, and with an exact tolerance the same."""
    for ours, theirs in zip(new.losses, old.losses, strict=True):
        if not math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=tolerance / 100):
            raise Rejected("other-results", f"a step's loss was {ours:.6g}, and as written {theirs:.6g}")
    if new.others_changed != old.others_changed:
        raise Rejected("other-results", "a step changed other weights, as after a change of `trainable`")
    size, expected = np.linalg.norm(new.update), np.linalg.norm(old.update)
    if tolerance == EXACT and not np.linalg.norm(new.update - old.update) <= _UPDATES_DIFFER_BY * expected:
        raise Rejected("other-results", "a step changed the weights in another way")
    if not expected / _SIZES_DIFFER_BY <= size <= expected * _SIZES_DIFFER_BY:
        raise Rejected("other-results", f"a step's update had the size {size:.3g}, not {expected:.3g}")
