"""Edit maps that follow one another as one function, and then share its ops among the same stages again.

Each map keeps its settings, so that seeded draws stay in a serial map and decoding in a parallel one.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.barriers import is_barrier
from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Effect, Function, Map, Op, Stage, Trait, Value, edit, function_effect
from tfspeed.compiler.ir.stages import in_parallel, mapped
from tfspeed.compiler.rewriting.chain import Chain, composed, rebuilt, stage_indices_of
from tfspeed.internals.data import datasets

# Work that makes fewer bytes than this costs about as much as calling a map.
HEAVY_BYTES = 32 << 10


def is_editable(stage: Stage) -> bool:
    """Return whether the stage is a map whose ops may be moved."""
    # A probe finds the shapes of Python's results from the ops after the call, so those stay put.
    if not isinstance(stage, Map) or stage.function.compiled or is_barrier(stage):
        return False
    return not function_effect(stage.function) & Effect.PYTHON


def is_passable(stage: Stage) -> bool:
    return stage.has(Trait.PASSABLE)


def maps_up_to(stage: Stage, through: Callable[[Stage], bool] = lambda _: False) -> list[Stage]:
    """Return the longest run of maps, and of stages to go `through`, from a map up to `stage`."""
    found = []
    while is_editable(stage) or through(stage):
        found.append(stage)
        stage = stage.source
    while found and not isinstance(found[-1], Map):
        found.pop()
    return found[::-1]


def run_of(stages: Sequence[Stage]) -> Chain:
    """Return the stages as one chain, with the ops as they were written and not prepared for batching."""
    functions = {i: stage.function for i, stage in enumerate(stages) if isinstance(stage, Map)}
    function = composed(list(functions.values()))
    written_in = {op.done: i for i, part in functions.items() for op in part.ops}
    return Chain(stages[0].source, tuple(stages), function, stage_indices_of(function, written_in))


def edited(run: Chain, ops: Iterable[tuple[Op, int]]) -> Chain:
    """Return the run with these ops in place of its own; each comes with its map's position, in order."""
    placed = dict(ops)
    function = simplify(Function(run.function.arguments, tuple(placed), run.function.results))
    stage_indices = stage_indices_of(function, {op.done: stage_index for op, stage_index in placed.items()})
    return replace(run, function=function, stage_indices=stage_indices)


def to_stages(run: Chain, facts: Facts) -> Stage:
    """Return the run's stages with its ops in their maps. A map that has none left is gone."""
    groups: dict[int, list[Op]] = {}
    for op, stage_index in run.stage_indices.items():
        groups.setdefault(stage_index, []).append(op)
    results = run.function.results
    return rebuilt(run, groups or {0: []}, results, lambda old: facts.why_not_ahead(old) is not None)


def without_reading_ahead(new: Stage, old: Stage, facts: Facts) -> Stage:
    """Return `new`, forced to be synchronous if `old` must not read ahead."""
    # tf.data runs a serial map ahead of its reader once the map has no stateful op left.
    if "num_parallel_calls" in new.arguments or facts.why_not_ahead(old) is None:
        return new
    return new.with_arguments(force_synchronous=True)


def split_off(
    run: Chain, late: Collection[Op], facts: Facts, also: Sequence[Value] = ()
) -> tuple[Stage, Function]:
    """Return the run without its `late` ops, and a function of those ops, which is given `also` too."""
    whole = run.function
    ops = tuple(op for op in whole.ops if op in late)
    stage_indices = {op: stage_index for op, stage_index in run.stage_indices.items() if op not in late}
    if not stage_indices:
        return run.source, Function(whole.arguments, ops, whole.results)
    # A dataset's element cannot be empty.
    carried = tuple(edit.needed_from_outside(ops, (*whole.results, *also))) or whole.arguments[:1]
    function = Function(whole.arguments, tuple(stage_indices), carried)
    early = replace(run, function=function, stage_indices=stage_indices)
    return to_stages(early, facts), Function(carried, ops, whole.results)


def map_of_rest(run: Chain, source: Stage, function: Function, old: Stage, facts: Facts) -> Stage:
    """Return a map of what was split off the run. It takes the place of `old`."""
    result = replace(mapped(source, function, run.place), owner=owner_among(run.stages))
    if any(isinstance(s, Map) and s.parallel for s in run.stages) and facts.why_not_ahead(old) is None:
        return in_parallel(result)
    return without_reading_ahead(result, old, facts)


def owner_among(stages: Sequence[Stage]) -> tf.data.Dataset | None:
    """Return the user's dataset behind any of these maps."""
    # A map with an owner holds code of the user's, which may mix the examples of a batch.
    return next((stage.owner for stage in stages if isinstance(stage, Map) and stage.owner is not None), None)


def relative_bytes(spec: object) -> int:
    """Return an element's bytes with a typical size for each unknown one. It is good only for comparing."""
    return sum(
        part.dtype.size * math.prod(256 if n is None else n for n in (part.shape if part.shape.rank else ()))
        for part in datasets.flat_specs(spec)
    )


def bytes_made(ops: Iterable[Op]) -> int:
    """Return a rough measure of the work in some ops."""
    return relative_bytes(tuple(v.spec for op in ops for v in op.outputs if v.dtype != tf.resource))
