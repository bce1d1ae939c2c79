"""Gather whole batches: `slices | shuffle | batch` becomes `range | shuffle | batch | map(gather)`.

A shuffle's order does not depend on what it holds. The arrays are captured, not copied.
"""

from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Batch, Function, Kind, Op, Source, Stage, Trait, Value, edit, families
from tfspeed.compiler.ir.stages import mapped
from tfspeed.compiler.rewriting import runs
from tfspeed.compiler.rewriting.chain import composed
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal

_LEAST_BATCH = 4
_INDEX = tf.TensorSpec([], tf.int64)


def gather_rows(stage: Stage, facts: Facts) -> Proposals:
    """Propose a gather for a batch, or inside the map that follows the batch."""
    merges = runs.is_editable(stage)
    batch = stage.source if merges else stage
    if type(batch) is not Batch or batch.size < _LEAST_BATCH:
        return
    consumer = facts.downstream[batch].consumer
    if not merges and consumer is not None and runs.is_editable(consumer):
        return
    if merges and any(op.type in families.FILE_READS for op in stage.functions["f"].all_ops()):
        return  # Beside reading the files, slicing their names costs nothing.
    stages: list[Stage] = [batch]
    while stages[-1].source.has(Trait.PASSABLE):
        stages.append(stages[-1].source)
    if not (arrays := arrays_of(stages[-1].source)):
        return
    if any(array.dtype == tf.variant for array in arrays):
        yield Refusal("not-dense", "ragged and sparse rows are sliced one by one", stage.place)
        return
    # tf.distribute looks for a list of files to share out among its workers.
    if facts.access.distributed and any(array.dtype == tf.string for array in arrays):
        return

    rows = tf.data.Dataset.range(min(array.shape[0] for array in arrays))
    result: Stage = Source(op=Kind.RANGE.op, spec=_INDEX, owner=rows)
    for earlier in reversed(stages[1:]):
        result = replace(earlier, inputs=(result,), spec=_INDEX)
    indices = Value(tf.int64, datasets.flat_specs(batch.spec)[0].shape[:1])
    result, gather = replace(batch, inputs=(result,), spec=indices.spec), _gathering(arrays, indices)
    if merges:
        new = replace(stage, inputs=(result,), functions={"f": composed([gather, stage.functions["f"]])})
    else:
        new = runs.without_reading_ahead(mapped(result, gather, None), stage, facts)
    yield Rewrite(new, "each batch is gathered from the arrays at once", stage.place)


def arrays_of(stage: Stage) -> list[tf.Tensor]:
    """Return the arrays whose rows the stage gives in order, if that is what it does."""
    if stage.kind is Kind.ZIP:
        branches = [arrays_of(source) for source in stage.inputs]
        return [array for branch in branches for array in branch] if all(branches) else []
    if not isinstance(stage, Source) or stage.kind is not Kind.SLICES or stage.length < 1:
        return []
    arrays = list(datasets.source_tensors(stage.owner))
    return arrays if all(tf.is_tensor(a) and a.dtype != tf.resource for a in arrays) else []


def _gathering(arrays: list[tf.Tensor], indices: Value) -> Function:
    ops = []
    for array in arrays:
        rows = Value(array.dtype, indices.shape.concatenate(array.shape[1:]))
        gather = Op("Gather", (Value(array.dtype, array.shape, captured=array), indices), (rows,))
        ops.append(gather.with_attrs(Tparams=array.dtype, Tindices=tf.int64))
    return edit.pruned(Function((indices,), tuple(ops), tuple(op.outputs[0] for op in ops)))
