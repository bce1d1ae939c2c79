"""Notice a rewrite after which tf.data would fuse other stages, where that could be told.

A plain batch gives up at a bad example, and the next batch starts after it. In a batch that is fused with its
map, a bad example fills its place: the rest of that batch is read, not mapped, and dropped.
"""

from tfspeed.pipeline import fusions
from tfspeed.pipeline.facts import Facts
from tfspeed.pipeline.graph.effects import DRAWS_IN_ORDER, OBSERVABLE, can_fail
from tfspeed.pipeline.stages import IN_MEMORY, Batch, Opaque, Source, Stage, substitute, walk

_OTHER_EXAMPLES = ("ignore-errors", "a bad example would take other examples of its batch with it")
_AHEAD = ("read-ahead", "tf.data would fuse a map with its batch, and then read ahead")
_OTHER_ORDERS = ("order", "parted from its repeat, a seeded shuffle would give other orders in later passes")


def why_not(root: Stage, old: Stage, new: Stage, facts: Facts) -> tuple[str, str] | None:
    """A code and a reason, where `new` cannot take the place of `old`."""
    if (fused := _fused_repeats(root)) and fused - _fused_repeats(substitute(root, old, new)):
        return _OTHER_ORDERS
    later = fusions.reader_past_idle(old, lambda stage: facts.downstream[stage].consumer)
    if not isinstance(batch := old if isinstance(old, Batch) else later, Batch):
        return None
    if batch is old:
        rebuilt = next((stage for stage in walk(new) if isinstance(stage, Batch)), None)
        now = rebuilt is not None and fusions.fuses_with_batch(rebuilt.source, rebuilt)
    else:
        now = fusions.fuses_with_batch(new, batch)
    before, effects = fusions.fuses_with_batch(batch.source, batch), facts.effects[batch]
    drops = facts.downstream[batch].skips_errors and _may_fail(batch)
    if drops and (now != before or (now and effects & (DRAWS_IN_ORDER | OBSERVABLE))):
        return _OTHER_EXAMPLES
    seen = effects & OBSERVABLE and facts.downstream[batch].stops_early
    return _AHEAD if now and not before and seen else None


def _fused_repeats(root: Stage) -> set[int]:
    return {id(stage.owner) for stage in walk(root) if fusions.fuses_with_seeded_shuffle(stage)}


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
