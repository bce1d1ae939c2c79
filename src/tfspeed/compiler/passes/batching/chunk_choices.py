"""Choose among a mixture's branches in chunks: `random | batch(2) | map(draw)` gets 32 draws in one function.

`sample_from_datasets` calls a function for each example, which can cost more than all the rest. The same op
runs on the same seeds, so the choices are the same. Nothing can tell how far the seeds have been read.
"""

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.backend.emit import replay
from tfspeed.compiler.ir import Batch, Kind, Map, Stage
from tfspeed.compiler.ir.read import trace
from tfspeed.compiler.ir.stages import after, mapped, stacked_spec
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite

_CHOICES = 32


def chunk_choices(chooser: Stage, facts: Facts) -> Proposals:
    if facts.access.distributed or not isinstance(chooser, Map) or type(seeds := chooser.source) is not Batch:
        return
    if seeds.size != 2 or seeds.source.kind is not Kind.RANDOM:
        return
    ops = chooser.function.ops
    if [op.type for op in ops] != ["StatelessMultinomial", "Squeeze"] or chooser.function.results != ops[
        1
    ].outputs:
        return
    if not all(value.given for value in ops[0].inputs[:2]) or not ops[1].outputs[0].static:
        return

    def choose(pairs: tf.Tensor) -> list[tf.Tensor]:
        count = tf.shape(pairs)[0]  # Only a probe's seeds come to an end.
        each = tf.unstack(tf.pad(pairs, [[0, _CHOICES - count], [0, 0]]), _CHOICES)
        return [tf.stack([replay(chooser.function, [pair], optimized=False)[0] for pair in each])[:count]]

    chunks = after(seeds, Kind.BATCH, stacked_spec(seeds.spec), batch_size=_CHOICES, drop_remainder=False)
    chosen = mapped(chunks, trace(choose, chunks.spec), None).with_arguments(force_synchronous=True)
    choices = after(chosen, Kind.UNBATCH, chooser.spec, cannot_fail=True)
    yield Rewrite(choices, f"sample_from_datasets draws {_CHOICES} choices in one call")
