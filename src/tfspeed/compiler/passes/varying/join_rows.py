"""Join rows and cut them anew without taking them apart: `unbatch | batch(n)` becomes `rebatch(n)`.

That is how texts become blocks of n tokens. A `flat_map` of `from_tensor_slices` counts as an `unbatch`.
"""

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Batch, Function, Kind, Map, Stage, families, function_effect
from tfspeed.compiler.ir.stages import after, mapped
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.compiler.vectorize.prepare.unchecked_shapes import may_break_its_shape
from tfspeed.compiler.vectorize.ragged import layout
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal


def join_rows(stage: Stage, facts: Facts) -> Proposals:
    # tf.distribute splits the batches of a rebatch between replicas in another way.
    if type(stage) is not Batch or stage.size < 2 or facts.access.distributed:
        return
    source = stage.source
    while (
        isinstance(source, Map)
        and not source.function.ops
        and source.function.results == source.function.arguments
    ):
        source = source.source
    if (rows := _taken_apart_by(source)) is None:
        return
    parts = datasets.flat_specs(source.spec)
    if not all(layout.is_dense(part) and 0 not in part.shape for part in parts) or may_break_its_shape(rows):
        return
    if facts.downstream[stage].skips_errors:
        yield Refusal("ignore-errors", "a bad row would take other examples with it", source.place)
        return
    joined = after(
        rows, Kind.REBATCH, stage.spec, batch_sizes=[stage.size], drop_remainder=stage.drops_remainder
    )
    yield Rewrite(joined, "rows are joined and cut without being taken apart", source.place)


def _taken_apart_by(stage: Stage) -> Stage | None:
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
    return mapped(stage.source, Function(function.arguments, others, slices.inputs), stage.place)
