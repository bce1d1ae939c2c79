"""Bring the draws of Keras's random layers and of the stateless ops into forms that can be batched."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import Function, Op, Value, families
from tfspeed.compiler.ir.ops import NEXT_SEED
from tfspeed.internals.graph import resources

PHILOX_ON_A_CPU = (tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value)
_KEYED = families.names(
    "StatelessRandomUniformV2 StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2 "
    "StatelessRandomNormalV2 StatelessTruncatedNormalV2"
)


def with_counted_seeds(function: Function) -> Function:
    """Replace all uses of a Keras seed variable (read it, add a constant, write it back) by one NEXT_SEED.

    Its value for the n-th example can be written down without running the examples before it.
    """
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


def draw_from_seeds(function: Function) -> Function:
    """Turn `UniformV2(shape, *GetKeyCounter(seed), alg)` into `Uniform(shape, seed)`.

    The CPU kernels give the same numbers either way, and a batch then runs Philox once, not twice.
    """
    # XLA picks another algorithm than the kernels do.
    ops = function.ops if function.compiled else tuple(_from_seed(op, function) for op in function.ops)
    return function if ops == function.ops else replace(function, ops=ops)


def _from_seed(op: Op, function: Function) -> Op:
    if op.type in families.BRANCHES:
        return op.with_bodies(draw_from_seeds)
    if op.type not in _KEYED:
        return op
    shape, key, counter, algorithm, *limits = op.inputs
    source = function.producers.get(key)
    if source is None or source.type != "StatelessRandomGetKeyCounter" or source.outputs != (key, counter):
        return op
    if algorithm.constant not in PHILOX_ON_A_CPU:
        return op
    [seed] = source.inputs
    inputs, after = (shape, seed, *limits), op.after | source.after
    older = replace(op, type=op.type.removesuffix("V2"), inputs=inputs, attrs={}, after=after)
    return older.with_attrs(dtype=op.outputs[0].dtype, T=shape.dtype, Tseed=seed.dtype)
