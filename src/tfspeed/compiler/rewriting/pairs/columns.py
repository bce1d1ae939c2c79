"""Rewrite ops on values with one axis of unknown length as ops on one column, whose shapes XLA can know."""

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.numerics.kernels import SELECTING, same_in_xla
from tfspeed.compiler.analysis.numerics.terms import reduced_axes
from tfspeed.compiler.analysis.numerics.tolerances import Tolerances
from tfspeed.compiler.ir import Function, Op, Value, edit, families, indices_of
from tfspeed.compiler.ir.effects import parameters
from tfspeed.compiler.ir.ops import DOUBTFUL, is_float
from tfspeed.compiler.rewriting.xla import fusible_ops

LONG = 2048  # numbers in a column
# All sums and differences of zeros and of numbers of this size or more are 0, or far from subnormal.
LEAST_PLAIN = 2.0**-60
EXTREMES = families.names("Max Min ArgMax ArgMin Any All")
_ORDERED_TYPES = (tf.bool, tf.int32, tf.int64, tf.float32, tf.float64)
_ANY_AXIS = families.UNARY | families.names("ExpandDims Squeeze Transpose OneHot AddN ClipByValue")
_KEEP_PLAIN = families.COPIES | SELECTING | families.names("Add AddV2 Sub Abs ZerosLike OnesLike")
# The position of the operand that holds a shape or repeats, which may be computed.
_STEERED = {"Fill": 0, "BroadcastTo": 1, "Reshape": 1, "Tile": 1}


class Role(enum.Enum):
    EACH = enum.auto()  # treats each column alone, or has nothing to do with them
    ACROSS = enum.auto()  # finds an extreme among all columns
    PICKS = enum.auto()  # gathers columns
    MEASURES = enum.auto()  # tells the shape
    STEERED = enum.auto()  # as EACH, if the operand that steers it is what the shape of its result says


@dataclass(frozen=True)
class Columns:
    function: Function
    axes: Mapping[Value, int]  # of the values that vary: the axis that has length 1 in a column
    roles: Mapping[object, Role]  # by each op's `done`
    steering: Mapping[object, Value]  # likewise: the operand that a constant has replaced


def varying_axis(value: Value) -> int | None:
    sizes = value.shape.as_list() if value.shape.rank else []
    return sizes.index(None) if sizes.count(None) == 1 else None


def is_long(value: Value) -> bool:
    return varying_axis(value) is not None and math.prod(size or 1 for size in value.shape) >= LONG


def columns_of(function: Function) -> tuple[Columns, list[Op]]:
    """Return the function for one column, which is of no use unless the list of refused ops is empty."""
    values = (*function.arguments, *function.producers)
    narrow = {
        v: Value(v.dtype, tf.TensorShape([1 if n is None else n for n in v.shape]))
        for v in values
        if varying_axis(v) is not None
    }
    roles, steering, ops, refused = {}, {}, [], []
    for written in function.ops:
        if written.type == "Assert":
            continue  # It only keeps alive the errors that the lengths are checked for.
        if (role := _role(written)) is None:
            refused.append(written)
            continue
        op = replace(
            edit.rewired(written, narrow),
            outputs=tuple(narrow.get(v, v) for v in written.outputs),
            after=frozenset(),
            device="",
        )
        if role is Role.STEERED:
            steering[op.done], op = op.inputs[_STEERED[op.type]], _with_constant_shape(op)
        roles[op.done] = role
        ops.append(op)
    arguments, results = (
        tuple(narrow.get(v, v) for v in part) for part in (function.arguments, function.results)
    )
    axes = {new: varying_axis(old) or 0 for old, new in narrow.items()}
    columns = Columns(Function(arguments, tuple(ops), results), axes, roles, steering)
    able = fusible_ops(columns.function, batched=False)
    for op in ops:
        # What follows from the shape of a column seems fixed, but differs from list to list.
        if not (op in able or _is_extreme(op)) or (
            roles[op.done] is not Role.PICKS and any(value.constant is None for value in parameters(op))
        ):
            refused.append(op)
    return columns, refused


def _is_extreme(op: Op) -> bool:
    if op.type not in EXTREMES or not reduced_axes(op) or op.inputs[0].dtype not in _ORDERED_TYPES:
        return False
    # Places are compared as floats, which XLA does fastest.
    return op.inputs[0].static and 0 < op.inputs[0].shape.num_elements() < 1 << 24


def _role(op: Op) -> Role | None:
    values = (*op.inputs, *op.outputs)
    if not all(v.static or varying_axis(v) is not None for v in values) or any(0 in v.shape for v in values):
        return None
    if all(value.static for value in values):
        return Role.EACH
    axis, gives_columns = varying_axis(op.inputs[0]), not any(value.static for value in op.outputs)
    if op.type in ("Shape", "Size"):
        return Role.MEASURES
    if op.type == "GatherV2":
        is_table = axis == 0 and not is_long(op.inputs[0]) and op.inputs[2].constant == 0
        return Role.PICKS if is_table and op.inputs[1].static and not op.attr("batch_dims") else None
    if op.type in _STEERED:
        return Role.STEERED if gives_columns and _keeps_columns(op) else None
    if op.type not in families.DATA_OPERANDS or any(value.constant is None for value in parameters(op)):
        return None
    if op.type in families.REDUCTIONS | EXTREMES and axis is not None:
        if not (along := reduced_axes(op)):
            return None
        if axis in along:
            return Role.ACROSS if op.type in EXTREMES and along == {axis} else None
        return Role.EACH if gives_columns else None
    return Role.EACH if gives_columns and _treats_each_alone(op) else None


def _treats_each_alone(op: Op) -> bool:
    result, data = op.outputs[0], op.inputs[families.DATA_OPERANDS[op.type]]
    if op.type in families.BROADCASTING:
        # An unknown length may meet a known one, as where boxes are divided by four scales.
        varying = (value for value in (*data, result) if not value.static)
        return len({value.shape.rank - (varying_axis(value) or 0) for value in varying}) == 1
    if op.type in _ANY_AXIS:
        return op.type != "Squeeze" or bool(op.attr("squeeze_dims"))
    if any(value.static for value in data):
        return False
    if op.type == "StridedSlice":
        index = next(i for i in indices_of(op, data[0].shape.rank) if i.axis == varying_axis(data[0]))
        is_forward = index.position is None or op.inputs[3].constant[index.position] == 1  # type: ignore[index]
        return index.from_start and index.to_end and not index.shrinks and bool(is_forward)
    if op.type in ("ConcatV2", "Split", "SplitV"):
        along = op.inputs[0 if op.type == "Split" else -1].constant
        return along is not None and int(along) % result.shape.rank != varying_axis(result)
    return op.type in ("Pack", "Unpack") or (op.type == "Select" and op.inputs[0].shape == result.shape)


def _keeps_columns(op: Op) -> bool:
    source, steering, result = op.inputs[op.type == "Fill"], op.inputs[_STEERED[op.type]], op.outputs[0]
    if steering.shape != [result.shape.rank]:
        return False
    before, after = varying_axis(source), varying_axis(result) or 0
    if op.type == "Reshape":
        sides = [
            (math.prod(v.shape[:at]), math.prod(v.shape[at + 1 :]))
            for v, at in ((source, before or 0), (result, after))
        ]
        return before is not None and sides[0] == sides[1]
    aligned = after - result.shape.rank + source.shape.rank
    return before == aligned or (before is None and (aligned < 0 or source.shape[aligned] == 1))


def _with_constant_shape(op: Op) -> Op:
    sizes, position = np.array(op.outputs[0].shape), _STEERED[op.type]
    constant = Value.of(
        sizes // op.inputs[0].shape.as_list() if op.type == "Tile" else sizes, op.inputs[position].dtype
    )
    return replace(op, inputs=tuple(constant if n == position else v for n, v in enumerate(op.inputs)))


def rounding_of(function: Function, tolerances: Tolerances) -> tuple[list[Op], set[Value]]:
    """Return the ops that XLA may not compute, and the arguments that must be plain for the others.

    Of two equal zeros, a minimum or a maximum picks one by its place in the tensor. That makes no difference
    if neither can be -0 or subnormal, as holds for what sums and copies make of *plain* numbers.
    """
    refused, checked = [], set[Value]()
    for op in function.ops:
        is_exact = same_in_xla(op, tolerances.ranges) or op.type in ("ArgMax", "ArgMin")
        if DOUBTFUL not in op.attrs and (is_exact or tolerances.allow(op)):
            continue
        sources = (
            list(_sources(op, function, set()))
            if op.type in SELECTING and DOUBTFUL not in op.attrs
            else [None]
        )
        checked.update(filter(None, sources))
        refused += [op] * (None in sources)
    return refused, checked


def _sources(op: Op, function: Function, seen: set[Value]) -> Iterator[Value | None]:
    """Yield the arguments of which the op's floats are sums and copies, and None for any other origin."""
    for value in filter(is_float, op.inputs):
        if value in seen:
            continue
        seen.add(value)
        if (numbers := value.constant) is not None:
            # The bits tell, whether or not this thread takes subnormal numbers for zeros.
            is_zero = numbers.view(f"int{8 * numbers.itemsize}") == 0
            yield from [] if np.all(is_zero | (abs(numbers) >= LEAST_PLAIN)) else [None]
        elif (maker := function.producers.get(value)) is None:
            yield None if value.given else value
        elif maker.type in _KEEP_PLAIN or (maker.type == "Cast" and not is_float(maker.inputs[0])):
            yield from _sources(maker, function, seen)
        else:
            yield None
