"""Spend no time on the branches that an example does not take.

TensorFlow writes every branch into its caller, where each of its ops is visited for each example, if only to
be passed over. Here a branch stays a function that is called when it is taken, and
`x = cond(n == 0, f, x); x = cond(n == 1, g, x)` becomes `x = switch(n, [f, g])`.
`where(draw < p, f(x), x)` becomes a conditional, if `f` is heavy and cannot fail.
"""

from dataclasses import replace

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Function, Map, Op, Stage, edit, families
from tfspeed.compiler.rewriting import runs
from tfspeed.compiler.rewriting.proposal import OTHER_DRAWS, Proposals, Rewrite
from tfspeed.compiler.rewriting.switches import with_lazy_selects, with_selects, with_switches
from tfspeed.internals.graph.function_defs import INLINES_BRANCHES

# Passing over this many ops costs about as much as calling a branch.
_OPS_WORTH_A_CALL = 24
_LEAST_OPS_SKIPPED, _OPS_OF_A_SLOW_START = 64, 256


def skip_branches(stage: Stage, facts: Facts) -> Proposals:
    if not runs.is_editable(stage):
        return
    function = stage.functions["f"]
    lean = with_lazy_selects(with_switches(function))
    # A direct call writes no branch into its caller.
    if lean is function and (stage.direct or _inlined_ops(function) < _LEAST_OPS_SKIPPED):
        return
    if facts.errors_race_draws(stage, function):
        yield OTHER_DRAWS.at(stage.place)
        return
    new = edit.with_each_op(simplify(with_selects(lean)), _as_a_call)
    summary = "no time goes on the branches that an example does not take"
    yield Rewrite(replace(stage, functions={"f": new.with_trace(None)}), summary, stage.place)


def starts_slowly(stage: Stage) -> bool:
    """Return whether it is a map whose branches make each iterator take up to seconds to start."""
    return (
        isinstance(stage, Map) and not stage.direct and _inlined_ops(stage.function) >= _OPS_OF_A_SLOW_START
    )


def _inlined_ops(function: Function) -> int:
    own = (op for op in function.ops if _is_worth_a_call(op) and op.attr(INLINES_BRANCHES))
    loops = (body for op in function.ops if op.type in families.LOOPS for body in op.bodies)
    return sum(map(edit.size_of, own)) + sum(map(_inlined_ops, loops))


def _is_worth_a_call(op: Op) -> bool:
    return op.type in families.BRANCHES and edit.size_of(op) >= _OPS_WORTH_A_CALL


def _as_a_call(op: Op) -> Op:
    return op.with_attrs(**{INLINES_BRANCHES: False}) if _is_worth_a_call(op) else op
