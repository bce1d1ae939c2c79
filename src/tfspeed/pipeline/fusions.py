"""The neighbouring stages that tf.data fuses by itself, where the fused op does not do quite the same.

A map fused with its batch works ahead, and loses other examples after an error. A shuffle fused with a
finite repeat draws one order fewer in each pass, so a seeded one goes on differently in the next.
"""

from collections.abc import Callable

from tfspeed.pipeline.stages import Map, Shuffle, Stage

_MAPS = ("MapDataset", "ParallelMapDatasetV2")
# The argument with which each is removed before any fusing.
_IDLE = {
    "TakeDataset": ("count", -1),
    "SkipDataset": ("count", 0),
    "RepeatDataset": ("count", 1),
    "ShardDataset": ("num_shards", 1),
    "PrefetchDataset": ("buffer_size", 0),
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
    return stage.op in _IDLE and stage.number(_IDLE[stage.op][0]) == _IDLE[stage.op][1]


def reader_past_idle(stage: Stage, consumer_of: Callable[[Stage], Stage | None]) -> Stage | None:
    consumer = consumer_of(stage)
    while consumer is not None and consumer.op in _IDLE and _does_nothing(consumer):
        consumer = consumer_of(consumer)
    return consumer


def fuses_with_batch(source: Stage, batch: Stage) -> bool:
    source = _past_idle(source)
    return (
        source.op in _MAPS
        and batch.op == "BatchDatasetV2"
        and not source.arguments.get("use_unbounded_threadpool")
    )


def fuses_with_seeded_shuffle(stage: Stage) -> bool:
    """Whether it is such a finite repeat."""
    if stage.op != "RepeatDataset" or not stage.inputs or stage.number("count") < 2:
        return False
    source = _past_idle(stage.source)
    return isinstance(source, Shuffle) and source.keeps_state and source.arguments["reshuffle_each_iteration"]
