"""Give each position of a pair or a triple a look-up of its own. Equal work then shares one storage."""

from collections.abc import Hashable
from dataclasses import replace

from tfspeed.compiler.analysis.caching.identity import identity
from tfspeed.compiler.analysis.caching.recurrence import joined, origins_in
from tfspeed.compiler.ir import Function, Op, edit
from tfspeed.compiler.ir.ops import CacheSpec
from tfspeed.compiler.rewriting.chain import Chain


def for_each_position(cache: CacheSpec, chain: Chain) -> list[CacheSpec]:
    """Return the cache cut into those parts that do not come round together, or that are the same work."""
    body, origins = cache.body, origins_in(chain.function, chain.source)
    groups: dict[Hashable, set[Op]] = {}
    pieces = [_part_of(body, ops) for ops in _unconnected(body)]
    # A file that is the first of one pair is often the second of another.
    names = [identity(piece) if any(op.type == "ReadFile" for op in piece.ops) else None for piece in pieces]
    for piece, name in zip(pieces, names, strict=True):
        has_a_twin = name is not None and names.count(name) > 1
        key = piece.arguments if has_a_twin else joined(map(origins.get, piece.arguments))
        groups.setdefault(key, set()).update(piece.ops)
    parts = [_part_of(body, ops) for ops in groups.values()]
    if len(parts) < 2 or not all(part.arguments and part.results for part in parts):
        return [cache]
    sizes = [
        sum(value.nbytes or cache.example_bytes / len(parts) for value in part.results) for part in parts
    ]
    return [_share_of(cache, part, size / sum(sizes)) for part, size in zip(parts, sizes, strict=True)]


def _share_of(cache: CacheSpec, part: Function, share: float) -> CacheSpec:
    name = identity(part) if cache.on_disk else None
    return replace(
        cache,
        body=part,
        room=int(cache.room * share),
        on_disk=(cache.on_disk[0], name) if cache.on_disk and name else None,
        example_bytes=cache.example_bytes * share,
        example_seconds=cache.example_seconds * share,
    )


def _unconnected(body: Function) -> list[set[Op]]:
    """Return the groups of ops of which none needs or waits for an op of another."""
    groups: list[tuple[set[object], set[Op]]] = []
    for op in body.ops:
        links, members = (
            {op.done, *op.after, *op.outputs, *(v for v in op.inputs if v in body.producers)},
            {op},
        )
        for group in [group for group in groups if not links.isdisjoint(group[0])]:
            groups.remove(group)
            links, members = links | group[0], members | group[1]
        groups.append((links, members))
    return [members for _, members in groups]


def _part_of(body: Function, ops: set[Op]) -> Function:
    inside = [op for op in body.ops if op in ops]
    results = tuple(value for value in body.results if body.producers[value] in ops)
    return Function(tuple(edit.needed_from_outside(inside, ())), tuple(inside), results)
