"""Gather the next batch while a serial map works: `batch | map` becomes `batch | prefetch | map`."""

from tfspeed.compiler.analysis.facts import Facts, batch_size
from tfspeed.compiler.ir import Kind, Map, Stage
from tfspeed.compiler.ir.stages import after
from tfspeed.compiler.passes.concurrency.parallel_map import runs_in_parallel
from tfspeed.compiler.passes.concurrency.prefetch import is_buffered
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite


def read_ahead(stage: Stage, facts: Facts) -> Proposals:
    consumer = facts.downstream[stage].consumer
    if not isinstance(consumer, Map) or runs_in_parallel(consumer) or batch_size(stage) is None:
        return
    is_ahead = is_buffered(stage) or (isinstance(stage, Map) and runs_in_parallel(stage))
    if not is_ahead and not facts.why_not_ahead(stage):
        buffered = after(stage, Kind.PREFETCH, buffer_size=2)
        yield Rewrite(buffered, "the next batch is read while this map works", consumer.place)
