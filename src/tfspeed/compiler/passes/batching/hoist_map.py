"""Map after reading: `interleave(file -> read(file).map(f))` becomes `interleave(read) | map(f)`.

That gains nothing by itself, but the cache and the batching then see `f`.
"""

from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts, own_effect
from tfspeed.compiler.canonicalize.arithmetic import as_run
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Function, Kind, Op, Stage, Trait, can_fail, edit, function_effect
from tfspeed.compiler.ir.effects import calls_python
from tfspeed.compiler.ir.kinds import kind_of
from tfspeed.compiler.ir.places import place_of_function
from tfspeed.compiler.ir.stages import in_parallel, mapped
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.compiler.rewriting.runs import without_reading_ahead
from tfspeed.internals.graph import graphs
from tfspeed.refusal import Refusal


def hoist_map(stage: Stage, facts: Facts) -> Proposals:
    if not stage.has(Trait.FLATTENS) or stage.too_large:
        return
    reading, hoisted = stage.functions["f"], list[tuple[Function, bool]]()
    while (found := _last_map(reading)) is not None:
        op, rest = found
        if (function := _on_its_own(op)) is None:
            break
        if why := _why_not(function, stage, facts):
            yield why.at(place_of_function(None, function.ops) or stage.place)
            break
        hoisted.insert(0, (function, op.type != Kind.MAP.op))
        reading = rest
    if not hoisted:
        return
    spec = tuple(value.spec for value in hoisted[0][0].arguments)
    result = replace(stage, functions={"f": reading}, spec=spec)
    # Only now can it be seen that a table which the map reads never changes.
    effect = own_effect(result) | facts.effects[stage.source]
    facts = replace(facts, effects={**facts.effects, stage: effect})
    for function, parallel in hoisted:
        result = mapped(result, function, place_of_function(None, function.ops) or stage.place)
        if (parallel or "num_parallel_calls" in stage.arguments) and facts.why_not_ahead(stage) is None:
            result = in_parallel(result)
        result = without_reading_ahead(result, stage, facts)
    yield Rewrite(result, "the map runs after the records have been read", result.place)


def _last_map(function: Function) -> tuple[Op, Function] | None:
    """Return the map that gives the function's dataset, and the function without it."""
    [value], path = function.results, list[Op]()
    while (op := function.producers.get(value)) is not None:
        if len(function.consumers.get(value, ())) != len(path[-1:]):
            return None
        path.append(op)
        if Trait.MAPS in kind_of(op.type).traits and op.attr("preserve_cardinality"):
            ops = tuple(other for other in function.ops if other not in path)
            return op, Function(function.arguments, ops, op.inputs[:1])
        if op.type != "Identity":
            return None
        [value] = op.inputs
    return None


def _on_its_own(op: Op) -> Function | None:
    """Return the map's function with what it captures, unless it uses a value that belongs to one file."""
    [body] = op.bodies
    captured = op.inputs[graphs.operand_groups(op.type, op.attrs)["other_arguments"]]
    if body.compiled or not all(value.given for value in captured):
        return None
    arguments = body.arguments[: len(body.arguments) - len(captured)]
    if any(value.dtype == tf.resource for value in arguments):
        return None
    return simplify(Function(arguments, *edit.applied(as_run(body), (*arguments, *captured))))


def _why_not(function: Function, stage: Stage, facts: Facts) -> Refusal | None:
    if function_effect(function) or any(map(calls_python, function.ops)):
        return Refusal("not-pure", "it draws or reads state, and would meet the records in another order")
    takes_turns = stage.kind is not Kind.FLAT_MAP
    if takes_turns and facts.downstream[stage].skips_errors and any(map(can_fail, function.ops)):
        reason = "after a bad record, the files would take their turns in another order"
        return Refusal("ignore-errors", reason)
    return None
