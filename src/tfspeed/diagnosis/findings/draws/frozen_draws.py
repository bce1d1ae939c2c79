"""Find randomness that is frozen without a cache: drawn once, drawn alike in every epoch, or thrown away."""

import itertools
from collections.abc import Iterator
from typing import Any, cast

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
    families,
    place_of_op,
    walk,
)
from tfspeed.compiler.ir.read import read
from tfspeed.compiler.ir.stages import ENDLESS
from tfspeed.diagnosis.findings.draws import python_draws, unused_results
from tfspeed.diagnosis.findings.draws.randomness import is_random, reshuffles
from tfspeed.diagnosis.findings.lineage import is_stateless_draw
from tfspeed.diagnosis.findings.subject import (
    Examined,
    alters_examples,
    dependents,
    finding,
    line_that_made,
    mention,
    name_of_draw,
    whole_shuffle,
)
from tfspeed.internals.data import datasets
from tfspeed.machine import cpu
from tfspeed.place import Place
from tfspeed.report.entries import Finding

# More threads than these hand the draws out so freely that an example's flips are as good as new.
_MOST_RACERS = 4
_SAME_DRAWS = "every epoch gets the same draws, which only neighbours swap as the threads of the map race"
_SAME_CHANGE = "each example gets the very same change in every epoch"
_NEW_SEEDS = "Draw a seed inside the map: `seed = tf.random.uniform([2], maxval=2**30, dtype=tf.int32)`."


def frozen_draw(pipeline: Examined) -> Iterator[Finding]:
    for stage in walk(pipeline.root) if pipeline.trains else ():
        parts = datasets.take_apart(stage.owner) if stage.functions else None
        for traced in parts.functions.values() if parts else ():
            yield from python_draws.in_graph(traced.graph, "map", "example")
            yield from unused_results.dropped_changes(traced, parts.code if parts else None)
            # The stage's own function has lost its constant and its unused draws.
            types = (op.type for op in traced.graph.get_operations() if stage.has(Trait.MAPS))
            if any("Random" in each or "BoundingBox" in each for each in types):
                written = read(traced, itertools.count(1))
                yield from _constant_seeds(written, pipeline.place_of(stage))
                yield from unused_results.unused_draws(written, pipeline)


def _constant_seeds(function: Function, place: Place | None) -> Iterator[Finding]:
    drawn = (
        value
        for op in function.ops
        if is_random(op) or op.type in families.VARIABLE_READS | families.PYTHON
        for value in op.outputs
    )
    varying = dependents(function, (*function.arguments, *drawn))
    for op in filter(is_stateless_draw, function.ops):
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
                _NEW_SEEDS,
            )


def repeated_draws(pipeline: Examined) -> Iterator[Finding]:
    """Report a seeded augmentation that starts again with each epoch, on examples in an order that stays."""
    # A counter repeats one element for ever, and starts again with the epoch all the same.
    repeats = (each for each in walk(pipeline.root) if each.has(Trait.REPEATS) and each.source.length != 1)
    if not (pipeline.trains and pipeline.is_reread) or any(repeats) or pipeline.root.length == ENDLESS:
        return
    for stage in walk(pipeline.root):
        if not isinstance(stage, Map) or any(map(is_cache, pipeline.stages_after(stage))):
            continue
        draws = (op for op in stage.function.ops if op.type in families.DRAWS or is_stateless_draw(op))
        draw = next((op for op in draws if alters_examples(stage.function, op)), None)
        if draw is None:
            continue
        if _is_let_out_of_order(stage, pipeline):
            continue
        if not all(map(_is_the_same_each_epoch, walk(stage))):
            yield from _seeded_by_the_example(stage, draw)
            continue
        threads = max(_threads(each) if own_effect(each) else 1 for each in walk(stage))
        if threads > _MOST_RACERS:
            continue
        yield finding(
            "repeated-draws",
            "wrong",
            place_of_op(draw) or pipeline.place_of(stage),
            f"{name_of_draw(draw)} is seeded, so its draws start again in each epoch, and the examples "
            "reach it in the same order",
            _SAME_DRAWS if threads > 1 else _SAME_CHANGE,
            _NEW_SEEDS
            if is_stateless_draw(draw) and not own_effect(stage) and not _has_a_zip(stage)
            else f"Call `{whole_shuffle(stage)}` before {mention('the map', line_that_made(stage))}"
            f"{' and before the zip that brings its seeds' * _has_a_zip(stage)}, and leave "
            "reshuffle_each_iteration on.",
        )
        return


def _threads(stage: Stage) -> int:
    if not (isinstance(stage, Map) and stage.parallel):
        return 1
    return count if (count := stage.number("num_parallel_calls")) > 0 else cpu.usable_cores()


def _is_let_out_of_order(stage: Stage, pipeline: Examined) -> bool:
    """Return whether the dataset's options let a parallel stage before this one change the order."""
    follows_options = any(each.arguments.get("deterministic") == "default" for each in walk(stage.source))
    return follows_options and cast(Any, pipeline.root.owner).options().deterministic is False


def _has_a_zip(stage: Stage) -> bool:
    return any(each.kind is Kind.ZIP for each in walk(stage))


def _seeded_by_the_example(stage: Stage, draw: Op) -> Iterator[Finding]:
    """Report stateless draws whose seed an example takes along through the shuffle, such as its number."""
    earlier, function = stage, stage.functions["f"]
    while len(earlier.inputs) == 1 and (
        earlier.has(Trait.KEEPS_ALL) or (isinstance(earlier, Map) and not own_effect(earlier))
    ):
        earlier = earlier.source
    has_own_seed = not dependents(function, function.arguments).isdisjoint(draw.inputs)
    if earlier is not stage and has_own_seed and all(map(_is_the_same_each_epoch, walk(earlier))):
        cause = f"{name_of_draw(draw)} gets a seed that stays with its example"
        place = place_of_op(draw) or line_that_made(stage)
        yield finding("repeated-draws", "wrong", place, cause, _SAME_CHANGE, _NEW_SEEDS)


def _is_the_same_each_epoch(stage: Stage) -> bool:
    if stage.kind is Kind.RANDOM:
        return not stage.arguments["rerandomize_each_iteration"] and bool(
            stage.number("seed") or stage.number("seed2")
        )
    is_known = stage.kind is not Kind.OTHER and not stage.too_large and not reshuffles(stage)
    return (
        is_known
        and not own_effect(stage) & ~Effect.SEEDED
        and stage.arguments.get("deterministic", "true")
        in ("true", "default")  # An interleave does not tell.
    )
