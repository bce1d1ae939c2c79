"""Join conditionals that exclude one another, and choose between a conditional and a select by its cost."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.caching.region import is_costly
from tfspeed.compiler.canonicalize.simplify import branches_of
from tfspeed.compiler.ir import Effect, Function, Op, Value, can_fail, edit, effect_of, families
from tfspeed.compiler.ir.effects import OBSERVABLE, must_run
from tfspeed.compiler.ir.ops import DOUBTFUL
from tfspeed.compiler.vectorize.rules.control_flow import LARGE_EXAMPLE

_KEEPS_ITS_PLACE = OBSERVABLE | Effect.SEED_STATE
# Calling a branch costs about as much as this many ops on a few numbers each.
_MOST_SELECTED_OPS, _MOST_SELECTED_NUMBERS = 6, 64
_SELECTABLE = (tf.bool, tf.uint8, tf.int32, tf.int64, tf.float32, tf.float64)


def is_if(op: Op) -> bool:
    """Return whether it is a conditional on one truth value."""
    return "then_branch" in op.functions and op.inputs[0].dtype == tf.bool and op.inputs[0].shape.rank == 0


def with_selects(function: Function) -> Function:
    """Compute both sides of each tiny conditional, as in `x if draw else -x`, and select one."""
    return edit.with_each_op(function, lambda op: list(_as_select(op)) if _is_tiny(op) else op)


def _is_tiny(op: Op) -> bool:
    inner = [each for body in op.bodies for each in body.ops]
    if not is_if(op) or len(inner) > _MOST_SELECTED_OPS or effect_of(op) or must_run(op) or can_fail(op):
        return False
    made = [*op.outputs, *(value for each in inner for value in each.outputs)]
    same_shapes = all(
        r.shape == o.shape for b in op.bodies for r, o in zip(b.results, op.outputs, strict=True)
    )
    return (
        same_shapes
        and all(each.type in families.ELEMENTWISE and DOUBTFUL not in each.attrs for each in inner)
        and all(v.static and v.shape.num_elements() <= _MOST_SELECTED_NUMBERS for v in made)
        and all(value.dtype in _SELECTABLE for value in op.outputs)
        # An unchecked shape may be wrong, and a select would broadcast it.
        and all(value.shape.rank == 0 or value.given for value in op.body_operands)
    )


def _as_select(op: Op) -> Iterator[Op]:
    (otherwise, others), (then, results) = (edit.applied(body, op.body_operands) for body in branches_of(op))
    yield from (replace(each, after=each.after | op.after) for each in (*otherwise, *then))
    for output, *sides in zip(op.outputs, results, others, strict=True):
        select = Op("SelectV2", (op.inputs[0], *sides), (output,), after=op.after, traceback=op.traceback)
        yield select.with_attrs(T=output.dtype)


def with_lazy_selects(function: Function) -> Function:
    """Make a conditional of each select by one truth value, if only it needs some heavy work."""
    for select in reversed([op for op in function.ops if op.type in ("Select", "SelectV2")]):
        [result] = select.outputs
        is_whole = select.inputs[0].shape.rank == 0 and all(
            v.shape == result.shape for v in select.inputs[1:]
        )
        if not (is_whole and _is_large(result) and select in function.ops):
            continue
        then, otherwise = (_only_for(select, position, function) for position in (1, 2))
        if any(is_costly(op) and any(map(_is_large, op.outputs)) for op in (*then, *otherwise)):
            sides = [
                Function((), ops, (value,))
                for ops, value in zip((then, otherwise), select.inputs[1:], strict=True)
            ]
            moved = {*then, *otherwise}
            ops = (
                _as_conditional(select, sides) if op is select else op
                for op in function.ops
                if op not in moved
            )
            function = replace(function, ops=tuple(ops))
    return function


def _is_large(value: Value) -> bool:
    return value.static and value.shape.num_elements() >= LARGE_EXAMPLE


def _only_for(select: Op, position: int, function: Function) -> tuple[Op, ...]:
    """Return the ops that need not run unless the select picks this operand."""
    awaited = {done for op in function.ops for done in op.after}

    def may_be_skipped(op: Op) -> bool:
        # A draw stays, since a seeded one must move on whether or not it is used.
        return not (op.done in awaited or effect_of(op) or must_run(op) or can_fail(op) or op.allocation)

    others = (*select.inputs[:position], *select.inputs[position + 1 :])
    return edit.needed_only_by(select, others, function, may_be_skipped)


def _as_conditional(select: Op, sides: Sequence[Function]) -> Op:
    operands = tuple(dict.fromkeys(value for side in sides for value in _read_by(side)))
    then, otherwise = (_of_operands(with_lazy_selects(side), operands) for side in sides)
    return replace(
        select,
        type="StatelessIf",
        inputs=(select.inputs[0], *operands),
        attrs={},
        functions={"then_branch": (then,), "else_branch": (otherwise,)},
        after=select.after.union(*(op.after for side in sides for op in side.ops)),
    ).with_attrs(Tcond=tf.bool, Tin=[value.dtype for value in operands], Tout=[select.outputs[0].dtype])


def with_switches(function: Function) -> Function:
    """Make one switch of each row of conditionals like `x = f(x) if n == 0 else x`, also inside branches."""
    ops = [op.with_bodies(with_switches) if op.type in families.BRANCHES else op for op in function.ops]
    function = function if tuple(ops) == function.ops else replace(function, ops=tuple(ops))
    rows = [row for row in _exclusive_rows(function) if len(row) > 1]
    if not rows:
        return function
    joined: dict[Op, Sequence[Op]] = {op: () for row in rows for op in row}
    joined |= {row[-1]: _as_switch(row, function) for row in rows}
    # What waited for a conditional, as a read does for a write, waits for its switch.
    heirs = {op.done: row[-1].done for row in rows for op in row}
    ops = [
        new
        if heirs.keys().isdisjoint(new.after)
        else replace(new, after=frozenset(heirs.get(d, d) for d in new.after))
        for op in function.ops
        for new in joined.get(op, (op,))
    ]
    return edit.pruned(replace(function, ops=tuple(ops)))


def _test_of(op: Op, function: Function) -> tuple[Value, int] | None:
    """Return the selector and the number, if the op does something only where those are equal."""
    test = function.producers.get(op.inputs[0]) if is_if(op) else None
    if (
        test is None
        or test.type != "Equal"
        or any(each.type != "Identity" for each in branches_of(op)[0].ops)
    ):
        return None
    for selector, number in (test.inputs, test.inputs[::-1]):
        if (
            number.constant is not None
            and selector.dtype in (tf.int32, tf.int64)
            and selector.shape.rank == 0
        ):
            return selector, int(number.constant)
    return None


def _exclusive_rows(function: Function) -> list[list[Op]]:
    """Return the runs of conditionals of which one at most is taken, and which can all wait for the last."""
    rows: list[list[Op]] = []
    open_rows: dict[Value, dict[int, Op]] = {}  # by selector, and then by number
    for op in function.ops:
        selector, number = _test_of(op, function) or (None, 0)
        for other, row in list(open_rows.items()):
            if (number in row) if other is selector else any(_must_follow(op, each) for each in row.values()):
                rows.append([*open_rows.pop(other).values()])
        if selector is not None:
            open_rows.setdefault(selector, {})[number] = op
    return [*rows, *([*row.values()] for row in open_rows.values())]


def _must_follow(op: Op, earlier: Op) -> bool:
    if earlier.done in op.after or any(value in op.inputs for value in earlier.outputs):
        return True
    return bool(effect_of(op) & _KEEPS_ITS_PLACE and effect_of(earlier) & _KEEPS_ITS_PLACE)


def _as_switch(row: Sequence[Op], function: Function) -> list[Op]:
    tests = [test for op in row if (test := _test_of(op, function)) is not None]
    numbers = [number for _, number in tests]
    needed = set(edit.needed_from_outside([op for op in function.ops if op not in row], function.results))
    outputs = tuple(value for op in row for value in op.outputs if value in needed)
    paths = [_path(row, taken, outputs) for taken in (*row, None)]
    operands = tuple(dict.fromkeys(value for path in paths for value in _read_by(path)))
    indexing, [index] = edit.spliced(lambda selector: [_place_among(selector, numbers)], [tests[0][0]])
    stateful = any(op.type == "If" for op in row)
    switch = replace(
        row[-1],
        type="Case" if stateful else "StatelessCase",
        inputs=(index, *operands),
        outputs=outputs,
        attrs={},
        functions={"branches": tuple(_of_operands(path, operands) for path in paths)},
        after=frozenset().union(*(op.after for op in row)) - {op.done for op in row},
    ).with_attrs(Tin=[v.dtype for v in operands], Tout=[v.dtype for v in outputs], branches=[])
    return [*(replace(op, traceback=switch.traceback) for op in indexing), switch]


def _place_among(selector: tf.Tensor, numbers: Sequence[int]) -> tf.Tensor:
    """Return the selector's place among the numbers, or one out of range, which takes the last branch."""
    if selector.dtype == tf.int32 and list(numbers) == list(range(len(numbers))):
        return selector
    found = tf.equal(selector, np.array(numbers, selector.dtype.as_numpy_dtype))
    return tf.reduce_max(tf.where(found, np.arange(len(numbers), dtype="int32"), -1))


def _path(row: Sequence[Op], taken: Op | None, outputs: Sequence[Value]) -> Function:
    """Return what the row does if only this conditional is taken, in terms of its caller's values."""
    values: dict[Value, Value] = {}
    ops: tuple[Op, ...] = ()
    made: tuple[Value, ...] = ()
    for op in row:
        operands = [values.get(value, value) for value in op.body_operands]
        otherwise, then = branches_of(op)
        if op is taken:
            ops, results = edit.applied(then, operands)
            made = results
        else:
            handed_on = Function(otherwise.arguments, (), tuple(map(otherwise.origin, otherwise.results)))
            results = edit.applied(handed_on, operands)[1]
        values.update(zip(op.outputs, results, strict=True))
    # A result that only another branch of the row reads may still fail.
    return edit.with_errors_kept(Function((), ops, tuple(values[value] for value in outputs)), made)


def _read_by(path: Function) -> list[Value]:
    """Return the caller's values that a path needs. A branch may hold a constant, but no captured tensor."""
    captured = [value for value in (*path.consumers, *path.results) if value.captured is not None]
    return [*edit.needed_from_outside(path.ops, path.results), *captured]


def _of_operands(path: Function, operands: Sequence[Value]) -> Function:
    arguments = tuple(
        Value(v.dtype, v.shape, captured=v.captured if v.dtype in (tf.resource, tf.variant) else None)
        for v in operands
    )
    return Function(arguments, *edit.applied(replace(path, arguments=tuple(operands)), arguments))
