"""Compile the matching of anchors with boxes: `map(overlaps; argmax; targets)` becomes `map(xla(all three))`.

It is for any work on all pairs of a long table and a list whose length differs between examples. The ops as
written are kept for an example whose list is empty or very long, or holds odd numbers such as NaN.
"""

from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.analysis.numerics.tolerances import Tolerances
from tfspeed.compiler.backend.emit import replay
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Function, Map, Stage, edit, families, place_of_op
from tfspeed.compiler.rewriting.pairs import tiles
from tfspeed.compiler.rewriting.pairs.region import FALLBACK, region_of, starts_pairs
from tfspeed.compiler.rewriting.proposal import OTHER_DRAWS, Proposals, Rewrite
from tfspeed.compiler.vectorize.prepare.steps import prepare
from tfspeed.internals.graph import graphs
from tfspeed.refusal import Refusal


def fuse_pairs(stage: Stage, facts: Facts) -> Proposals:
    if (
        not isinstance(stage, Map)
        or stage.function.compiled
        or not any(map(starts_pairs, stage.function.ops))
    ):
        return
    function = prepare(stage.function)
    firsts = (op for op in function.all_ops() if not op.bodies and starts_pairs(op))
    place = next(filter(None, map(place_of_op, firsts)), stage.place)
    if facts.errors_race_draws(stage, function):
        yield OTHER_DRAWS.at(place)
        return
    refusals: list[Refusal] = []
    fused = _fused(function, facts.precision.of(function, stage.source, stage), refusals)
    if fused is function:
        yield from (refusal.at(place) for refusal in refusals[:1])
    else:
        yield Rewrite(
            replace(stage, functions={"f": simplify(fused)}), "the work on pairs is compiled by XLA", place
        )


def _fused(function: Function, tolerances: Tolerances, refusals: list[Refusal]) -> Function:
    """Return the function with its region compiled, or else with those inside its branches."""
    if not any(map(starts_pairs, function.ops)):
        return function
    try:
        region = region_of(function, tolerances)
    except Refusal as refusal:
        refusals.append(refusal.at(None))
        ops = tuple(
            op.with_bodies(lambda branch: _fused(branch, tolerances, refusals)) if starts_pairs(op) else op
            for op in function.ops
        )
        return function if ops == function.ops else replace(function, ops=ops)
    written = region.written

    def either(*tensors: tf.Tensor) -> list[tf.Tensor]:
        results, are_right = tiles.compiled(region, tensors)
        return graphs.rare_branch(
            are_right, lambda: results, lambda: replay(written, tensors, optimized=False)
        )

    made, results = edit.spliced(either, written.arguments)
    made = tuple(op.with_attrs(**{FALLBACK: True}) if op.type in families.BRANCHES else op for op in made)
    copies = (edit.identity(*pair) for pair in zip(results, written.results, strict=True))
    waits = frozenset().union(*(op.after for op in written.ops))
    new = [replace(op, after=op.after | waits, traceback=written.ops[0].traceback) for op in (*made, *copies)]
    return replace(function, ops=(*region.before, *new, *region.after))
