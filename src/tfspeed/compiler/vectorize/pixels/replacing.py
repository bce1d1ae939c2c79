"""Put the faster form of an op in its place. The op itself stays for the operands that a form does not cover."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfspeed.compiler.analysis.numerics.kernels import same_in_a_form
from tfspeed.compiler.analysis.numerics.tolerances import Tolerances
from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.ir import Function, Op, Value, edit
from tfspeed.compiler.ir.ops import DOUBTFUL
from tfspeed.compiler.ir.read import trace
from tfspeed.compiler.vectorize.pixels import colours, filters, masks, mixing, projective
from tfspeed.internals.graph.memo import Memo

# Each takes an op, a function that writes it as it is, and its operands. It returns the result, or None.
_FORMS: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys(colours.COLOUR_OPS, colours.changed_colours),
    "ImageProjectiveTransformV2": projective.warped,
    "ImageProjectiveTransformV3": projective.warped,
    "DepthwiseConv2dNative": filters.filtered,
    "ResizeNearestNeighbor": masks.resized_by_rows,
    "MatMul": mixing.weighted,
}
_functions: Memo[Hashable, Function] = Memo(most_entries=128)


class _NoForm(Exception):
    """The op has no form for operands of these types and shapes."""


def in_faster_form(op: Op, tolerances: Tolerances, recurs: bool = False) -> Sequence[Op]:
    """Return ops that make the op's result to the same bits, or none if it has no faster form.

    Each iterator prepares each call into XLA, in about 10 ms. Where an op `recurs`, its places share one.
    """
    if op.type not in _FORMS or DOUBTFUL in op.attrs:
        return ()
    if not same_in_a_form(op, tolerances.ranges) and not tolerances.allow(op):
        return ()

    if (function := _written(op)) is None:
        return ()
    ops, [result] = _shared_call(function, op) if recurs else edit.applied(_renewed(function), op.inputs)
    last = replace(edit.identity(result, op.outputs[0]), done=op.done)
    return [replace(new, after=new.after | op.after, traceback=op.traceback) for new in (*ops, last)]


def _shared_call(function: Function, op: Op) -> tuple[Sequence[Op], Sequence[Value]]:
    """Call the function as the branch of a conditional, which TensorFlow prepares once for all callers."""
    [result] = results = tuple(map(replace, op.outputs))
    branches = {name: (_renewed(function),) for name in ("then_branch", "else_branch")}
    call = Op("StatelessIf", (Value.of(True, tf.bool), *op.inputs), results, functions=branches)
    types = {"Tcond": tf.bool, "Tin": [value.dtype for value in op.inputs], "Tout": [result.dtype]}
    return [call.with_attrs(**types, output_shapes=[result.shape], _lower_using_switch_merge=False)], results


def _written(op: Op) -> Function | None:
    """Return the form as a function of the op's operands. A policy's branches hold the same op many times."""

    def body(*operands: tf.Tensor) -> list[tf.Tensor]:
        if (result := _FORMS[op.type](op, lambda: emit(op, operands)[1], *operands)) is None:
            raise _NoForm
        return [result]

    # Of constants, a form looks only at the size of a result.
    sizes = [v.constant.tobytes() for v in op.inputs if v.constant is not None and v.shape == [2]]
    attrs = sorted((name, value.SerializeToString()) for name, value in op.attrs.items())
    specs = [value.spec for value in op.inputs]
    if (function := _functions.get(key := (op.type, op.device, *attrs, *specs, *sizes))) is None:
        try:
            _functions.put(key, function := trace(body, specs))
        except _NoForm:
            return None
    return function


def _renewed(function: Function) -> Function:
    """Return a copy with values of its own, since analyses note what they find by value."""
    if function.compiled:
        return function
    values = {v: replace(v) for v in (*function.arguments, *function.producers)}
    done = {op.done: object() for op in function.ops}
    ops = tuple(
        replace(
            edit.rewired(op.with_bodies(_renewed), values),
            outputs=tuple(values[value] for value in op.outputs),
            done=done[op.done],
            after=frozenset(done[earlier] for earlier in op.after),
        )
        for op in function.ops
    )
    arguments, results = (
        tuple(values.get(v, v) for v in part) for part in (function.arguments, function.results)
    )
    return Function(arguments, ops, results)
