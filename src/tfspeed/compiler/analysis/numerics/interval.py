"""Do interval arithmetic on what is known of the numbers in a tensor."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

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
