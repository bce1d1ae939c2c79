"""Gather whole batches: `slices | shuffle | batch` becomes `range | shuffle | batch | map(gather)`.

A shuffle's order does not depend on what it holds. The arrays are captured, not copied.
"""

from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Batch, Function, Op, Stage, Trait, Value, edit, families
from tfspeed.compiler.ir.stages import mapped
from tfspeed.compiler.rewriting import row_numbers, runs
from tfspeed.compiler.rewriting.chain import composed
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal

_LEAST_BATCH = 4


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
    if not (arrays := row_numbers.arrays_of(stages[-1].source, facts)):
        return
    if any(array.dtype == tf.variant for array in arrays):
        yield Refusal("not-dense", "ragged and sparse rows are sliced one by one", stage.place)
        return

    result: Stage = row_numbers.source_of(tf.data.Dataset.range(min(array.shape[0] for array in arrays)))
    for earlier in reversed(stages[1:]):
        result = earlier.reading(result)
    indices = Value(tf.int64, datasets.flat_specs(batch.spec)[0].shape[:1])
    result, gather = replace(batch, inputs=(result,), spec=indices.spec), _gathering(arrays, indices)
    if merges:
        new = replace(stage, inputs=(result,), functions={"f": composed([gather, stage.functions["f"]])})
    else:
        new = runs.without_reading_ahead(mapped(result, gather, None), stage, facts)
    yield Rewrite(new, "each batch is gathered from the arrays at once", stage.place)


def _gathering(arrays: list[tf.Tensor], indices: Value) -> Function:
    ops = []
    for array in arrays:
        rows = Value(array.dtype, indices.shape.concatenate(array.shape[1:]))
        gather = Op("Gather", (row_numbers.captured(array), indices), (rows,))
        ops.append(gather.with_attrs(Tparams=array.dtype, Tindices=tf.int64))
    return edit.pruned(Function((indices,), tuple(ops), tuple(op.outputs[0] for op in ops)))
