"""Copy a function, so that it can be placed more than once."""

from dataclasses import replace

from tfspeed.compiler.ir import edit
from tfspeed.compiler.ir.ops import Function


def renewed(function: Function) -> Function:
    """Return a copy whose ops and their results are its own. The functions that they call are shared."""
    values = {value: replace(value) for value in function.producers if not value.given}
    ends = {op.done: object() for op in function.ops}
    ops = tuple(
        replace(
            edit.rewired(op, values),
            outputs=tuple(values.get(value, value) for value in op.outputs),
            done=ends[op.done],
            after=frozenset(ends.get(earlier, earlier) for earlier in op.after),
        )
        for op in function.ops
    )
    return Function(function.arguments, ops, tuple(values.get(value, value) for value in function.results))
