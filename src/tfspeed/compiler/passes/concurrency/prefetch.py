"""Let two parts of a pipeline work at the same time, with a buffer between them."""

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts, batch_size
from tfspeed.compiler.ir.kinds import Kind, Trait
from tfspeed.compiler.ir.stages import Map, Stage, after
from tfspeed.compiler.passes.concurrency.parallel_map import runs_in_parallel
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite


def read_ahead(stage: Stage, facts: Facts) -> Proposals:
    """Gather the next batch while a serial map works: `batch | map` becomes `batch | prefetch | map`."""
    consumer = facts.downstream[stage].consumer
    if not isinstance(consumer, Map) or runs_in_parallel(consumer) or batch_size(stage) is None:
        return
    if (
        _is_buffered(stage)
        or (isinstance(stage, Map) and runs_in_parallel(stage))
        or facts.why_not_ahead(stage)
    ):
        return
    yield Rewrite(
        after(stage, Kind.PREFETCH, buffer_size=2), "the next batch is read meanwhile", consumer.place
    )


def prefetch(stage: Stage, facts: Facts) -> Proposals:
    """Make elements while the reader works: `...` becomes `... | prefetch`."""
    if facts.downstream[stage].consumer is not None or _is_buffered(stage):
        return
    if refusal := facts.why_not_ahead(stage):
        yield refusal
    else:
        buffered = after(stage, Kind.PREFETCH, buffer_size=tf.data.AUTOTUNE, legacy_autotune=True)
        yield Rewrite(buffered, "elements are made ahead of the reader")


def _is_buffered(stage: Stage) -> bool:
    while stage.has(Trait.ANNOTATES):
        stage = stage.source
    return stage.kind is Kind.PREFETCH
