"""Make elements while the reader works: `...` becomes `... | prefetch`."""

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Kind, Stage, Trait
from tfspeed.compiler.ir.stages import after
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite


def prefetch(stage: Stage, facts: Facts) -> Proposals:
    if facts.downstream[stage].consumer is not None or is_buffered(stage):
        return
    if refusal := facts.why_not_ahead(stage):
        yield refusal
    else:
        buffered = after(stage, Kind.PREFETCH, buffer_size=tf.data.AUTOTUNE, legacy_autotune=True)
        yield Rewrite(buffered, "the next elements are made while this one is in use")


def is_buffered(stage: Stage) -> bool:
    while stage.has(Trait.ANNOTATES):
        stage = stage.source
    return stage.kind is Kind.PREFETCH
