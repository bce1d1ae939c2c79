"""Find randomness that is frozen without a cache: drawn once, drawn alike in every epoch, or thrown away."""

import itertools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfspeed.autotune.probe import Prober
from tfspeed.compiler.analysis.barriers import is_cache
from tfspeed.compiler.analysis.facts import own_effect
from tfspeed.compiler.ir import (
    Effect,
    Function,
    Kind,
    Map,
    Op,
    Stage,
    Trait,
    edit,
    families,
    place_of_op,
    walk,
)
from tfspeed.compiler.ir.read import read
from tfspeed.diagnosis.findings import python_draws
from tfspeed.diagnosis.findings.randomness import is_random, reshuffles
from tfspeed.diagnosis.findings.subject import (
    Examined,
    alters_examples,
    dependents,
    finding,
    line_that_made,
    mention,
    name_of_draw,
)
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget
from tfspeed.internals.data import datasets
from tfspeed.place import Place
from tfspeed.report.entries import Finding

_EXAMPLES_COMPARED, _LEAST_SHARE_REPEATED = 32, 0.9


def frozen_draw(pipeline: Examined) -> Iterator[Finding]:
    for stage in walk(pipeline.root) if pipeline.trains else ():
        parts = datasets.take_apart(stage.owner) if stage.functions else None
        for traced in parts.functions.values() if parts else ():
            yield from python_draws.in_graph(traced.graph, "map", "example")
            # The stage's own function has lost its constant and its unused draws.
            types = (op.type for op in traced.graph.get_operations() if stage.has(Trait.MAPS))
            if any("Random" in each or "BoundingBox" in each for each in types):
                written = read(traced, itertools.count(1))
                yield from _constant_seeds(written, pipeline.place_of(stage))
                yield from _unused_draws(written)


def _is_stateless_draw(op: Op) -> bool:
    return op.type.startswith(("StatelessRandom", "StatelessSample")) and "GetKey" not in op.type


def _constant_seeds(function: Function, place: Place | None) -> Iterator[Finding]:
    drawn = (
        value
        for op in function.ops
        if is_random(op) or op.type in families.VARIABLE_READS | families.PYTHON
        for value in op.outputs
    )
    varying = dependents(function, (*function.arguments, *drawn))
    for op in filter(_is_stateless_draw, function.ops):
        # A large constant of another shape than the example's may be a projection that is meant to be fixed.
        shape = op.outputs[0].shape
        is_noise = any(shape == argument.shape for argument in function.arguments)
        if (
            (is_noise or (shape.num_elements() or 0) <= 4)
            and varying.isdisjoint(op.inputs)
            and alters_examples(function, op)
        ):
            yield finding(
                "frozen-draw",
                "wrong",
                place_of_op(op) or place,
                f"{name_of_draw(op)} is given the same seed for every example",
                "every example gets the same change",
                "Use the op without stateless_ or a fixed seed, or zip the dataset with "
                "tf.data.Dataset.random(rerandomize_each_iteration=True).batch(2) for its seeds.",
            )


def _unused_draws(function: Function) -> Iterator[Finding]:
    live = edit.ancestry(function.ops, values=function.results)
    unused = [
        op for op in function.ops if op not in live and (op.type in families.DRAWS or _is_stateless_draw(op))
    ]
    of_examples = dependents(function, function.arguments)
    used_lines = {place_of_op(op) for op in live} if unused else set()
    for op in unused:
        place = place_of_op(op)
        if (
            place not in used_lines
            and dependents(function, op.outputs) & of_examples
            and (name := name_of_draw(op, ""))
        ):
            cure = f"Keep the result and pass it on, as in image = {name}(image, ...)."
            cause = f"the result of {name} is never used"
            yield finding("unused-result", "wrong", place, cause, "no example gets that change", cure)


def repeated_draws(pipeline: Examined) -> Iterator[Finding]:
    """Report a seeded augmentation that starts again with each epoch, on examples in an order that stays."""
    if not (pipeline.trains and pipeline.is_reread) or any(
        each.has(Trait.REPEATS) for each in walk(pipeline.root)
    ):
        return
    for stage in walk(pipeline.root):
        if not isinstance(stage, Map) or any(map(is_cache, pipeline.stages_after(stage))):
            continue
        draws = (op for op in stage.function.ops if op.type in families.DRAWS or _is_stateless_draw(op))
        draw = next((op for op in draws if alters_examples(stage.function, op)), None)
        if draw is None or not all(map(_is_the_same_each_epoch, walk(stage))):
            continue
        races = any(isinstance(each, Map) and each.parallel and own_effect(each) for each in walk(stage))
        if not races or _gives_the_same_twice(stage):
            yield finding(
                "repeated-draws",
                "wrong",
                place_of_op(draw) or pipeline.place_of(stage),
                f"{name_of_draw(draw)} is seeded, so its draws start again in each epoch, and the examples "
                "reach it in the same order",
                "each example gets the very same change in every epoch",
                f"Shuffle before {mention('the map', line_that_made(stage))}, with "
                "reshuffle_each_iteration=True.",
            )
            return


def _is_the_same_each_epoch(stage: Stage) -> bool:
    if stage.kind is Kind.RANDOM:
        return not stage.arguments["rerandomize_each_iteration"] and bool(
            stage.number("seed") or stage.number("seed2")
        )
    is_known = stage.kind is not Kind.OTHER and not stage.too_large and not reshuffles(stage)
    return (
        is_known
        and not own_effect(stage) & ~Effect.SEEDED
        and stage.arguments.get("deterministic") != "false"
    )


def _gives_the_same_twice(stage: Stage) -> bool:
    """Return whether two readings agree, although the threads of a parallel map race for its draws."""
    if datasets.flat_specs(stage.spec)[0].dtype == tf.variant:
        return False
    readings = [Prober(Budget(5)).sample(stage, _EXAMPLES_COMPARED, policy.deadline(0.5)) for _ in range(2)]
    same = [np.array_equal(one[0], other[0]) for one, other in zip(*readings, strict=False)]
    return len(same) >= _EXAMPLES_COMPARED // 2 and bool(np.mean(same) >= _LEAST_SHARE_REPEATED)
