"""Bound how far apart two correct kernels of an op can be. An op that is not listed has no bound."""

from collections.abc import Mapping
from dataclasses import dataclass

from tfspeed.compiler.analysis.numerics import terms
from tfspeed.compiler.analysis.numerics.interval import Interval, limits, union
from tfspeed.compiler.analysis.numerics.ranges import Ranges
from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.families import names
from tfspeed.compiler.ir.ops import DOUBTFUL, Op, is_float


@dataclass(frozen=True)
class ErrorBound:
    """Bounds the error of x by `absolute + relative * abs(x)`. NaN and infinity stay where they are."""

    absolute: float = 0.0
    relative: float = 0.0
    zeros: bool = True  # whether 0, -0 and a subnormal number may stand for each other


# IEEE 754 fixes the results of these for real numbers.
ROUNDED_ONCE = names(
    "Add AddV2 Sub Mul Div RealDiv DivNoNan MulNoNan Square SquaredDifference Sqrt BiasAdd LeakyRelu "
    "Softsign Cast"
)
# These pick one of their operands, and differ only in which of two zeros that is.
SELECTING = names("Maximum Minimum Max Min Relu Relu6 ClipByValue")
# Units in the last place of a float32. The test of this table measures every entry.
ULPS: Mapping[str, int] = {
    **dict.fromkeys(names("Log Log1p Exp Rsqrt Reciprocal Inv Sin Cos Asin Acos Atan Atan2 ComplexAbs"), 4),
    **dict.fromkeys(names("Expm1 Tan Atanh Tanh Sigmoid Softplus Pow"), 16),
    **dict.fromkeys(families.NORMAL_DRAWS, 4),
}
_ULPS_OF_FLOAT64 = 512  # for all of them; XLA's log1p is off by about a hundred
# Some kernels take a subnormal operand for zero and some do not, and here the results are far apart.
STEEP_AT_ZERO = names("Log Pow Atan2 Sign")
# A result of these is zero only where the operand settles that.
_NEVER_UNDERFLOW = names("Log Log1p Expm1 Rsqrt Sin Cos Tan Acos Atan Atanh Tanh Sqrt") | SELECTING
_MODERATE = 1e12  # a product of three such numbers is a float32, in whatever order


def kernel_error(op: Op, ranges: Ranges, no_subnormals: bool = False) -> ErrorBound | None:
    """Return the op's error bound, if any. `no_subnormals` says that its operands are checked for those."""
    result = op.outputs[0] if len(op.outputs) == 1 else None
    if result is None or not result.dtype.is_floating:
        return None
    operands = [ranges[value] for value in op.inputs if is_float(value)]
    if op.type in STEEP_AT_ZERO and not no_subnormals and union(operands).subnormal:
        return None
    if DOUBTFUL in op.attrs and op.type not in families.ASSOCIATIVE:
        return None
    if op.type in SELECTING or op.type == "Sign":
        odd = union(operands).negative_zero or union(operands).subnormal
        return ErrorBound(zeros=odd and not ranges[result].smallest)
    ulp, largest = float(limits(result.dtype).eps), float(limits(result.dtype).max)
    flushed = 0.0 if op.type in _NEVER_UNDERFLOW else 4 * float(limits(result.dtype).tiny)
    if DOUBTFUL in op.attrs and op.type == "Mul":
        return ErrorBound(flushed, 2 * ulp) if _is_moderate(union([*operands, ranges[result]])) else None
    if DOUBTFUL in op.attrs:
        return _of_sum(union(operands), len(operands), ulp, flushed, largest)
    if op.type in ROUNDED_ONCE or (op.type == "AddN" and len(operands) <= 2):
        return ErrorBound(flushed, ulp)
    if op.type in ULPS:
        ulps = _ULPS_OF_FLOAT64 if result.dtype.size == 8 else ULPS[op.type]
        unsure = op.type in ("Pow", "ComplexAbs") and ranges[result].largest > largest / 2
        return None if unsure else ErrorBound(flushed, ulps * ulp)
    if op.type == "Softmax" and _is_moderate(operands[0]):
        return ErrorBound(flushed, (terms.count(op) + 16) * ulp)
    if op.type in terms.CONTRACTIONS and union(operands).finite:
        size = operands[0].largest * operands[1].largest
        product = Interval(0 if operands[0].sign and operands[1].sign else -size, size)
        return _of_sum(product, terms.count(op), ulp, flushed, largest)
    if op.type in terms.SUMS | terms.MEANS:
        error = _of_sum(union(operands), count := terms.count(op), ulp, flushed, largest)
        mean = error is not None and op.type in terms.MEANS and count > 0
        return (
            ErrorBound(max(error.absolute / count, flushed), error.relative + ulp)
            if error and mean
            else error
        )
    return None


def regrouping_error(op: Op, ranges: Ranges) -> ErrorBound | None:
    """Bound the error of a sum, product or quotient that a compiler may regroup, or not round at all."""
    result, floats = op.outputs[0], [ranges[value] for value in (*op.inputs, *op.outputs) if is_float(value)]
    if not result.dtype.is_floating or not _is_moderate(union(floats)):
        return None
    ulp, underflow = float(limits(result.dtype).eps), float(limits(result.dtype).tiny) * _MODERATE
    if op.type in ("Add", "AddV2", "Sub"):
        return ErrorBound(2 * ulp * union(floats).largest + underflow)
    divides = op.type in ("Div", "RealDiv") and floats[1].smallest > 1 / _MODERATE
    widens = op.type == "Cast" and op.inputs[0].dtype.is_integer
    return ErrorBound(underflow, 4 * ulp) if op.type == "Mul" or divides or widens else None


def _of_sum(term: Interval, count: float, ulp: float, flushed: float, largest: float) -> ErrorBound | None:
    """Bound a sum's error. Each addition rounds by half a unit of the sum so far, even if terms cancel."""
    if not term.finite or not count * term.largest < largest / 2:
        return None
    relative = count * ulp / 2
    return (
        ErrorBound(count * flushed, relative)
        if term.sign
        else ErrorBound(relative * count * term.largest + flushed)
    )


def _is_moderate(numbers: Interval) -> bool:
    return numbers.finite and numbers.largest < _MODERATE
