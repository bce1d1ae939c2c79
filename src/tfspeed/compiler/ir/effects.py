"""Tell what an op does besides computing its outputs, and whether it can raise an error."""

import enum
import functools
import operator
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.ops import (
    CACHED,
    CHECKED,
    DRAW_EACH,
    NEXT_SEED,
    REPEATABLE,
    STREAM,
    Function,
    Op,
    Value,
    memoized,
)
from tfspeed.internals.graph import graphs, resources


class Effect(enum.Flag):
    PURE = 0
    RANDOM = enum.auto()  # unseeded draws: only their distribution matters
    SEEDED = enum.auto()  # draws from a stream that starts again with each iterator
    SEED_STATE = enum.auto()  # uses a Keras seed variable, which lives on from one iterator to the next
    READS = enum.auto()  # a variable or a mutable table
    WRITES = enum.auto()  # a variable, or the terminal
    PYTHON = enum.auto()
    UNKNOWN = enum.auto()
    UNLISTED = enum.auto()  # an op that is not flagged stateful, but might draw; it counts as SEEDED too


DRAWS_IN_ORDER = Effect.SEEDED | Effect.SEED_STATE
# Other code can tell when these happen.
OBSERVABLE = Effect.READS | Effect.WRITES | Effect.PYTHON | Effect.UNKNOWN


def combined(effects: Iterable[Effect]) -> Effect:
    return functools.reduce(operator.or_, effects, Effect.PURE)


@memoized
def function_effect(function: Function) -> Effect:
    return combined(map(effect_of, function.ops))


@memoized
def effect_of(op: Op) -> Effect:
    """Return the op's effects, with those of the functions that it calls."""
    return combined([_own_effect(op), *map(function_effect, op.bodies)]) if op.functions else _own_effect(op)


def _own_effect(op: Op) -> Effect:
    handle = op.inputs[0].captured if op.inputs else None
    if REPEATABLE in op.attrs:
        return Effect.PURE if op.attr(REPEATABLE) else Effect.RANDOM
    if op.type in families.PYTHON:
        return Effect.PYTHON
    if op.type in families.DRAWS:
        return Effect.SEEDED if op.attr("seed") or op.attr("seed2") else Effect.RANDOM
    if STREAM in op.attrs:
        return Effect.SEEDED
    if op.type in families.DATASET_DRAWS:
        return Effect.RANDOM
    if op.type in families.TABLE_READS:
        return Effect.PURE if handle is not None and resources.is_static_table(handle) else Effect.READS
    if op.type in _USES_A_VARIABLE:
        if handle is not None and resources.is_seed_variable(handle):
            return Effect.SEED_STATE
        return Effect.READS if op.type in families.VARIABLE_READS else Effect.WRITES
    if op.type in families.PRINTS:
        return Effect.WRITES
    if any(value.dtype == tf.variant and value.captured is not None for value in op.inputs):
        return Effect.UNKNOWN  # a captured dataset, which may hold a shuffle or a generator
    if op.type in _WITHOUT_STATE:
        return Effect.PURE
    if graphs.is_stateful(op.type):
        return Effect.UNKNOWN
    if op.type in families.PURE_OPS:
        return Effect.PURE
    # Written again with constant operands, it would be run once and for all.
    return Effect.UNKNOWN if all(value.given for value in op.inputs) else Effect.SEEDED | Effect.UNLISTED


_USES_A_VARIABLE = families.VARIABLE_READS | families.VARIABLE_WRITES | {NEXT_SEED}
_NEVER_DROPPED = Effect.WRITES | Effect.PYTHON | Effect.UNKNOWN
# TensorFlow flags some of these as stateful, but they hold nothing from one call to the next.
_WITHOUT_STATE = (
    families.CHECKS | families.CONTROL_FLOW | families.FILE_READS | families.DATASET_BUILDERS | {DRAW_EACH}
)


@memoized
def calls_python(op: Op) -> bool:
    """Return whether the op calls Python, even a call that is allowed to count as pure."""
    return op.type in families.PYTHON or any(calls_python(inner) for body in op.bodies for inner in body.ops)


@memoized
def writes_variable(op: Op) -> bool:
    own = op.type in families.VARIABLE_WRITES or op.type == NEXT_SEED
    return own or any(writes_variable(inner) for body in op.bodies for inner in body.ops)


@memoized
def must_run(op: Op) -> bool:
    """Return whether TensorFlow runs the op even though no result needs it."""
    if op.type in families.CHECKS or writes_variable(op):
        return True
    if STREAM in op.attrs:
        return not op.outputs
    if op.type == "PyFuncStateless":
        return False
    if _own_effect(op) & _NEVER_DROPPED:
        return True
    return any(must_run(inner) for body in op.bodies for inner in body.ops)


@memoized
def can_fail(op: Op) -> bool:
    """Return whether one example could make the op raise an error where another does not."""
    if op.type in families.BRANCHES | families.CALLS and CACHED not in op.attrs:
        return any(can_fail(inner) for body in op.bodies for inner in body.ops)
    if op.type == NEXT_SEED:
        return False
    if op.type not in families.DATA_OPERANDS:
        return True
    if op.type in families.UNARY | families.SHAPE_QUERIES:
        return False
    if op.type in families.BROADCASTING:
        # Shapes cannot clash where at most one operand has any.
        shaped = [value for value in op.inputs if value.shape.rank != 0]
        return fails_on_values(op) or (len(shaped) > 1 and not all(value.static for value in shaped))
    if not all(value.static for value in op.inputs):
        return True
    return CHECKED not in op.attrs and any(value.constant is None for value in parameters(op))


def fails_on_values(op: Op) -> bool:
    """Return whether the op is an integer division or power that some operands make an error."""
    if not op.outputs[0].dtype.is_integer or op.type not in families.DIVISIONS | {"Pow"}:
        return False
    right = op.inputs[1].constant
    return right is None or not np.all(right >= 0 if op.type == "Pow" else right != 0)


def parameters(op: Op) -> list[Value]:
    """Return the operands that steer an op of a known family (axes, sizes, indices), as against its data."""
    data = range(len(op.inputs))[families.DATA_OPERANDS[op.type]]
    return [value for position, value in enumerate(op.inputs) if position not in data]
