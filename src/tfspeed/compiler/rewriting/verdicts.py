"""Work out a filter's verdict on every row of some arrays at once, by the kernels that the pipeline runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.numerics.precision import ranges_in
from tfspeed.compiler.analysis.numerics.tolerances import EXACT, Tolerances
from tfspeed.compiler.ir import Function, Op, Stage, Value, edit, families
from tfspeed.compiler.ir.ops import DOUBTFUL, is_float
from tfspeed.compiler.vectorize.prepare.steps import prepare
from tfspeed.compiler.vectorize.rounding import RoundingSensitiveOps
from tfspeed.compiler.vectorize.split import split
from tfspeed.internals.graph import graphs

_MOST_BYTES = 256 << 20  # of all that the test reads and makes, for all rows
_MOST_OPS = 100
_BYTES_IF_UNKNOWN = 256


def verdicts(functions: Sequence[Function], arrays: Sequence[tf.Tensor], source: Stage) -> np.ndarray | None:
    """Return what the last of these pure functions says of each row, behind the others.

    Return None if that takes much work, could round another way, or fails on a row.
    """
    rows = min(array.shape[0] for array in arrays)
    test = _test_of(functions)
    values = [value for value in (*test.consumers, *test.producers) if not value.given]
    size = rows * sum(value.nbytes or _BYTES_IF_UNKNOWN for value in set(values))
    if size > _MOST_BYTES or len(test.ops) > _MOST_OPS or not all(map(_can_run_now, test.ops)):
        return None
    columns = dict(zip(test.arguments, arrays, strict=True))
    if all(map(_works_on_columns, test.ops)):
        batched, carried = test, test.arguments
    else:
        test = prepare(test)
        tolerances = Tolerances(test, ranges_in(test, source), [EXACT])
        cut = split(test, RoundingSensitiveOps.among(test, tolerances))
        if cut.head or not all(map(_can_run_now, cut.tail.ops)) or not set(cut.carried) <= columns.keys():
            return None
        batched, carried = cut.tail, cut.carried
    known: dict[Value, Any] = {}
    for argument, value in zip(batched.arguments, carried, strict=True):
        if argument in batched.consumers or argument in batched.results:
            known[argument] = columns[value] if columns[value].shape[0] == rows else columns[value][:rows]

    def array_of(value: Value) -> Any:
        return known.get(value, value.captured if value.constant is None else value.constant)

    try:
        for op in batched.ops:
            inputs = [(array_of(value), value.dtype) for value in op.inputs]
            known.update(
                zip(op.outputs, graphs.run_kernel(op.type, inputs, op.attrs, len(op.outputs)), strict=True)
            )
    except tf.errors.OpError:
        return None  # The error belongs to the run.
    return np.broadcast_to(array_of(batched.results[0]), [rows])


def _test_of(functions: Sequence[Function]) -> Function:
    """Return the last function with what it needs of the others, as a function of the rows."""
    ops, results = list[Op](), functions[0].arguments
    for function in functions:
        own, results = edit.applied(function, results)
        ops += own
    needed = edit.ancestry(ops, own, results)
    return Function(functions[0].arguments, tuple(op for op in ops if op in needed), results)


def _can_run_now(op: Op) -> bool:
    has_handles = any(value.dtype in (tf.resource, tf.variant) for value in op.inputs)
    is_listed = op.type in families.PURE_OPS or op.type == "Assert"
    return is_listed and not (has_handles or op.functions or DOUBTFUL in op.attrs)


def _works_on_columns(op: Op) -> bool:
    """Return whether the op is its own batched form, which spares tracing one for each class."""
    is_exact = op.type in families.COMPARISONS or not any(map(is_float, (*op.inputs, *op.outputs)))
    return op.type in families.ELEMENTWISE and is_exact and all(v.shape.rank == 0 for v in op.inputs)
