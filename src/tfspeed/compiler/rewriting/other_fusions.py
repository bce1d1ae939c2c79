"""Notice a rewrite after which tf.data would fuse other stages, where that could be told.

A plain batch gives up at a bad example, and the next batch starts after it. In a batch that is fused with its
map, a bad example fills its place: the rest of that batch is read, not mapped, and dropped.
"""

from tfspeed.compiler.analysis import fusions
from tfspeed.compiler.analysis.facts import Facts, may_fail
from tfspeed.compiler.ir.effects import DRAWS_IN_ORDER, OBSERVABLE
from tfspeed.compiler.ir.stages import Batch, Stage, substitute, walk
from tfspeed.refusal import Refusal

_OTHER_EXAMPLES = Refusal("ignore-errors", "a bad example would take other examples of its batch with it")
_AHEAD = Refusal("read-ahead", "tf.data would fuse a map with its batch, and then read ahead")
_OTHER_ORDERS = Refusal(
    "order", "parted from its repeat, a seeded shuffle would give other orders in later epochs"
)
_OTHER_TIMES = Refusal("read-ahead", "parted from its repeat, a shuffle would read the next repetition later")


def why_not(root: Stage, old: Stage, new: Stage, facts: Facts) -> Refusal | None:
    """Return a refusal if tf.data would fuse other stages with `new` in the place of `old`."""
    if why := _why_not_parted(root, old, new, facts):
        return why
    later = fusions.reader_past_idle(old, facts)
    if not isinstance(batch := old if isinstance(old, Batch) else later, Batch):
        return None
    if batch is old:
        rebuilt = next((stage for stage in walk(new) if isinstance(stage, Batch)), None)
        now = rebuilt is not None and fusions.fuses_with_batch(rebuilt.source, rebuilt)
    else:
        now = fusions.fuses_with_batch(new, batch)
    before, effects = fusions.fuses_with_batch(batch.source, batch), facts.effects[batch]
    drops = facts.downstream[batch].skips_errors and may_fail(batch)
    if drops and (now != before or (now and effects & (DRAWS_IN_ORDER | OBSERVABLE))):
        return _OTHER_EXAMPLES
    seen = effects & OBSERVABLE and facts.downstream[batch].stops_early
    return _AHEAD if now and not before and seen else None


def _why_not_parted(root: Stage, old: Stage, new: Stage, facts: Facts) -> Refusal | None:
    """Return a refusal if the rewrite parts a shuffle from its repeat, where that could be told."""
    # Nothing makes tf.data fuse a shuffle with a repeat once a map stands between them.
    if not (repeats := list(filter(fusions.fuses_with_shuffle, walk(root)))):
        return None
    kept = {id(s.owner) for s in filter(fusions.fuses_with_shuffle, walk(substitute(root, old, new)))}
    for repeat in repeats:
        if id(repeat.owner) in kept:
            continue
        if fusions.changes_orders(repeat):
            return _OTHER_ORDERS
        if fusions.shows_reading_ahead(repeat):
            return _OTHER_TIMES
        if facts.downstream[repeat].skips_errors and may_fail(repeat):
            return _OTHER_EXAMPLES
    return None
