"""Work on examples, not batches: `shuffle | batch | map(f)` becomes `shuffle | map(f of one) | batch`.

That gains nothing by itself. But the cache looks up examples, not batches, and can then keep `f`.
Keras's loaders batch inside, and leave their users no other place for it.
"""

from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.caching import region
from tfspeed.compiler.analysis.caching.recurrence import reads_of_each, recurrence
from tfspeed.compiler.analysis.facts import Facts, element_bytes
from tfspeed.compiler.analysis.numerics.kernels import same_anywhere
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Function, Kind, Op, Trait, Value, can_fail, edit, families, function_effect
from tfspeed.compiler.ir.effects import fails_on_values
from tfspeed.compiler.ir.stages import Batch, Map, Stage, stacked_spec, with_function
from tfspeed.compiler.rewriting import runs
from tfspeed.compiler.rewriting.cache_sites import LEAST_READS
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.compiler.rewriting.rowwise import of_one_example
from tfspeed.compiler.vectorize.rounding import RoundingSensitiveOps
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal


def unbatch_map(stage: Stage, facts: Facts) -> Proposals:
    if not facts.access.cache or not runs.is_editable(stage):
        return
    path = [stage]
    # Whole batches are picked by their place when held-out data is split in two.
    while runs.is_editable(batch := path[0].source) or batch.has(Trait.KEEPS_ORDER | Trait.PICKS_BY_PLACE):
        path.insert(0, batch)
    if type(batch) is not Batch or batch.drops_remainder or batch.size < 2:
        return
    maps = [member for member in path if isinstance(member, Map)]
    if not any(region.is_costly(op) for member in maps for op in member.function.ops):
        return
    if recurrence(batch.source).why_not or reads_of_each(stage, facts, None) < LEAST_READS:
        return
    if facts.downstream[stage].skips_errors:
        yield Refusal("ignore-errors", "a bad example would take other examples with it", stage.place)
        return

    result, buffer = batch.source, []
    # A cache keeps one run of maps, which a loader's prefetch would cut in two.
    if result.kind is Kind.PREFETCH and not any(function_effect(member.function) for member in maps):
        result, buffer = result.source, [result]
    for member in maps:
        if (function := _for_each(member.function, result, batch)) is None:
            return
        if _rounds_another_way(function, member, facts):
            reason = "on single examples it could round another way where that matters"
            yield Refusal("rounding", reason, member.place)
            return
        sees_more = any(earlier.has(Trait.PICKS_BY_PLACE) for earlier in path[: path.index(member)])
        if sees_more and any(map(_fails_on_some_examples, function.ops)):
            yield Refusal("errors", "it could fail on a batch that is skipped before it", member.place)
            return
        result = runs.without_reading_ahead(with_function(member, result, function), stage, facts)
    # A result that is larger than its example would push others out of the cache.
    of_text = any(part.dtype == tf.string for part in datasets.flat_specs(batch.spec))
    taken = tuple(value.spec for value in _pinned(maps[0].function, batch.source))
    if not of_text and element_bytes(result.spec) > element_bytes(taken):
        return
    for passed in (*buffer, batch, *path):
        if passed not in maps:
            spec = stacked_spec(result.spec) if passed is batch else result.spec
            result = replace(passed, inputs=(result,), spec=spec)
    yield Rewrite(result, "it runs on each example before the batch, where it can be cached", stage.place)


def _rounds_another_way(for_each: Function, stage: Map, facts: Facts) -> bool:
    tolerances = facts.precision.of(for_each, stage.source, stage)
    casts = (op for op in for_each.ops if op.type == "Cast")
    is_sensitive = RoundingSensitiveOps.among(for_each, tolerances) != RoundingSensitiveOps()
    return is_sensitive or not all(same_anywhere(op, tolerances.ranges) for op in casts)


def _fails_on_some_examples(op: Op) -> bool:
    # Of the ops that work on rows, one on numbers of fixed shapes fails for all or none, or divides.
    varied = any(not value.given and value.nbytes is None for value in op.inputs)
    return can_fail(op) and (varied or fails_on_values(op))


def _for_each(function: Function, source: Stage, batch: Batch) -> Function | None:
    length, pinned = batch.source.length, _pinned(function, source)
    # Only a function that asks for a shape could treat a last batch of unforeseen size in another way.
    if length < 0 and any(op.type in families.SHAPE_QUERIES for op in function.all_ops()):
        return None
    if not all(value.static and value.dtype != tf.variant for value in pinned):
        return None
    sizes = {batch.size, max(length, 0) % batch.size} - {0, 1}
    if (one := of_one_example(function, [value.shape for value in pinned], sizes)) is None:
        return None
    given = tuple(Value(part.dtype, part.shape) for part in datasets.flat_specs(source.spec))

    def checked(*parts: tf.Tensor) -> list[tf.Tensor]:
        return [tf.ensure_shape(part, value.shape) for part, value in zip(parts, pinned, strict=True)]

    checks, examples = edit.spliced(checked, given)
    ops, results = edit.applied(one, examples)
    return simplify(Function(given, (*checks, *ops), results))


def _pinned(function: Function, source: Stage) -> list[Value]:
    """Return the parts of an example, with 1 for an open size that the function squeezes."""
    parts = []
    for part, argument in zip(datasets.flat_specs(source.spec), function.arguments, strict=True):
        shape = part.shape
        for op in function.consumers.get(argument, ()):
            if op.type == "Squeeze" and shape.rank:
                squeezed = {axis % (shape.rank + 1) - 1 for axis in op.attr("squeeze_dims")}
                shape = tf.TensorShape([1 if n is None and i in squeezed else n for i, n in enumerate(shape)])
        parts.append(Value(part.dtype, shape))
    return parts
