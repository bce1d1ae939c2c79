"""Recognise the stages that tf.data fuses by itself, where the fused op does not do quite the same.

A map fused with its batch works ahead, and loses other examples after an error. A plain batch gives up at a
bad example, and the next starts after it; a fused one reads the rest of that batch, and drops it unmapped.

A shuffle fused with a repeat fills its buffer from the next repetition while it hands out this one, so errors
and effects come sooner. If the repeat is finite it also draws one order fewer in each epoch, so a seeded one
goes on differently in the next.
"""

from tfspeed.compiler.analysis.facts import Facts, may_fail, own_effect
from tfspeed.compiler.ir import Batch, Kind, Map, Shuffle, Stage, Trait, walk
from tfspeed.compiler.ir.effects import DRAWS_IN_ORDER, OBSERVABLE
from tfspeed.compiler.ir.stages import ENDLESS, substitute
from tfspeed.refusal import Refusal

# The argument with which each is removed before any fusing.
_IDLE = {
    Kind.TAKE: ("count", -1),
    Kind.SKIP: ("count", 0),
    Kind.REPEAT: ("count", 1),
    Kind.SHARD: ("num_shards", 1),
    Kind.PREFETCH: ("buffer_size", 0),
}
_OTHER_EXAMPLES = Refusal("ignore-errors", "a bad example would take other examples of its batch with it")
_AHEAD = Refusal("read-ahead", "tf.data would fuse a map with its batch, and then read ahead")
_OTHER_ORDERS = Refusal(
    "order", "separated from its repeat(), a seeded shuffle would give other orders in later epochs"
)
_OTHER_TIMES = Refusal(
    "read-ahead", "separated from its repeat(), a shuffle would read the next repetition later"
)


def _past_idle(stage: Stage) -> Stage:
    while _does_nothing(stage):
        stage = stage.source
    return stage


def _does_nothing(stage: Stage) -> bool:
    if not stage.inputs:
        return False
    if isinstance(stage, Map):
        return not stage.function.ops and stage.function.results == stage.function.arguments
    return stage.kind in _IDLE and stage.number(_IDLE[stage.kind][0]) == _IDLE[stage.kind][1]


def _reader_past_idle(stage: Stage, facts: Facts) -> Stage | None:
    return next((s for s in facts.later_stages(stage) if not (s.kind in _IDLE and _does_nothing(s))), None)


def _fuses_with_batch(source: Stage, batch: Stage) -> bool:
    source = _past_idle(source)
    is_bounded = not source.arguments.get("use_unbounded_threadpool")
    return source.has(Trait.MAPS) and batch.kind is Kind.BATCH and is_bounded


def fuses_with_shuffle(stage: Stage) -> bool:
    """Return whether it is a repeat right behind a shuffle that ends."""
    if stage.kind is not Kind.REPEAT or not stage.inputs or stage.number("count") in (0, 1):
        return False
    source = _past_idle(stage.source)
    return isinstance(source, Shuffle) and source.length != ENDLESS


def changes_data(repeat: Stage) -> bool:
    """Return whether a program could tell, even without errors, if the repeat is fused with its shuffle."""
    return _changes_orders(repeat) or _shows_reading_ahead(repeat)


def _changes_orders(repeat: Stage) -> bool:
    """Return whether fusing the repeat with its shuffle gives other orders in later epochs."""
    shuffle = _past_idle(repeat.source)
    assert isinstance(shuffle, Shuffle)
    is_finite = repeat.number("count") > 1
    return is_finite and shuffle.keeps_state and shuffle.arguments["reshuffle_each_iteration"]


def _shows_reading_ahead(repeat: Stage) -> bool:
    """Return whether anything could tell how far the repeat's shuffle has read."""
    return any(own_effect(stage) & (DRAWS_IN_ORDER | OBSERVABLE) for stage in walk(repeat.source))


def why_not_replaced(old: Stage, new: Stage, facts: Facts) -> Refusal | None:
    """Return a refusal if tf.data would fuse other stages with `new` in the place of `old`."""
    if why := _why_not_parted(old, new, facts):
        return why
    later = _reader_past_idle(old, facts)
    if not isinstance(batch := old if isinstance(old, Batch) else later, Batch):
        return None
    if batch is old:
        rebuilt = next((stage for stage in walk(new) if isinstance(stage, Batch)), None)
        now = rebuilt is not None and _fuses_with_batch(rebuilt.source, rebuilt)
    else:
        now = _fuses_with_batch(new, batch)
    before, effects = _fuses_with_batch(batch.source, batch), facts.effects[batch]
    drops = facts.downstream[batch].skips_errors and may_fail(batch)
    if drops and (now != before or (now and effects & (DRAWS_IN_ORDER | OBSERVABLE))):
        return _OTHER_EXAMPLES
    seen = effects & OBSERVABLE and facts.downstream[batch].stops_early
    return _AHEAD if now and not before and seen else None


def _why_not_parted(old: Stage, new: Stage, facts: Facts) -> Refusal | None:
    """Return a refusal if the rewrite parts a shuffle from its repeat, where that could be told."""
    # Nothing makes tf.data fuse a shuffle with a repeat once a map stands between them.
    if not (repeats := list(filter(fuses_with_shuffle, walk(facts.root)))):
        return None
    kept = {id(s.owner) for s in filter(fuses_with_shuffle, walk(substitute(facts.root, old, new)))}
    for repeat in repeats:
        if id(repeat.owner) in kept:
            continue
        if _changes_orders(repeat):
            return _OTHER_ORDERS
        if _shows_reading_ahead(repeat):
            return _OTHER_TIMES
        if facts.downstream[repeat].skips_errors and may_fail(repeat):
            return _OTHER_EXAMPLES
    return None
