"""Drop the results of conditionals and loops that nothing reads, as TensorFlow does once it has inlined them.

`image, _ = cond(p, lambda: (flip(image), gather(boxes, i)), ...)` raises no error for a bad `i` where tf.data
runs it as written. A rewritten function runs each op as it stands, and would.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tfspeed.compiler.canonicalize.simplify import can_be_inlined
from tfspeed.compiler.ir import Function, Op, Value, edit, families
from tfspeed.compiler.ir.effects import can_fail, must_run
from tfspeed.internals.graph.function_defs import INLINES_BRANCHES


def without_unused_results(function: Function) -> Function:
    """Return the function without such results and the ops that only they need, or itself if it has none."""
    needed, kept, is_changed = set[object](function.results), list[Op](), False
    for op in reversed(function.ops):
        if must_run(op) or op.done in needed or any(v in needed and not v.given for v in op.outputs):
            kept.append(new := _for_its_readers(op, needed))
            needed.update(new.inputs, new.after)
            is_changed |= new is not op
    return replace(function, ops=tuple(kept[::-1])) if is_changed else function


def _for_its_readers(op: Op, needed: Collection[object]) -> Op:
    if not (op.attr(INLINES_BRANCHES) or (can_be_inlined(op) and edit.has_branches(op))):
        return op
    places = [place for place, value in enumerate(op.outputs) if value in needed]
    if op.type in families.LOOPS:
        return _with_idle_variables(op, places).with_bodies(without_unused_results)
    places = [n for n in range(len(op.outputs)) if n in places or _is_the_condition(op, n)]
    if len(places) == len(op.outputs):
        return op.with_bodies(without_unused_results)
    op = op.with_bodies(lambda body: edit.pruned(without_unused_results(_giving(body, places))))
    read = sorted(set().union(*map(_arguments_read, op.bodies)))
    op = op.with_bodies(lambda body: replace(body, arguments=tuple(body.arguments[n] for n in read)))
    operands, outputs = [op.body_operands[n] for n in read], tuple(op.outputs[n] for n in places)
    stale = ("_read_only_resource_inputs", "output_shapes")  # both go by position
    return replace(
        op,
        inputs=(*op.inputs[: op.type in families.BRANCHES], *operands),
        outputs=outputs,
        attrs={name: value for name, value in op.attrs.items() if name not in stale},
    ).with_attrs(Tin=[value.dtype for value in operands], Tout=[value.dtype for value in outputs])


def _is_the_condition(op: Op, place: int) -> bool:
    """Return whether each branch only hands the condition on, which is how an assertion's guard is known."""
    return all(
        dict(zip(body.arguments, op.body_operands, strict=True)).get(body.origin(body.results[place]))
        in op.inputs[:1]
        for body in op.bodies
    )


def _giving(body: Function, places: Sequence[int]) -> Function:
    return replace(body, results=tuple(body.results[place] for place in places))


def _arguments_read(body: Function) -> set[int]:
    """Return the places of the arguments that the results and the effects need."""
    read: set[Value] = {*edit.pruned(body).consumers, *body.results}
    return {place for place, value in enumerate(body.arguments) if value in read}


def _with_idle_variables(loop: Op, places: Sequence[int]) -> Op:
    """Return the loop with the variables that nothing reads left as they start, if their steps could fail."""
    [test], [body] = loop.functions["cond"], loop.functions["body"]
    live = {*places, *_arguments_read(test)}
    while more := _arguments_read(_giving(body, sorted(live))) - live:
        live |= more
    results = tuple(body.results[n] if n in live else start for n, start in enumerate(body.arguments))
    lean = edit.pruned(replace(body, results=results))
    dropped = set(edit.pruned(body).ops) - set(lean.ops)
    return (
        replace(loop, functions={**loop.functions, "body": (lean,)}) if any(map(can_fail, dropped)) else loop
    )
