"""Join rows and cut them anew without taking them apart: `unbatch | batch(n)` becomes `rebatch(n)`.

That is how texts become blocks of n tokens. A `flat_map` of `from_tensor_slices` counts as an `unbatch`.
"""

import itertools

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Batch, Function, Kind, Map, Stage, families, function_effect
from tfspeed.compiler.ir.read import trace
from tfspeed.compiler.ir.stages import after, mapped
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.compiler.rewriting.runs import without_reading_ahead
from tfspeed.compiler.vectorize.call import require
from tfspeed.compiler.vectorize.prepare.unchecked_shapes import may_break_its_shape
from tfspeed.compiler.vectorize.ragged import layout, packed
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal


def join_rows(stage: Stage, facts: Facts) -> Proposals:
    # tf.distribute splits the batches of a rebatch between replicas in another way.
    if type(stage) is not Batch or stage.size < 2 or facts.access.distributed:
        return
    source = _past_idle_maps(stage.source)
    if (rows := _taken_apart_by(source, facts)) is None:
        return
    parts = datasets.flat_specs(source.spec)
    if not all(layout.is_dense(part) and 0 not in part.shape for part in parts) or may_break_its_shape(rows):
        return
    if facts.downstream[stage].skips_errors:
        yield Refusal("ignore-errors", "a bad row would take other examples with it", source.place)
        return
    joined = after(
        _by_chunks(rows),
        Kind.REBATCH,
        stage.spec,
        batch_sizes=[stage.size],
        drop_remainder=stage.drops_remainder,
    )
    yield Rewrite(joined, "rows are joined and cut without being taken apart", source.place)


def _past_idle_maps(stage: Stage) -> Stage:
    while (
        isinstance(stage, Map)
        and not stage.function.ops
        and stage.function.results == stage.function.arguments
    ):
        stage = stage.source
    return stage


def _by_chunks(rows: Stage) -> Stage:
    """Return the rows joined chunk by chunk, if an earlier pass has made them in chunks."""
    last = _past_idle_maps(rows)
    if not isinstance(last, Map) or last.source.kind is not Kind.UNBATCH or last.source.owner is not None:
        return rows
    unpack, chunks = last.function, last.source.source
    pairs = [(op.inputs[0], op.outputs[0]) for op in unpack.ops if packed.unpacks_a_row(op)]
    if len(pairs) < len(unpack.ops) or pairs != list(itertools.zip_longest(unpack.arguments, unpack.results)):
        return rows

    def joined(*variants: tf.Tensor) -> list[tf.Tensor]:
        first, *others = map(packed.unpacked, variants, unpack.results)
        for other in others:
            require(other.lengths == first.lengths, "Input elements must have the same length in each part")
        return [part.values for part in (first, *others)]

    return mapped(chunks, trace(joined, datasets.flat_specs(chunks.spec)), last.place)


def _taken_apart_by(stage: Stage, facts: Facts) -> Stage | None:
    if stage.kind is Kind.UNBATCH and stage.inputs:
        return stage.source
    if stage.kind is not Kind.FLAT_MAP or not stage.functions or stage.too_large:
        return None
    function = simplify(stage.functions["f"])
    slices = function.producers.get(function.results[0])
    others = tuple(op for op in function.ops if op is not slices)
    if slices is None or slices.type != Kind.SLICES.op or function_effect(function):
        return None
    if any(op.type in families.DATASET_BUILDERS or op.bodies for op in others):
        return None
    if not others and slices.inputs == function.arguments:
        return stage.source
    rows = mapped(stage.source, Function(function.arguments, others, slices.inputs), stage.place)
    return without_reading_ahead(rows, stage, facts)
