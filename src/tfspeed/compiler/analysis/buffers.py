"""Estimate the memory of the buffers that rewrites add. Those that the user wrote are theirs."""

import math
from collections.abc import Iterable

from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import Kind, Map, Stage, walk
from tfspeed.internals.data import datasets

_MOST_PREFETCHED = 8


def held_bytes(root: Stage, cores: int) -> int:
    return sum(
        depth_of(stage, cores) * buffered_bytes(stage) for stage in walk(root) if depth_argument(stage)
    )


def largest_element_bytes(stages: Iterable[Stage]) -> int:
    return max(map(buffered_bytes, stages), default=0)


def depth_argument(stage: Stage) -> str | None:
    """Return the argument that sizes an added buffer. Ours are numbers, and the user's are tensors."""
    name = "buffer_size" if stage.kind is Kind.PREFETCH else "num_parallel_calls"
    added = isinstance(stage, Map) or stage.kind is Kind.PREFETCH
    return name if added and type(stage.arguments.get(name)) is int else None


def depth_of(stage: Stage, cores: int) -> int:
    depth = stage.number(str(depth_argument(stage)))
    return depth if depth > 0 else _MOST_PREFETCHED if stage.kind is Kind.PREFETCH else cores


def buffered_bytes(stage: Stage) -> int:
    """Return the bytes of one element. An unknown size, other than the batch's, counts as one."""
    total = 0
    for part in datasets.flat_specs(stage.spec):
        sizes = list(part.shape) if part.shape.rank else [1]
        total += (sizes[0] or batch_size(stage) or 1) * math.prod(n or 1 for n in sizes[1:]) * part.dtype.size
    return total
