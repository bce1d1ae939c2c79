"""Find the runs of maps whose work may be cached."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tfspeed.compiler.analysis.barriers import is_barrier
from tfspeed.compiler.analysis.caching import region
from tfspeed.compiler.analysis.caching.recurrence import joined, origins_in, reads_of_each, recurrence
from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Effect, Map, Op, Stage, Value, edit, effect_of, function_effect
from tfspeed.compiler.ir.effects import DRAWS_IN_ORDER, OBSERVABLE, combined
from tfspeed.compiler.ir.ops import SKIPPABLE
from tfspeed.compiler.rewriting.chain import Chain, chain_of, without_unchecked_shapes
from tfspeed.compiler.rewriting.jpeg.whole_pictures import with_whole_pictures
from tfspeed.compiler.vectorize.prepare.unchecked_shapes import may_not_stack
from tfspeed.compiler.vectorize.registry import ROW_RULES, RULES
from tfspeed.refusal import Refusal

# Below this many reads of each example, filling the cache costs more than the hits save.
LEAST_READS = 1.5
READ_ONCE = Refusal("read-once", "each example is read only once")
_HEAVY_BYTES = 16 << 10
_DRAWS = Effect.RANDOM | Effect.SEEDED


@dataclass(frozen=True)
class Site:
    """Holds a run of maps in which a cache could be put."""

    chain: Chain
    ops: list[Op]  # that may be cached
    is_read_once: bool = False  # by this dataset, so that only a cache shared with others would be hit


def _outweighs_batching(ops: Sequence[Op]) -> bool:
    """Return whether caching the ops saves more than batching them would."""
    # On small values, as in parsing a record, a batched op costs no more than a look-up does.
    costly = list(filter(region.is_costly, ops))
    values = [value for op in costly for value in (*op.inputs, *op.outputs) if not value.given]
    images = any(not value.static and (value.shape.rank or 0) > 2 for value in values)
    unbatchable = any(op.type not in RULES and op.type not in ROW_RULES for op in costly)
    return images or unbatchable or sum(value.nbytes or 0 for value in values) >= _HEAVY_BYTES


def _without_light_parts(ops: list[Op]) -> list[Op]:
    """Return the ops without light work on other inputs, such as a label, which would enter the key."""
    parts: list[tuple[set[object], list[Op]]] = []
    for op in ops:
        links = {op.done, *op.after, *(value for value in (*op.inputs, *op.outputs) if not value.given)}
        joined = [part for part in parts if not links.isdisjoint(part[0])]
        parts = [part for part in parts if links.isdisjoint(part[0])]
        parts.append((links.union(*(part[0] for part in joined)), [op, *(o for p in joined for o in p[1])]))
    heavy = {op for _, members in parts if _outweighs_batching(members) for op in members}
    # Shapes do not tell how long a file or a record is.
    heavy.update(op for _, members in parts if any(map(_parses_or_decodes, members)) for op in members)
    return [op for op in ops if op in heavy] if any(map(region.is_costly, heavy)) else ops


def _parses_or_decodes(op: Op) -> bool:
    return SKIPPABLE in op.attrs or op.type.startswith(
        ("ReadFile", "Decode", "Parse", "StaticRegex", "Regex")
    )


def site_at(stage: Stage, facts: Facts) -> Site | Refusal | None:
    """Return what may be cached of the maps that end with `stage`, a refusal, or None if nothing is."""
    consumer = facts.downstream[stage].consumer
    ends_a_run = not isinstance(consumer, Map) or is_barrier(consumer)
    if not facts.access.cache or not isinstance(stage, Map) or not ends_a_run:
        return None
    maps = [stage]
    while isinstance(earlier := maps[0].source, Map) and not is_barrier(earlier):
        maps.insert(0, earlier)
    if not any(region.is_costly(op) and not effect_of(op) for member in maps for op in member.function.ops):
        return None
    chain = chain_of(maps)
    # Examples of one shape are kept in one array, so a shape that nothing checks must stay outside.
    declaring = set[Op]()
    if may_not_stack(stage, facts):
        chain = without_unchecked_shapes(chain)
        declaring = {op for op in chain.function.ops if op.type == "Identity" and not op.inputs[0].static}
    # The cached work moves to the start of the run, which must not take it past an effect in an earlier map.
    last = next((i for i, each in enumerate(maps) if function_effect(each.function) & OBSERVABLE), len(maps))
    movable = {op for op, stage_index in chain.stage_indices.items() if stage_index <= last}
    site = _site_for(chain, allowed := movable - declaring)
    if not _outweighs_batching(site.ops):
        is_heavy = _outweighs_batching(region.cacheable(chain.function, allowed, chain.function.arguments))
        why = recurrence(chain.source).why_not
        return why.at(chain.place) if why and is_heavy else None
    is_read_once = reads_of_each(stage, facts, None) < LEAST_READS
    effect = function_effect(chain.function)
    if facts.downstream[stage].skips_errors and effect & (DRAWS_IN_ORDER | OBSERVABLE):
        return Refusal("ignore-errors", "a bad example could use up other draws than before", chain.place)
    return Site(site.chain, _without_light_parts(site.ops), is_read_once)


def _recurring(chain: Chain, allowed: Collection[Op]) -> tuple[list[Op], list[Value]]:
    """Return the `allowed` ops that may be cached and would be hit, and the values to look them up by."""
    function, origins = chain.function, origins_in(chain.function, chain.source)
    steady = {op for op in allowed if not isinstance(joined(map(origins.get, op.inputs)), Refusal)}
    # A name may be drawn. Any other effect would have to keep its place among the ops.
    names = [
        name
        for name in (op.inputs[0] for op in function.ops if op.type == "ReadFile")
        if not combined(map(effect_of, edit.ancestry(function.ops, values=[name]))) & ~_DRAWS
    ]
    keys = [value for value in (*function.arguments, *names) if not isinstance(origins.get(value), Refusal)]
    return region.cacheable(function, steady, keys), keys


def _site_for(chain: Chain, allowed: set[Op]) -> Site:
    ops, recurring = _recurring(chain, allowed)
    files = {*recurring, *(value for op in ops for value in op.outputs)}
    if (split := with_whole_pictures(chain, files, ops)) is chain:
        return Site(chain, ops)
    last = max(map(chain.stage_indices.__getitem__, allowed), default=-1)
    added = {
        op for op, index in split.stage_indices.items() if op not in chain.stage_indices and index <= last
    }
    kept, _ = _recurring(split, allowed | added)
    # Decoding a whole picture for one window would be a loss.
    is_kept = all(op in kept for op in split.function.ops if SKIPPABLE in op.attrs)
    return Site(split, kept) if is_kept else Site(chain, ops)
