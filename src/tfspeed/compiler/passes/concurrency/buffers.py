"""Hold the buffers that rewrites add to the memory budget. Those that the user wrote are theirs."""

import math
from collections.abc import Iterable

import tensorflow as tf

from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir.kinds import Kind
from tfspeed.compiler.ir.stages import Map, Stage, in_series, substitute, walk
from tfspeed.internals.data import datasets
from tfspeed.machine.cpu import usable_cores
from tfspeed.runtime import memory
from tfspeed.runtime.cache.store import stores_of

_MOST_PREFETCHED = 8


def within_budget(root: Stage, budget: int | None) -> Stage:
    # A candidate's caches have not yet claimed their share.
    caches = sum(store.lacking() for store in stores_of(root))
    # They take it from idle caches if they must.
    idle = memory.reclaimable() if any(not store.storage.room for store in stores_of(root)) else 0
    ours = [(stage, name) for stage in walk(root) if (name := _depth_argument(stage)) is not None]
    room = max(memory.unclaimed(budget, idle) - caches, 0) // max(len(ours), 1)
    for stage, name in ours:
        fitting = room // max(_element_bytes(stage), 1)
        if not fitting:
            root = substitute(root, stage, in_series(stage) if isinstance(stage, Map) else stage.source)
        elif fitting < _depth(stage) or (name == "buffer_size" and stage.number(name) == tf.data.AUTOTUNE):
            limited = stage.with_arguments(**{name: min(fitting, _depth(stage))}, legacy_autotune=False)
            root = substitute(root, stage, limited)
    return root


def held_bytes(root: Stage) -> int:
    return sum(_depth(stage) * _element_bytes(stage) for stage in walk(root) if _depth_argument(stage))


def largest_element_bytes(stages: Iterable[Stage]) -> int:
    return max(map(_element_bytes, stages), default=0)


def _depth_argument(stage: Stage) -> str | None:
    """The user's arguments are tensors, and ours are numbers."""
    name = "buffer_size" if stage.kind is Kind.PREFETCH else "num_parallel_calls"
    added = isinstance(stage, Map) or stage.kind is Kind.PREFETCH
    return name if added and type(stage.arguments.get(name)) is int else None


def _depth(stage: Stage) -> int:
    depth = stage.number(str(_depth_argument(stage)))
    return depth if depth > 0 else _MOST_PREFETCHED if stage.kind is Kind.PREFETCH else usable_cores()


def _element_bytes(stage: Stage) -> int:
    """A size that is not known, other than the batch's, counts as one."""
    total = 0
    for part in datasets.flat_specs(stage.spec):
        sizes = list(part.shape) if part.shape.rank else [1]
        total += (sizes[0] or batch_size(stage) or 1) * math.prod(n or 1 for n in sizes[1:]) * part.dtype.size
    return total
