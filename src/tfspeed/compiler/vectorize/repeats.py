"""Compute once what a function computes several times. Rules repeat much, as each sees only its own op."""

from collections.abc import Hashable
from dataclasses import replace

from tfspeed.compiler.ir import Function, Op, Value, edit, effect_of, families

_LARGEST_COMPARED = 64  # elements of a constant


def without_repeats(function: Function) -> Function:
    first: dict[Hashable, Op] = {}
    renames: dict[Value, Value] = {}
    same: dict[object, object] = {}  # the `done` of each dropped op, and that of the one that stands for it
    ops = []
    for written in function.ops:
        op = replace(edit.rewired(written, renames), after=frozenset(same.get(a, a) for a in written.after))
        is_plain = (
            (op.type in families.PURE_OPS or op.type == "Assert") and not op.bodies and not effect_of(op)
        )
        if is_plain and (earlier := first.setdefault(_key(op), op)) is not op:
            renames.update(zip(op.outputs, earlier.outputs, strict=True))
            same[op.done] = earlier.done
        else:
            ops.append(op)
    if not same:
        return function
    return replace(function, ops=tuple(ops), results=tuple(renames.get(v, v) for v in function.results))


def _key(op: Op) -> Hashable:
    attrs = tuple((name, value.SerializeToString()) for name, value in sorted(op.attrs.items()))
    shapes = tuple(str(value.shape) for value in op.outputs)
    return op.type, tuple(map(_operand, op.inputs)), attrs, shapes, op.after, op.device


def _operand(value: Value) -> Hashable:
    array = value.constant
    if array is None or array.size > _LARGEST_COMPARED:
        return value
    return value.dtype, array.shape, tuple(array.flat) if array.dtype == object else array.tobytes()
