"""Follow the ranges of numbers through a function, by interval arithmetic. An unlisted op gives anything."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.numerics import terms
from tfspeed.compiler.ir import Function, Op, Value, families
from tfspeed.compiler.ir.families import names

_LARGEST_SCANNED = 64 << 20  # bytes
_WIDER = 1 + 2**-10  # more than any kernel's rounding adds to a float32


@dataclass(frozen=True)
class Interval:
    """Bounds the finite numbers of a tensor, or their modulus if complex, and flags the special ones."""

    low: float
    high: float
    infinite: bool = False
    nan: bool = False
    negative_zero: bool = False
    subnormal: bool = False

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    @property
    def smallest(self) -> float:
        return max(self.low, -self.high, 0.0)

    @property
    def finite(self) -> bool:
        return not (self.infinite or self.nan)

    @property
    def sign(self) -> int:
        """Return 1 or -1, or 0 where there may be numbers on both sides of zero."""
        return 1 if self.low >= 0 else -1 if self.high <= 0 else 0


ZERO = Interval(0, 0)
# NumPy rounds these as TensorFlow does.
_EXACT: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys(("Add", "AddV2", "BiasAdd"), np.add),
    **dict.fromkeys(("Div", "RealDiv"), np.divide),
    **dict.fromkeys(("Round", "Rint"), np.rint),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "ZerosLike": np.zeros_like,
    "OnesLike": np.ones_like,
}
# These hand on an operand's bits, or all but the sign.
_SELECTING: Mapping[str, Callable[..., Any]] = {
    "Neg": np.negative,
    "Abs": np.abs,
    "Sign": np.sign,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
}
_LOGARITHMS: Mapping[str, Callable[..., Any]] = {"Log": np.log, "Log1p": np.log1p, "Atanh": np.arctanh}
_APPROXIMATE: Mapping[str, Callable[..., Any]] = {
    **_LOGARITHMS,
    **dict.fromkeys(("Reciprocal", "Inv"), np.reciprocal),
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Softplus": lambda x: np.logaddexp(x, 0),
}
# Whatever finite numbers they are given.
_BOUNDED: Mapping[str, Interval] = {
    **dict.fromkeys(names("Sin Cos Tanh Softsign DecodeWav"), Interval(-1, 1, negative_zero=True)),
    **dict.fromkeys(names("Sigmoid Softmax RandomUniform"), Interval(0, 1)),
    **dict.fromkeys(names("StatelessRandomUniform StatelessRandomUniformV2"), Interval(0, 1)),
    **dict.fromkeys(names("Atan Atan2"), Interval(-4, 4, negative_zero=True)),
    **dict.fromkeys(families.NORMAL_DRAWS, Interval(-6, 6, negative_zero=True)),
}
_PADDING = names("Pad SpaceToBatchND ExtractImagePatches ExtractVolumePatches MatrixBandPart")
_INTERPOLATING = names("ResizeBilinear ResizeArea")
_OVERSHOOT = 4  # of a bicubic or Lanczos filter, at most
_given: weakref.WeakKeyDictionary[Value, Interval] = weakref.WeakKeyDictionary()


@functools.cache
def limits(dtype: tf.DType) -> Any:
    return ml_dtypes.finfo(dtype.real_dtype.as_numpy_dtype)


@functools.cache
def full_range(dtype: tf.DType) -> Interval:
    if dtype.is_floating or dtype.is_complex:
        largest = float(limits(dtype).max)
        return Interval(-largest, largest, infinite=True, nan=True, negative_zero=True, subnormal=True)
    return Interval(float(dtype.min), float(dtype.max)) if dtype.is_integer else Interval(0, 1)


def union(intervals: Iterable[Interval]) -> Interval:
    lows, highs, *flags = zip(*(vars(interval).values() for interval in intervals), strict=True)
    return Interval(min(lows), max(highs), *map(any, flags))


def of_array(array: Any, dtype: tf.DType) -> Interval:
    """Return the interval of a constant or an eager tensor. A large one is not looked at."""
    if not (dtype.is_floating or dtype.is_integer) or np.prod(array.shape) * dtype.size > _LARGEST_SCANNED:
        return full_range(dtype)
    numbers = np.asarray(array)
    if dtype.is_integer:
        return Interval(float(numbers.min()), float(numbers.max())) if numbers.size else ZERO
    numbers = numbers.astype("float32") if dtype.size == 2 else numbers
    finite = numbers if np.isfinite(numbers).all() else numbers[np.isfinite(numbers)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    # The bits tell, whether or not this thread takes subnormal numbers for zeros.
    bits = finite[abs(finite) < limits(dtype).tiny].view(f"int{numbers.itemsize * 8}")
    flags = (bool(np.any(flag)) for flag in (np.isinf(numbers), np.isnan(numbers), bits < 0, bits << 1))
    return _flushed(Interval(low, high, *flags), dtype)


def range_under(
    function: Callable[..., Any], operands: Sequence[Interval], dtype: tf.DType, overflows: bool = True
) -> Interval:
    """Return the range of a function that is monotonic in each operand, except at -1, 0 and 1.

    `overflows` says that it passes through all large numbers on its way to an infinity, unlike a logarithm.
    """
    return _range_under(function, tuple(operands), dtype, overflows)


@functools.lru_cache(maxsize=4096)  # The branches of a policy, and each version of them, ask the same.
def _range_under(
    function: Callable[..., Any], operands: tuple[Interval, ...], dtype: tf.DType, overflows: bool
) -> Interval:
    corners = np.array(list(itertools.product(*(_corners(operand, dtype) for operand in operands)))).T
    with np.errstate(all="ignore"):
        results = np.asarray(function(*corners)).astype(dtype.as_numpy_dtype).astype("float64")
    reached = np.isfinite(results) | (overflows & np.isinf(results) & np.isfinite(corners).all(axis=0))
    largest = float(limits(dtype).max)
    numbers = results[reached].clip(-largest, largest) if reached.any() else np.zeros(1)
    low, high = float(numbers.min()), float(numbers.max())
    infinite, nan = bool(np.isinf(results).any()), bool(np.isnan(results).any())
    result = _flushed(Interval(low, high, infinite, nan), dtype)
    return replace(result, negative_zero=not result.smallest and bool(np.signbit(numbers).any()))


def widened(interval: Interval, dtype: tf.DType, factor: float = 1.0) -> Interval:
    """Scale an interval by `factor`, and leave room for the rounding of a kernel that is not exact."""
    slack = max(_WIDER, 1 + 4 * float(limits(dtype).eps))
    result = range_under(np.multiply, [interval, Interval(factor / slack, factor * slack)], dtype.real_dtype)
    return replace(result, subnormal=interval.subnormal)


def _corners(interval: Interval, dtype: tf.DType) -> list[float]:
    near = (0.0, float(limits(dtype).smallest_subnormal), 1 - float(limits(dtype).epsneg), 1.0)
    inside = [x for size in near for x in {size, -size} if interval.low < x < interval.high]
    odd = [-np.inf, np.inf] * interval.infinite + [np.nan] * interval.nan + [-0.0] * interval.negative_zero
    return [interval.low, interval.high, *inside, *odd]


def _flushed(interval: Interval, dtype: tf.DType) -> Interval:
    """Extend an interval to zero if it nears the subnormal numbers, which kernels may flush to zero."""
    if not 0 < interval.smallest < 2 * float(limits(dtype).tiny):
        return interval
    return replace(interval, low=min(interval.low, 0.0), high=max(interval.high, 0.0))


class Ranges:
    """Holds the range of every value in a function, and in the branches and caches inside it."""

    def __init__(self, function: Function, arguments: Sequence[Interval]) -> None:
        self._known: dict[Value, Interval] = {}
        self.results = self._through(function, arguments)

    def __getitem__(self, value: Value) -> Interval:
        if not value.given:
            return self._known.get(value) or full_range(value.dtype)
        if value not in _given:
            array = value.captured if value.constant is None else value.constant
            _given[value] = of_array(array, value.dtype)
        return _given[value]

    def _through(self, function: Function, arguments: Sequence[Interval]) -> tuple[Interval, ...]:
        self._known.update(zip(function.arguments, arguments, strict=False))
        for op in function.ops:
            if bodies := open_bodies(op):
                operands = [self[value] for value in op.body_operands]
                results = zip(*(self._through(body, operands) for body in bodies), strict=True)
                self._known.update(zip(op.outputs, map(union, results), strict=True))
            elif op.outputs and (found := self._of_results(op)) is not None:
                self._known.update((v, found) for v in op.outputs if v.dtype == op.outputs[0].dtype)
        return tuple(self[value] for value in function.results)

    def _of_results(self, op: Op) -> Interval | None:
        dtype = op.outputs[0].dtype
        if op.type in families.COPIES:
            copied = [self[value] for value in op.inputs if value.dtype == dtype]
            return union(copied + [ZERO] * (op.type in _PADDING)) if copied else None
        operands = [self[value] for value in op.inputs]
        if op.type == "Cast":
            return _cast(operands[0], op.inputs[0].dtype, dtype)
        if op.type in terms.TRANSFORMS:
            return _scaled(operands[0], 2 * terms.count(op), dtype, either_sign=True)
        if op.type == "ComplexAbs":
            return replace(widened(operands[0], dtype), low=0.0, negative_zero=False, subnormal=True)
        if not dtype.is_floating or any(value.dtype.is_complex for value in op.inputs):
            return None
        return _elementwise(op, operands, dtype) or _combined(op, operands, dtype)


def open_bodies(op: Op) -> Sequence[Function]:
    """Return the functions that stand for the op, where their ops are run as they stand."""
    if op.cache:
        return [op.cache.body]
    ours = op.type in families.CALLS and op.bodies[0].traced is None
    return op.bodies if ours or op.type in families.BRANCHES else ()


def fits(numbers: Interval, dtype: tf.DType) -> bool:
    """Return whether they can all be cut to whole numbers of the integer type."""
    return numbers.finite and dtype.min - 1 < numbers.low and numbers.high < dtype.max + 1


def _cast(numbers: Interval, source: tf.DType, dtype: tf.DType) -> Interval | None:
    if dtype.is_integer:
        return Interval(math.trunc(numbers.low), math.trunc(numbers.high)) if fits(numbers, dtype) else None
    if not dtype.is_floating or source.is_complex:
        return None
    result = range_under(np.positive, [numbers], dtype)
    return replace(result, subnormal=source.is_floating and not numbers.smallest)


def _elementwise(op: Op, operands: Sequence[Interval], dtype: tf.DType) -> Interval | None:
    both = union(operands) if operands else ZERO
    if op.type in _EXACT:
        return replace(range_under(_EXACT[op.type], operands, dtype), subnormal=dtype.size == 2)
    if op.type == "SquaredDifference":
        return range_under(np.square, [range_under(np.subtract, operands, dtype)], dtype)
    if op.type in _SELECTING or op.type == "ClipByValue":
        result = range_under(_SELECTING.get(op.type, np.clip), operands, dtype)
        signed = op.type != "Abs" and (result.negative_zero or both.negative_zero)
        odd = not result.smallest
        return replace(result, negative_zero=odd and signed, subnormal=odd and both.subnormal)
    if op.type in _APPROXIMATE:
        result = range_under(_APPROXIMATE[op.type], operands, dtype, overflows=op.type not in _LOGARITHMS)
        # On a processor that takes it for zero, a subnormal number may get a logarithm below all others.
        low = result.low - (op.type == "Log" and both.subnormal)
        return replace(widened(replace(result, low=low), dtype), subnormal=not result.smallest)
    if op.type == "Tan" and both.finite and both.largest < 1.5:
        return replace(widened(range_under(np.tan, operands, dtype), dtype), subnormal=both.subnormal)
    if op.type == "Pow" and operands[0].sign > 0 and not both.subnormal:
        result = widened(range_under(np.power, operands, dtype), dtype)
        return replace(result, nan=not both.finite, subnormal=not result.smallest)
    if op.type in _BOUNDED:
        floats = [numbers for numbers, value in zip(operands, op.inputs, strict=True) if value.dtype == dtype]
        return replace(_BOUNDED[op.type], nan=not all(x.finite for x in floats), subnormal=bool(floats))
    return None


def _combined(op: Op, operands: Sequence[Interval], dtype: tf.DType) -> Interval | None:
    """Return the range of an op that makes each number from several of its first operand's."""
    if not operands:
        return None
    first = operands[0]
    if op.type in ("Max", "Min"):
        return replace(first, infinite=first.infinite or not 0 < terms.count(op) < math.inf)
    if op.type in terms.SUMS:
        return _scaled(union([ZERO, *operands[: None if op.type == "AddN" else 1]]), terms.count(op), dtype)
    if op.type in terms.MEANS:
        # The sum on the way may overflow, and the mean of nothing is NaN.
        sound = _scaled(first, terms.count(op), dtype).finite and terms.count(op) > 0
        return _scaled(first, 1, dtype) if sound else None
    if op.type in terms.CONTRACTIONS:
        return _scaled(union([ZERO, range_under(np.multiply, operands, dtype)]), terms.count(op), dtype)
    if op.type in _INTERPOLATING:
        return _scaled(first, 1, dtype) if _scaled(first, 1 << 24, dtype).finite else None
    if op.type in ("ResizeBicubic", "ScaleAndTranslate"):
        return _scaled(first, _OVERSHOOT, dtype, either_sign=True)
    if op.type == "ImageProjectiveTransformV3" and union(operands).finite:
        return _scaled(union([ZERO, first, operands[3]]), 1, dtype)
    if (
        op.type in ("AdjustHue", "AdjustSaturation")
        and operands[1].finite
        and _scaled(first, 8, dtype).finite
    ):
        # No channel outgrows the greatest, but one may shrink to zero.
        return _scaled(union([ZERO, first]), 1, dtype, either_sign=first.low < 0)
    if op.type == "AdjustContrastv2" and operands[1].finite and _scaled(first, 1 << 32, dtype).finite:
        return _scaled(first, 1 + 2 * operands[1].largest, dtype, either_sign=True)
    return None


def _scaled(numbers: Interval, factor: float, dtype: tf.DType, either_sign: bool = False) -> Interval:
    """Return the range of a weighted sum of the numbers, whose weights add up to `factor` at most."""
    if either_sign:
        numbers = replace(numbers, low=-numbers.largest, high=numbers.largest)
    if not math.isfinite(factor) or not (result := widened(numbers, dtype, factor)).finite:
        return full_range(dtype)
    return result
