"""Do not take an added chunk apart only to batch it: `unbatch | batch` becomes `rebatch`."""

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Batch, Kind, Stage, walk
from tfspeed.compiler.ir.stages import after, substitute


def rebatch(before: Stage, facts: Facts) -> Stage:
    root = facts.root
    if facts.access.distributed:
        return root  # tf.distribute splits the batches of a rebatch between replicas in another way.
    for stage in walk(facts.root):
        if type(stage) is Batch and stage.source.kind is Kind.UNBATCH and stage.source.owner is None:
            arguments = {"batch_sizes": [stage.size], "drop_remainder": stage.drops_remainder}
            root = substitute(root, stage, after(stage.source.source, Kind.REBATCH, stage.spec, **arguments))
    return root
