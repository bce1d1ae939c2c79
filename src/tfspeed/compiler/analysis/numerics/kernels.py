"""Tell which ops keep their bits when a rewrite runs them in another way, and how far off the others can be.

An op that is in none of the lists may change its bits, and has no bound.

A kernel works through a tensor in vector registers and finishes the rest one by one, often by other formulas.
XLA has kernels of its own, and so has oneDNN, which tf.data uses unless it calls a function directly.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import tensorflow as tf

from tfspeed.compiler.analysis.numerics import terms
from tfspeed.compiler.analysis.numerics.ranges import Interval, Ranges, fits, limits, union
from tfspeed.compiler.ir import Effect, Op, effect_of, families
from tfspeed.compiler.ir.families import names
from tfspeed.compiler.ir.ops import DOUBTFUL, computes_with_floats, is_float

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
# The same at any place of any tensor, also in XLA.
ANYWHERE = (
    ROUNDED_ONCE
    | families.COMPARISONS - {"ApproximateEqual"}
    | names("Neg Abs Floor Ceil Round Rint IsNan IsInf IsFinite ZerosLike OnesLike Bitcast")
)
_IN_TENSORFLOW = ANYWHERE | names(
    "FloorDiv FloorMod Bucketize ApproximateEqual CheckNumerics CheckNumericsV2"
)
# These work through each example in an order that does not depend on the others.
BY_EXAMPLE = (
    families.IMAGE_FILTERS
    | terms.TRANSFORMS
    | names("ArgMax ArgMin TopKV2 LowerBound UpperBound Cumsum Cumprod AsString")
    | names("ScatterNd TensorScatterAdd TensorScatterSub UnsortedSegmentSum")
)
# The floats among their operands are parameters, or are handed on.
_NO_ARITHMETIC = (
    names("DecodeCSV ParseExampleV2 ParseSequenceExampleV2 LookupTableFindV2 DenseBincount RaggedBincount")
    | names(
        "Real Imag Complex Conj RaggedTensorToVariant SerializeSparse AssignVariableOp PrintV2 StringFormat"
    )
    | names("TensorListSetItem TensorListFromTensor TensorListPushBack")
    | families.DRAWS
)
_WIDEST_REGISTER = 16  # floats
# Bytes. A longer sum is halved at a register's edge, and a longer one still is shared out among threads.
_LONGEST_UNCUT, _LONGEST_UNSHARED = 16 << 10, 128 << 10


@dataclass(frozen=True)
class ErrorBound:
    """Bounds the error of x by `absolute + relative * abs(x)`. NaN and infinity stay where they are."""

    absolute: float = 0.0
    relative: float = 0.0
    zeros: bool = True  # whether 0, -0 and a subnormal number may stand for each other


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
    if op.type == "AdjustHue":
        return ErrorBound(zeros=operands[0].subnormal and not no_subnormals)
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
        if error is not None and op.type in terms.MEANS and count > 0:
            return ErrorBound(max(error.absolute / count, flushed), error.relative + ulp)
        return error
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
    if term.sign:
        return ErrorBound(count * flushed, relative)
    return ErrorBound(relative * count * term.largest + flushed)


def _is_moderate(numbers: Interval) -> bool:
    return numbers.finite and numbers.largest < _MODERATE


def same_anywhere(op: Op, ranges: Ranges) -> bool:
    """Return whether each number of the result is the same, wherever in a tensor its operands stand."""
    if not computes_with_floats(op):
        return True
    if op.type == "Cast" and op.outputs[0].dtype.is_integer:
        return fits(ranges[op.inputs[0]], op.outputs[0].dtype)
    return _is_real(op) and (op.type in _IN_TENSORFLOW or (op.type == "AddN" and len(op.inputs) <= 2))


def same_in_a_form(op: Op, ranges: Ranges) -> bool:
    """Return whether an image op keeps its bits in its faster form. A hue's may flush subnormal ones."""
    return op.type != "AdjustHue" or not ranges[op.inputs[0]].subnormal


def same_in_a_batch(op: Op, ranges: Ranges) -> bool:
    if not same_in_a_form(op, ranges):
        return op.inputs[1].given
    if op.type in families.NORMAL_DRAWS:
        return effect_of(op) is Effect.RANDOM
    # The batching rule of a cast sees to floats that do not fit.
    if op.type in BY_EXAMPLE or op.type in _NO_ARITHMETIC or op.type == "Cast" or same_anywhere(op, ranges):
        return True
    if not all(value.static and value.dtype.size > 2 for value in op.inputs) or not _is_real(op):
        return False
    if op.type in families.REDUCTIONS:
        return _reduces_last_axes(op)
    # Where an example fills whole registers, all of it is computed in them, in a batch as well.
    shape = op.outputs[0].shape if op.type in families.ELEMENTWISE else None
    alike = all(value.shape == shape or (value.given and value.shape.rank == 0) for value in op.inputs)
    return shape is not None and alike and shape.num_elements() % _WIDEST_REGISTER == 0


def same_in_xla(op: Op, ranges: Ranges) -> bool:
    """Return whether XLA gives the op the same bits, provided that it is not fused with others."""
    return same_anywhere(op, ranges) and (op.type in ANYWHERE or not computes_with_floats(op))


def same_without_onednn(op: Op) -> bool:
    known = (_IN_TENSORFLOW, BY_EXAMPLE, _NO_ARITHMETIC, SELECTING, ULPS, families.REDUCTIONS)
    return (
        not computes_with_floats(op)
        or op.type in ("AddN", "MapDefun")
        or any(op.type in family for family in known)
    )


def _is_real(op: Op) -> bool:
    return DOUBTFUL not in op.attrs and not any(is_float(v) and v.dtype.is_complex for v in op.inputs)


def _reduces_last_axes(op: Op) -> bool:
    shape, axes = op.inputs[0].shape, terms.reduced_axes(op)
    if axes is None or op.inputs[0].dtype not in (tf.float32, tf.float64):
        return False
    first = min((axis for axis in axes if shape[axis] > 1), default=shape.rank)
    count = terms.count(op)
    longest = _LONGEST_UNCUT if count % _WIDEST_REGISTER else _LONGEST_UNSHARED
    return math.prod(shape[first:]) == count and count * op.inputs[0].dtype.size <= longest
