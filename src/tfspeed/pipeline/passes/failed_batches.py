"""Notice a rewrite that would make `batch | ignore_errors` drop other examples.

A plain batch gives up at a bad example, and the next batch starts after it. But tf.data fuses a map
with the batch that follows it, and then a bad example fills its place: the rest of that batch is
read, not mapped, and dropped.
"""

from tfspeed.pipeline.facts import Facts
from tfspeed.pipeline.graph.effects import DRAWS_IN_ORDER, OBSERVABLE, can_fail
from tfspeed.pipeline.stages import IN_MEMORY, Batch, Opaque, Source, Stage, walk

OTHER_EXAMPLES = ("ignore-errors", "a bad example would take other examples of its batch with it")
_MAPS = ("MapDataset", "ParallelMapDatasetV2")


def drops_others(old: Stage, new: Stage, facts: Facts) -> bool:
    """Whether putting `new` in the place of `old` changes what a failing batch takes with it."""
    batch = old if isinstance(old, Batch) else facts.downstream[old].consumer
    if not isinstance(batch, Batch) or not facts.downstream[batch].skips_errors or not _may_fail(batch):
        return False
    if batch is old:
        rebuilt = next(stage for stage in walk(new) if isinstance(stage, Batch))
        fused = _are_fused(rebuilt.source, rebuilt)
    else:
        fused = _are_fused(new, batch)
    if fused != _are_fused(batch.source, batch):
        return True
    return fused and bool(facts.effects[batch] & (DRAWS_IN_ORDER | OBSERVABLE))


def _are_fused(source: Stage, batch: Batch) -> bool:
    return source.op in _MAPS and batch.op == "BatchDatasetV2"


def _may_fail(end: Stage) -> bool:
    waiting = [end]
    while waiting:
        if (stage := waiting.pop()).op == "IgnoreErrorsDataset":
            continue
        if isinstance(stage, Opaque | Source) and stage.op not in IN_MEMORY:
            return True
        if any(can_fail(op) for function in stage.functions.values() for op in function.ops):
            return True
        waiting.extend(stage.inputs)
    return False
