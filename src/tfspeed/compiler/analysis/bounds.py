"""Find the least and greatest value that each element of a small tensor can take."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir.ops import Function, Op, Value
from tfspeed.internals.graph import graphs

# Both ends are included. float64 holds every int32 exactly, and wider integers are given up beyond that.
Bounds = tuple[np.ndarray, np.ndarray]
_LARGEST = 64  # elements
_EXACT_UP_TO = 2.0**52

# Each is monotonic in every operand while the others are held, so its extremes lie at the corners.
_MONOTONIC: Mapping[str, Callable[..., np.ndarray]] = {
    "Identity": np.positive,
    "Neg": np.negative,
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Minimum": np.minimum,
    "Maximum": np.maximum,
    "Cast": np.trunc,
}
_UNIFORM = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
_REARRANGING = ("Pack", "Unpack", "ConcatV2", "StridedSlice", "Reshape", "ExpandDims", "Squeeze")


def integer_bounds(function: Function) -> dict[Value, Bounds]:
    """Return the bounds of the function's small integer values, where its ops show any."""
    found: dict[Value, Bounds] = {}
    for op in function.ops:
        if not op.outputs or not all(map(_is_small_integer, op.outputs)):
            continue
        for value in op.inputs:
            if value.constant is not None and _is_small_integer(value):
                found[value] = (value.constant.astype(float), value.constant.astype(float))
            elif value not in found and _is_small_integer(value) and value.dtype.size <= 4:
                found[value] = (
                    np.full(value.shape, float(value.dtype.min)),
                    np.full(value.shape, float(value.dtype.max)),
                )
        operands = [found.get(value) or _scaled_draw(value, function) for value in op.inputs]
        for value, (low, high) in zip(op.outputs, _through(op, operands), strict=False):
            # Past the ends of its type a value wraps round.
            if np.all(low >= max(value.dtype.min, -_EXACT_UP_TO)) and np.all(
                high <= min(value.dtype.max, _EXACT_UP_TO)
            ):
                found[value] = (np.broadcast_to(low, value.shape), np.broadcast_to(high, value.shape))
    return found


def _is_small_integer(value: Value) -> bool:
    return bool(value.dtype.is_integer and value.static and value.shape.num_elements() <= _LARGEST)


def _scaled_draw(value: Value, function: Function, depth: int = 3) -> Bounds | None:
    """Return the bounds of `uniform([], 0, 9)`, as Keras's RandomCrop casts it. Rounding keeps the order."""
    if value.dtype != tf.float32 or value.shape.rank is None:
        return None
    if value.constant is not None:
        return (value.constant, value.constant) if value.constant.size == 1 else None
    op = function.producers.get(value)
    if op is not None and op.type in _UNIFORM:
        return np.array(0, "float32"), np.array(1 - 2**-23, "float32")
    if op is None or op.type not in ("Add", "AddV2", "Sub", "Mul") or not depth:
        return None
    ends = _through(op, [_scaled_draw(operand, function, depth - 1) for operand in op.inputs])
    return ends[0] if ends else None


def _through(op: Op, operands: list[Bounds | None]) -> list[Bounds]:
    if op.type in ("RandomUniformInt", "StatelessRandomUniformInt", "StatelessRandomUniformIntV2"):
        least, limit = operands[-2:]
        return [(least[0], limit[1] - 1)] if least and limit else []
    if op.type == "FloorMod":
        divisor = operands[1]
        return [(np.zeros(()), divisor[1] - 1)] if divisor and np.all(divisor[0] > 0) else []
    known = [bounds for bounds in operands if bounds]
    if len(known) < len(operands):
        return []
    if op.type in _MONOTONIC:
        corners = np.broadcast_arrays(*(_MONOTONIC[op.type](*corner) for corner in itertools.product(*known)))
        return [(np.min(corners, axis=0), np.max(corners, axis=0))]
    data = len(op.inputs) - (op.type == "ConcatV2") if op.type in ("Pack", "ConcatV2") else 1
    if op.type in _REARRANGING and all(value.constant is not None for value in op.inputs[data:]):
        try:
            lows, highs = (_rearranged(op, [bounds[end] for bounds in known]) for end in (0, 1))
        except tf.errors.OpError:
            return []
        return list(zip(lows, highs, strict=True))
    return []


def _rearranged(op: Op, arrays: list[np.ndarray]) -> list[np.ndarray]:
    inputs = [(a.astype(v.dtype.as_numpy_dtype), v.dtype) for a, v in zip(arrays, op.inputs, strict=True)]
    return [np.asarray(a, float) for a in graphs.run_kernel(op.type, inputs, op.attrs, len(op.outputs))]
