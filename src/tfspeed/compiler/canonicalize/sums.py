"""Spell out the order in which the AddN kernel adds three or more floats.

It starts with the first operand whose memory it may write into, which depends on where the operands come from
and on what else reads them. Rewrites change both.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tfspeed.compiler.ir import edit, families
from tfspeed.compiler.ir.ops import DOUBTFUL, Function, Op, Value, is_float

_GROUP = 8  # operands that the kernel adds in one go
_ALIGNMENT = 64  # bytes; only a part whose size is a multiple of this shares memory with its whole
_VIEWS = families.names("Identity StopGradient Reshape ExpandDims Squeeze EnsureShape")
_PARTS = families.names("Slice StridedSlice Unpack Split SplitV")
_FRESH = (families.ELEMENTWISE - _VIEWS) | families.names(
    "AddN BiasAdd MatMul GatherV2 GatherNd OneHot DecodeCSV StringToNumber ParseExampleV2 RandomUniform"
)


def spelled_out(function: Function) -> Function:
    """Return the function with each AddN written as additions, or marked if its order cannot be told."""
    ops: list[Op] = []
    for op in function.ops:
        if op.type != "AddN" or len(op.inputs) < 2 or not is_float(op.outputs[0]) or DOUBTFUL in op.attrs:
            ops.append(op)
        elif (terms := _in_order(op, function)) is None:
            ops.append(op.with_attrs(**{DOUBTFUL: True}))
        else:
            ops.extend(_additions(op, terms))
    return function if tuple(ops) == function.ops else replace(function, ops=tuple(ops))


def _in_order(op: Op, function: Function) -> list[Value] | None:
    """Return the operands in the order in which the kernel adds them, if that can be told."""
    # Operands whose memory is held by the same things are taken to be free together, or not at all.
    possible, taken = set(), set[frozenset[object]]()
    for position, value in enumerate(op.inputs):
        holders = _holders(value, op, function)
        if holders is not None and holders not in taken:
            possible.add(position)
            taken.add(holders)
        if holders == frozenset():
            break
    else:
        possible.add(0)
    # It makes no difference which of the first two comes first.
    first, *others = {position if position > 1 else 0 for position in possible}
    terms = list(op.inputs)
    terms[0], terms[first] = terms[first], terms[0]
    return None if others else terms


def _holders(value: Value, reader: Op, function: Function) -> frozenset[object] | None:
    """Return what may still hold the value's memory when `reader` runs, or None if something does."""
    others = list(function.consumers[value])
    others.remove(reader)
    waits = any(reader in edit.ancestry(function.ops, [other]) for other in others)
    if value.given or value in function.results or waits:
        return None
    running = frozenset[object](others) - edit.ancestry(function.ops, [reader])
    if (maker := function.producers.get(value)) is None:
        return running | {"the caller"}
    if maker.type in _VIEWS:
        earlier = _holders(maker.inputs[0], maker, function)
        return None if earlier is None else running | earlier
    whole = max((operand.nbytes or 0 for operand in maker.inputs), default=0)
    shrinks = value.nbytes is not None and value.nbytes < whole
    copied = maker.type in _PARTS and shrinks and (value.nbytes or 0) % _ALIGNMENT
    fresh = maker.type in _FRESH or copied or (maker.type in families.REDUCTIONS and shrinks)
    return running if fresh else running | {maker.inputs[:1]}


def _additions(op: Op, terms: Sequence[Value]) -> Iterator[Op]:
    [total], ops = op.outputs, list[Op]()
    # AddV2 would broadcast operands whose shapes differ, where AddN fails.
    addition = Op("AddV2", (), ()) if all(value.static for value in terms) else op.with_attrs(N=2)

    def add(left: Value, right: Value) -> Value:
        result = Value(total.dtype, total.shape)
        ops.append(replace(addition, inputs=(left, right), outputs=(result,), done=object(), after=op.after))
        return result

    lead = (len(terms) - 2) % _GROUP + 2
    groups = [terms[:lead], *(terms[start : start + _GROUP] for start in range(lead, len(terms), _GROUP))]
    functools.reduce(add, (functools.reduce(add, group) for group in groups))
    ops[-1] = replace(ops[-1], outputs=op.outputs, done=op.done)
    return (replace(new, traceback=op.traceback).with_attrs(T=total.dtype) for new in ops)
