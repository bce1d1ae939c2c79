"""Find the conditions that no draw can change, as in "apply with probability 1"."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import Op, Value, families

_UNIFORM = families.names("RandomUniform StatelessRandomUniform StatelessRandomUniformV2")
# With a constant as the second operand, each is monotonic, and NumPy rounds it as TensorFlow does.
_STEPS = {"Add": np.add, "AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply, "Floor": np.floor}
_ORDERINGS = {
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
}
_LEAST_NORMAL = 1e-30  # a kernel may take a much smaller constant for zero


def certain_outcome(condition: Value, producers: Mapping[Value, Op]) -> bool | None:
    """Return the value that a condition on a uniform draw has for every draw, if it has but one."""
    if (op := producers.get(condition)) is None or condition.shape.rank != 0:
        return None
    if op.type == "Cast" and condition.dtype == tf.bool:
        ends = _ends(op.inputs[0], producers)
        outcomes = None if ends is None or ends.min() < 0 else ends != 0
    elif op.type in _ORDERINGS:
        left, right = (_ends(value, producers) for value in op.inputs)
        outcomes = None if left is None or right is None else _ORDERINGS[op.type].outer(left, right)
    else:
        return None
    return None if outcomes is None or outcomes.any() != outcomes.all() else bool(outcomes.any())


def _ends(value: Value, producers: Mapping[Value, Op]) -> np.ndarray | None:
    """Return two numbers between which a float32 scalar lies, if it is a constant or follows from a draw."""
    if value.dtype != tf.float32 or value.shape.rank != 0:
        return None
    if value.constant is not None:
        size = abs(float(value.constant))
        return np.repeat(value.constant, 2) if not size or _LEAST_NORMAL < size < 1 / _LEAST_NORMAL else None
    if (op := producers.get(value)) is None:
        return None
    if op.type in _UNIFORM:
        return np.array([0, 1 - 2**-23], np.float32)
    if op.type not in _STEPS or any(other.constant is None for other in op.inputs[1:]):
        return None
    operands = [ends for operand in op.inputs if (ends := _ends(operand, producers)) is not None]
    if len(operands) < len(op.inputs):
        return None
    with np.errstate(all="ignore"):
        result = np.asarray(_STEPS[op.type](*operands))
    sizes = abs(result[result != 0])
    return result if np.all((sizes > _LEAST_NORMAL) & (sizes < 1 / _LEAST_NORMAL)) else None
