"""Find the ops that follow from the first long value, as far as XLA can compute them for any list."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import tensorflow as tf

from tfspeed.compiler.analysis.numerics.ranges import Ranges
from tfspeed.compiler.analysis.numerics.terms import reduced_axes
from tfspeed.compiler.analysis.numerics.tolerances import Tolerances
from tfspeed.compiler.canonicalize.simplify import branches_of, simplify
from tfspeed.compiler.ir import Function, Op, Value, edit, effect_of, families
from tfspeed.compiler.ir.effects import must_run
from tfspeed.compiler.rewriting.pairs.columns import Columns, columns_of, is_long, rounding_of
from tfspeed.compiler.vectorize.prepare.idioms import collapse_idioms
from tfspeed.refusal import Refusal

FALLBACK = "_tfspeed_fallback"  # marks the conditional that holds a compiled region as it was written
_USUAL_LENGTH = 5
_MOST_ROUNDS = 4


@dataclass(frozen=True)
class Region:
    before: tuple[Op, ...]
    written: Function
    after: tuple[Op, ...]
    columns: Columns  # its results end with the conditions under which it stands for `written`
    tolerances: Tolerances  # of `columns`
    plain: Collection[Value]  # the arguments of `columns` that must be checked


def starts_pairs(op: Op) -> bool:
    """Return whether the op makes a long value of a short list and a long table, itself or in a branch."""
    if op.type in families.BRANCHES and FALLBACK not in op.attrs:
        return any(starts_pairs(inner) for branch in op.bodies for inner in branch.ops)
    if op.type not in families.BROADCASTING | {"Tile", "BroadcastTo"} or not is_long(op.outputs[0]):
        return False
    return not any(map(is_long, op.inputs)) and any(
        v.static and v.shape.num_elements() > 16 for v in op.inputs
    )


def region_of(function: Function, tolerances: Tolerances) -> Region:
    """Return the largest region, or raise a Refusal that names the op which needs a long value in full."""
    left_out: dict[Op, Refusal] = {}
    for _ in range(_MOST_ROUNDS):
        before, inside, after = _divided(function, left_out)
        made = {value for op in inside for value in op.outputs}
        results = tuple(v for v in edit.needed_from_outside(after, function.results) if v in made)
        written = Function(tuple(edit.needed_from_outside(inside, ())), tuple(inside), results)
        if not results or any(map(is_long, (*written.arguments, *results))):
            reader = next((op for op in after if any(is_long(v) and v in made for v in op.inputs)), None)
            raise next(iter(left_out.values()), _needs_whole(reader.type if reader else "another op"))
        usual, owners = _on_the_usual_path(written, function)
        columns, refused = columns_of(simplify(collapse_idioms(simplify(usual))))
        reasons = {op: _needs_whole(op.type) for op in refused}
        if not refused:
            ranges = Ranges(columns.function, [tolerances.ranges[value] for value in written.arguments])
            inner = Tolerances(columns.function, ranges, [tolerances[value] for value in results])
            refused, plain = rounding_of(columns.function, inner)
            if not refused:
                return Region(tuple(before), written, tuple(after), columns, inner, plain)
            reasons = {op: Refusal("rounding", f"XLA could round {op.type} another way") for op in refused}
        if not all(op.done in owners for op in reasons):
            break
        left_out |= {owners[op.done]: reason for op, reason in reasons.items()}
    raise next(iter(reasons.values()))


def _needs_whole(reader: str) -> Refusal:
    return Refusal("needs-whole", f"{reader} needs all pairs at once")


def _divided(function: Function, left_out: Collection[Op]) -> tuple[list[Op], list[Op], list[Op]]:
    """Return the ops before the region, its own and those after it. Ops with effects keep their order."""
    before, inside, after = list[Op](), list[Op](), list[Op]()
    within, later, state = set[object](), set[object](), object()
    for op in function.ops:
        needs = (*op.inputs, *op.after, *([state] if effect_of(op) or must_run(op) else []))
        is_reached = not within.isdisjoint(needs) or starts_pairs(op) or _spreads(op)
        fits = op not in left_out and _may_be_compiled(op, function)
        if not later.isdisjoint(needs) or (is_reached and not fits):
            after.append(op)
            later.update((*op.outputs, op.done, *([state] if state in needs else [])))
        elif is_reached:
            inside.append(op)
            within.update(op.outputs)
        else:
            before.append(op)
    return before, inside, after


def _spreads(op: Op) -> bool:
    return op.type in ("Tile", "BroadcastTo", "Fill", "OneHot") and is_long(op.outputs[0])


def _may_be_compiled(op: Op, function: Function) -> bool:
    if effect_of(op) or must_run(op):
        return False
    if "then_branch" in op.functions:
        return _usual_choice(op, function) is not None
    return op.type in families.DATA_OPERANDS


def _usual_choice(op: Op, function: Function) -> bool | None:
    """Return what a condition on shapes alone, such as that there is a box, says for a usual list."""
    choice, ops = op.inputs[0], list[Op]()
    asked = [other for other in function.ops if other.type not in families.SHAPE_QUERIES]
    computing = edit.ancestry(asked, values=[choice])
    for value in edit.needed_from_outside(computing, [choice]):
        query = function.producers.get(value)
        if query is None or query.type not in ("Shape", "Size") or query.inputs[0].shape.rank is None:
            return None
        shape = tf.TensorShape([size or _USUAL_LENGTH for size in query.inputs[0].shape])
        answer = shape.as_list() if query.type == "Shape" else shape.num_elements()
        ops.append(edit.identity(Value.of(answer, value.dtype), value))
    if (
        choice.dtype != tf.bool
        or choice.shape.rank != 0
        or len(computing) > 16
        or any(map(effect_of, computing))
    ):
        return None
    [usual] = simplify(Function((), (*ops, *filter(computing.__contains__, asked)), (choice,))).results
    return None if usual.constant is None else bool(usual.constant)


def _product_of_two(op: Op, axis: int) -> list[Op]:
    """Write an area, as the product of a pair of sides, as the one multiplication that it is."""

    def product(sides: tf.Tensor) -> list[tf.Tensor]:
        return [
            tf.multiply(*(tf.split(sides, 2, axis) if op.attr("keep_dims") else tf.unstack(sides, 2, axis)))
        ]

    ops, [result] = edit.spliced(product, op.inputs[:1])
    return [*ops, edit.identity(result, op.outputs[0])]


def _on_the_usual_path(written: Function, around: Function) -> tuple[Function, Mapping[object, Op]]:
    """Return the function with each conditional's usual branch in its place, and the op that each comes from.

    Its further results say whether those branches are taken.
    """
    conditions: list[Value] = []

    def taken(op: Op, function: Function) -> Iterator[Op]:
        if op.type == "Prod" and (axes := reduced_axes(op)) and [op.inputs[0].shape[n] for n in axes] == [2]:
            yield from _product_of_two(op, min(axes))
            return
        if "then_branch" not in op.functions or (usual := _usual_choice(op, function)) is None:
            yield op
            return
        holds = Op(
            "Identity" if usual else "LogicalNot", op.inputs[:1], (Value(tf.bool, tf.TensorShape([])),)
        )
        yield holds.with_attrs(T=tf.bool) if usual else holds
        conditions.extend(holds.outputs)
        ops, results = edit.applied(branches_of(op)[usual], op.inputs[1:])
        yield from (new for inner in ops for new in taken(inner, Function((), ops, ())))
        yield from (edit.identity(*pair) for pair in zip(results, op.outputs, strict=True))

    owned = [(new, op) for op in written.ops for new in taken(op, around)]
    usual = replace(written, ops=tuple(new for new, _ in owned), results=(*written.results, *conditions))
    return usual, {new.done: op for new, op in owned}
