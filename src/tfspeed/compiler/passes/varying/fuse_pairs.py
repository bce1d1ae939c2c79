"""Compile the matching of anchors with boxes: `map(overlaps; argmax; targets)` becomes `map(xla(all three))`.

It is for any work on all pairs of a long table and a list whose length differs between examples. The ops as
written are kept for an example whose list is empty or very long, or holds odd numbers such as NaN.
"""

from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.backend.emit import replay
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Map, Stage, edit, place_of_op
from tfspeed.compiler.rewriting.pairs import tiles
from tfspeed.compiler.rewriting.pairs.region import region_of, starts_pairs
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
    if (first := next(filter(starts_pairs, function.ops), None)) is None:
        return
    place = place_of_op(first) or stage.place
    if facts.errors_race_draws(stage, function):
        yield OTHER_DRAWS.at(place)
        return
    try:
        region = region_of(function, facts.precision.of(function, stage.source, stage))
    except Refusal as refusal:
        yield refusal.at(place)
        return
    written = region.written

    def either(*tensors: tf.Tensor) -> list[tf.Tensor]:
        results, are_right = tiles.compiled(region, tensors)
        return graphs.rare_branch(
            are_right, lambda: results, lambda: replay(written, tensors, optimized=False)
        )

    ops, results = edit.spliced(either, written.arguments)
    copies = (edit.identity(*pair) for pair in zip(results, written.results, strict=True))
    waits = frozenset().union(*(op.after for op in written.ops))
    new = [replace(op, after=op.after | waits, traceback=first.traceback) for op in (*ops, *copies)]
    function = simplify(replace(function, ops=(*region.before, *new, *region.after)))
    yield Rewrite(
        replace(stage, functions={"f": function}), f"{len(written.ops)} ops on pairs compiled by XLA", place
    )
