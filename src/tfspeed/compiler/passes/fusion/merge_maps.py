"""Make one call of two: `map(f) | map(g)` becomes `map(g after f)`, and `filter(p) | filter(q)` one filter.

That pays where the calls cost more than the work, and where XLA can then compile across both.
"""

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.barriers import is_barrier
from tfspeed.compiler.analysis.facts import Facts, batch_size
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Filter, Function, Map, Op, Stage, Value, edit, families, function_effect
from tfspeed.compiler.ir.effects import DRAWS_IN_ORDER, OBSERVABLE, must_run
from tfspeed.compiler.ir.stages import in_parallel, mapped
from tfspeed.compiler.rewriting import runs
from tfspeed.compiler.rewriting.chain import any_can_fail
from tfspeed.compiler.rewriting.proposal import OTHER_DRAWS, Proposals, Rewrite
from tfspeed.refusal import Refusal


def merge_maps(stage: Stage, facts: Facts) -> Proposals:
    if isinstance(stage, Filter):
        yield from _merged_filters(stage)
        return
    maps: list[Map] = []
    for earlier in reversed(runs.maps_up_to(stage)):
        if not isinstance(earlier, Map) or not _may_gain(earlier):
            break
        if maps and (why := _why_not([earlier, *maps], facts)):
            yield why.at(earlier.place)
            break
        maps.insert(0, earlier)
    if len(maps) < 2:
        return
    run = runs.run_of(maps)
    merged = mapped(run.source, simplify(run.function), run.place)
    name = next((member.name for member in maps if member.name), None)
    result: Stage = replace(merged, name=name, owner=runs.owner_among(maps))
    in_turn = function_effect(merged.function) & DRAWS_IN_ORDER
    if any(member.parallel for member in maps) and not in_turn and facts.why_not_ahead(stage) is None:
        result = in_parallel(result)
    result = runs.without_reading_ahead(result, stage, facts)
    yield Rewrite(result, f"{len(maps)} maps run as one", run.place)


def _may_gain(stage: Map) -> bool:
    ops = stage.function.ops
    if any(op.type in families.FILE_READS for op in stage.function.all_ops()):
        return False
    if batch_size(stage) is None:
        return runs.bytes_made(ops) < runs.HEAVY_BYTES
    return runs.bytes_made(op for op in ops if op.type in families.ELEMENTWISE) >= runs.HEAVY_BYTES


def _why_not(maps: Sequence[Map], facts: Facts) -> Refusal | None:
    # Inside one function, nothing makes the later map's ops wait for the first one's.
    first, *later = (stage.function for stage in maps)
    effects = [function_effect(function) for function in (first, *later)]
    shared = {id(handle) for function in later for handle in function.captures} & facts.written
    if any(effect & OBSERVABLE for effect in effects) or not shared.isdisjoint(map(id, first.captures)):
        return Refusal("state", "in one map, their uses of state could change places")
    if facts.errors_race_draws(maps[-1], runs.run_of(maps).function):
        return OTHER_DRAWS
    return None


def _merged_filters(stage: Filter) -> Proposals:
    tests, first = [stage.function], stage
    while isinstance(earlier := first.source, Filter) and not is_barrier(earlier):
        test = first.function
        if function_effect(test) or any_can_fail(test.ops) or any(map(must_run, test.ops)):
            reason = "the second test must not see the examples that the first one drops"
            yield Refusal("not-pure" if function_effect(test) else "errors", reason, first.place)
            break
        if runs.bytes_made(test.ops) >= runs.HEAVY_BYTES:
            break
        tests.insert(0, earlier.function)
        first = earlier
    if first is not stage:
        merged = replace(first, functions={"predicate": _all_of(tests)})
        yield Rewrite(merged, "filters run as one", stage.place)


def _all_of(tests: Sequence[Function]) -> Function:
    arguments, ops, [verdict] = tests[0].arguments, list(tests[0].ops), tests[0].results
    for test in tests[1:]:
        more, [other] = edit.applied(test, arguments)
        both = Value(tf.bool, verdict.shape)
        ops += [*more, Op("LogicalAnd", (verdict, other), (both,))]
        verdict = both
    return Function(arguments, tuple(ops), (verdict,))
