"""Recognise how Keras's random layers count: read the seed variable, add a constant, write it back.

All of a function's uses of one such variable become a single NEXT_SEED, whose value for the n-th
example can be written down without running the examples before it.
"""

from dataclasses import replace

import numpy as np

from tfspeed.compiler.ir.ops import NEXT_SEED, Function, Op, Value
from tfspeed.internals.graph import resources


def with_counted_seeds(function: Function) -> Function:
    for handle in function.captures:
        if resources.is_seed_variable(handle):
            uses = [op for op in function.ops if any(value.captured is handle for value in op.inputs)]
            if (counted := _offsets(function, uses)) is not None:
                function = _rewritten(function, uses, *counted)
    return function


def _offsets(function: Function, uses: list[Op]) -> tuple[dict[Value, np.ndarray], np.ndarray] | None:
    """Return how far each read is from the variable's first value, and how far one call moves it."""
    offsets: dict[Value, np.ndarray] = {}
    step = np.zeros(2, "int64")
    for op in uses:
        if op.type == "ReadVariableOp":
            offsets[op.outputs[0]] = step
            continue
        total = function.producers.get(op.inputs[1]) if op.type == "AssignVariableOp" else None
        if total is None or total.type not in ("Add", "AddV2"):
            return None
        read, increment = total.inputs
        if read not in offsets or increment.constant is None:
            return None
        step = offsets[read] + increment.constant
    return (offsets, step) if offsets else None


def _rewritten(
    function: Function, uses: list[Op], offsets: dict[Value, np.ndarray], step: np.ndarray
) -> Function:
    first = uses[0]
    base = replace(first.outputs[0])
    ops = []
    for op in function.ops:
        if op is first:
            operands = (op.inputs[0], Value.of(step, base.dtype))
            ops.append(Op(NEXT_SEED, operands, (base,), traceback=op.traceback))
        if op not in uses:
            ops.append(op)
        elif op.type == "ReadVariableOp":
            offset = Value.of(offsets[op.outputs[0]], base.dtype)
            addition = Op("AddV2", (base, offset), op.outputs, traceback=op.traceback)
            ops.append(addition.with_attrs(T=base.dtype))
    return replace(function, ops=tuple(ops))
