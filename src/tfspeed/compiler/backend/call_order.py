"""Keep a call that can fail from running beside another call.

An error inside a call cancels the whole step before it comes out. A call that starts in that moment fails
with CancelledError, which then stands for the real error, and which `ignore_errors` does not skip. As written
that cannot happen, since TensorFlow inlines branches and calls. Those of a rewrite stay calls.
"""

from collections.abc import Callable
from dataclasses import replace

from tfspeed.compiler.ir import Effect, Function, Op, can_fail, edit, effect_of, families
from tfspeed.compiler.ir.effects import DRAWS_IN_ORDER


def with_calls_in_turn(function: Function, becomes_a_call: Callable[[Op], bool]) -> Function:
    """Return the function with its calls waiting for each other, also those in branches and loops."""
    ops: list[Op] = []
    calls: list[Op] = []
    needs: dict[object, set[object]] = {}  # for a value or a `done`: the calls that are over by then
    # A draw that waited for more than it did would no longer be used up by an example that fails.
    before_draws = [edit.ancestry(function.ops, [op]) for op in function.ops if _draws_in_order(op)]
    for op in function.ops:
        over, waits = set[object]().union(*(needs.get(key, ()) for key in (*op.inputs, *op.after))), set()
        if op.bodies or becomes_a_call(op):
            for other in reversed(calls):
                is_at_risk = other.done not in over and (_may_cancel(op) or _may_cancel(other))
                if is_at_risk and all(other in before for before in before_draws if op in before):
                    waits.add(other.done)
                    over |= needs[other.done]
            calls.append(op)
            over.add(op.done)
        needs.update(dict.fromkeys((op.done, *(value for value in op.outputs if not value.given)), over))
        if op.type in families.BRANCHES | families.LOOPS:
            op = op.with_bodies(lambda body: with_calls_in_turn(body, becomes_a_call))
        ops.append(replace(op, after=op.after | waits) if waits else op)
    return function if tuple(ops) == function.ops else replace(function, ops=tuple(ops))


def _may_cancel(call: Op) -> bool:
    return can_fail(call) and not any(body.compiled for body in call.bodies)


def _draws_in_order(op: Op) -> bool:
    if op.bodies:
        return any(_draws_in_order(inner) for body in op.bodies for inner in body.ops)
    return bool(effect_of(op) & DRAWS_IN_ORDER) and not effect_of(op) & Effect.UNLISTED
