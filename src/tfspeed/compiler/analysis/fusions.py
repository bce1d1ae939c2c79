"""Recognise the stages that tf.data fuses by itself, where the fused op does not do quite the same.

A map fused with its batch works ahead, and loses other examples after an error. A shuffle fused with a
repeat fills its buffer from the next repetition while it hands out this one, so errors and effects come
sooner. If the repeat is finite it also draws one order fewer in each epoch, so a seeded one goes on
differently in the next.
"""

from tfspeed.compiler.analysis.facts import Facts, own_effect
from tfspeed.compiler.ir.effects import DRAWS_IN_ORDER, OBSERVABLE
from tfspeed.compiler.ir.kinds import Kind, Trait
from tfspeed.compiler.ir.stages import ENDLESS, Map, Shuffle, Stage, walk

# The argument with which each is removed before any fusing.
_IDLE = {
    Kind.TAKE: ("count", -1),
    Kind.SKIP: ("count", 0),
    Kind.REPEAT: ("count", 1),
    Kind.SHARD: ("num_shards", 1),
    Kind.PREFETCH: ("buffer_size", 0),
}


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


def reader_past_idle(stage: Stage, facts: Facts) -> Stage | None:
    return next((s for s in facts.later_stages(stage) if not (s.kind in _IDLE and _does_nothing(s))), None)


def fuses_with_batch(source: Stage, batch: Stage) -> bool:
    source = _past_idle(source)
    return (
        source.has(Trait.MAPS)
        and batch.kind is Kind.BATCH
        and not source.arguments.get("use_unbounded_threadpool")
    )


def fuses_with_shuffle(stage: Stage) -> bool:
    """Return whether it is a repeat right behind a shuffle that ends."""
    if stage.kind is not Kind.REPEAT or not stage.inputs or stage.number("count") in (0, 1):
        return False
    source = _past_idle(stage.source)
    return isinstance(source, Shuffle) and source.length != ENDLESS


def changes_orders(repeat: Stage) -> bool:
    """Return whether fusing the repeat with its shuffle gives other orders in later epochs."""
    shuffle = _past_idle(repeat.source)
    assert isinstance(shuffle, Shuffle)
    return (
        repeat.number("count") > 1 and shuffle.keeps_state and shuffle.arguments["reshuffle_each_iteration"]
    )


def shows_reading_ahead(repeat: Stage) -> bool:
    """Return whether anything could tell how far the repeat's shuffle has read."""
    return any(own_effect(stage) & (DRAWS_IN_ORDER | OBSERVABLE) for stage in walk(repeat.source))
