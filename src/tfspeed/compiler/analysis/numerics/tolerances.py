"""Follow back from a function's results how far each float may be off.

`sqrt(1 - x / 255)` is NaN if the quotient is a last bit too large, and `int(log(x) / log(10))` another label.
So an error is tolerated only through the ops listed here, which are known to keep it small.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from tfspeed.compiler.analysis.numerics import terms
from tfspeed.compiler.analysis.numerics.kernels import SELECTING, ErrorBound, kernel_error, regrouping_error
from tfspeed.compiler.analysis.numerics.ranges import Interval, Ranges, limits, open_bodies
from tfspeed.compiler.ir import Function, Op, Value, families
from tfspeed.compiler.ir.families import names
from tfspeed.compiler.ir.ops import is_float


@dataclass(frozen=True)
class Tolerance(ErrorBound):
    """The largest error that a value may have without harm to the ops that read it."""

    def __and__(self, other: "Tolerance") -> "Tolerance":
        absolute, relative = min(self.absolute, other.absolute), min(self.relative, other.relative)
        return Tolerance(absolute, relative, self.zeros and other.zeros)

    def at(self, size: float) -> float:
        return self.absolute + (self.relative * size if size else 0.0)

    def allows(self, error: ErrorBound | None, numbers: Interval) -> bool:
        if error is None or (error.zeros and not self.zeros and not numbers.smallest):
            return False
        sizes = (numbers.smallest, numbers.largest)
        return all(error.absolute + error.relative * size <= self.at(size) for size in sizes)


EXACT, UNUSED = Tolerance(zeros=False), Tolerance(math.inf, math.inf)
_SAME_SIGN = Tolerance(relative=0.5)


def output_tolerance(dtype: tf.DType, numbers: Interval) -> Tolerance:
    """Return what counts as rounding in a pipeline's output. In half precision, nothing does."""
    absolute, relative = (1e-12, 1e-12) if dtype.real_dtype == tf.float64 else (1e-5, 3e-5)
    return Tolerance(absolute * min(numbers.largest, 1.0), relative)


class Tolerances:
    """Holds the tolerance of every float in a function, and in the branches and caches inside it."""

    def __init__(self, function: Function, ranges: Ranges, results: Sequence[Tolerance]) -> None:
        self.ranges, self._known = ranges, dict[Value, Tolerance]()
        self.arguments = self._back_through(function, results)

    def __getitem__(self, value: Value) -> Tolerance:
        return self._known.get(value, EXACT)

    def allow(self, op: Op, no_subnormals: bool = False) -> bool:
        """Return whether any correct kernel may compute the op."""
        error = kernel_error(op, self.ranges, no_subnormals)
        return bool(op.outputs) and self[op.outputs[0]].allows(error, self.ranges[op.outputs[0]])

    def allow_regrouping(self, op: Op) -> bool:
        return self[op.outputs[0]].allows(regrouping_error(op, self.ranges), self.ranges[op.outputs[0]])

    def _require(self, values: Sequence[Value], tolerances: Sequence[Tolerance]) -> None:
        for value, tolerance in zip(values, tolerances, strict=False):
            if is_float(value):
                self._known[value] = self._known.get(value, UNUSED) & tolerance

    def _back_through(self, function: Function, results: Sequence[Tolerance]) -> tuple[Tolerance, ...]:
        self._require(function.results, results)
        for op in reversed(function.ops):
            self._require(op.outputs, [UNUSED] * len(op.outputs))
            for body in (bodies := open_bodies(op)):
                self._require(op.inputs[: op.type in families.BRANCHES], [EXACT])
                self._require(op.body_operands, self._back_through(body, [self[v] for v in op.outputs]))
            if not bodies and any(map(is_float, op.inputs)):
                self._require(op.inputs, self._of_operands(op))
        return tuple(self._known.get(value, UNUSED) for value in function.arguments)

    def _of_operands(self, op: Op) -> Sequence[Tolerance]:
        count, operands = len(op.inputs), [self.ranges[value] for value in op.inputs]
        if op.type in _IGNORE_VALUES:
            return [UNUSED] * count
        needed = UNUSED
        for value in filter(is_float, op.outputs):
            needed &= self[value]
        if op.type in _PASS_THROUGH:
            return [needed] * count
        if op.type in _ORDERINGS:
            with_zero = any(not numbers.largest and numbers.finite for numbers in operands)
            return [_SAME_SIGN if with_zero else Tolerance()] * count
        smooth = op.type in _SMOOTH_AT_ZERO and (needed.zeros or bool(self.ranges[op.outputs[0]].smallest))
        # A quotient is steep only in its divisor. Far from zero, what an op does there makes no difference.
        plain = [
            Tolerance(zeros=(smooth and not (position and op.type in _QUOTIENTS)) or bool(numbers.smallest))
            for position, numbers in enumerate(operands)
        ]
        # Given other operands, the op also rounds another way.
        if op.type not in _RULES or not self.allow(op, no_subnormals=True) or _may_overflow(op, self.ranges):
            return plain
        # Where a number is absolutely off, it may be on the other side of zero too.
        result = self.ranges[op.outputs[0]]
        found = _RULES[op.type](op, replace(needed, absolute=needed.at(result.smallest)), operands, result)
        return [
            Tolerance(each.absolute if base.zeros else 0.0, each.relative, base.zeros)
            for each, base in zip((*found, *plain[len(found) :]), plain, strict=True)
        ]


def _may_overflow(op: Op, ranges: Ranges) -> bool:
    """Return whether a slightly larger operand could make a finite result infinite."""
    info = limits(op.outputs[0].dtype)
    if ranges[op.outputs[0]].largest < float(info.max) / 2:
        return False
    operands = [ranges[value] for value in op.inputs]
    least = min(numbers.largest for numbers in operands)
    if op.type in _ADDITIONS:
        return least > float(info.max) * float(info.eps) / 8
    if op.type in _QUOTIENTS:
        return operands[1].smallest < 1
    return op.type != "Mul" or least > 1


# Given what an op's result tolerates, and the ranges of its operands and result, returns what they tolerate.
_Backward = Callable[[Op, Tolerance, Sequence[Interval], Interval], Sequence[Tolerance]]


def _over(amount: float, size: float) -> float:
    return amount / size if size else math.inf


def _addition(op: Op, needed: Tolerance, operands: Sequence[Interval], _: Interval) -> list[Tolerance]:
    left, right = operands
    if left.sign and left.sign == (-right.sign if op.type == "Sub" else right.sign):
        return [needed, needed]
    # Where the two cancel, a term is as large as the other and the sum is zero.
    return [
        replace(needed, relative=min(needed.relative, _over(needed.absolute, other.largest)))
        for other in (right, left)
    ]


def _product(_: Op, needed: Tolerance, operands: Sequence[Interval], __: Interval) -> list[Tolerance]:
    return [
        replace(needed, absolute=0.0 if other.infinite else _over(needed.absolute, other.largest))
        for other in reversed(operands)
    ]


def _quotient(_: Op, needed: Tolerance, operands: Sequence[Interval], __: Interval) -> list[Tolerance]:
    least = operands[1].smallest
    of_dividend = replace(needed, absolute=needed.absolute * least if least else 0.0)
    return [of_dividend, replace(needed, absolute=0.0)]


def _power(op: Op, needed: Tolerance, operands: Sequence[Interval], result: Interval) -> list[Tolerance]:
    """Handle a power, in which a relative error of the base grows by the exponent."""
    exponent = operands[1].largest if op.type == "Pow" else 2 if op.type == "Square" else 1
    if not operands[-1].finite and op.type == "Pow":
        return []
    absolute = _over(needed.absolute, 2 * operands[0].largest) if op.type == "Square" else 0.0
    relative = max(needed.relative, _over(needed.absolute, result.largest))
    return [Tolerance(absolute, relative / max(exponent, 1))]


def _logarithm(op: Op, needed: Tolerance, operands: Sequence[Interval], _: Interval) -> list[Tolerance]:
    if op.type == "Log":
        return [Tolerance(relative=min(needed.absolute, 0.5))]
    return [replace(needed, relative=max(needed.absolute, needed.relative))] if operands[0].sign > 0 else []


def _exponential(_: Op, needed: Tolerance, __: Sequence[Interval], result: Interval) -> list[Tolerance]:
    return [Tolerance(max(needed.relative, _over(needed.absolute, result.largest)) / 2)]


def _bounded_slope(op: Op, needed: Tolerance, _: Sequence[Interval], __: Interval) -> list[Tolerance]:
    """Handle a function whose slope is about 1 at most."""
    # Where it levels off, the slope falls as fast as the operand grows.
    levels_off = op.type not in ("Sin", "Cos", "Softplus")
    return [Tolerance(needed.absolute / 2, needed.absolute if levels_off else 0.0)]


def _sum(op: Op, needed: Tolerance, operands: Sequence[Interval], _: Interval) -> list[Tolerance]:
    """Return the tolerance of a sum's terms, or of the two factors of each."""
    contracts = op.type in terms.CONTRACTIONS
    data = operands if contracts or op.type == "AddN" else operands[:1]
    signs = {numbers.sign for numbers in data}
    relative = needed.relative if 0 not in signs and (contracts or len(signs) == 1) else 0.0
    count = 1 if op.type in terms.MEANS else terms.count(op)
    weights = [other.largest for other in reversed(data)] if contracts else [1.0] * len(data)
    return [Tolerance(_over(needed.absolute, count * weight), relative) for weight in weights]


def _same(_: Op, needed: Tolerance, __: Sequence[Interval], ___: Interval) -> list[Tolerance]:
    return [needed]


_ADDITIONS, _QUOTIENTS = names("Add AddV2 Sub BiasAdd"), names("Div RealDiv")
_RULES: Mapping[str, _Backward] = {
    **dict.fromkeys(_ADDITIONS, _addition),
    **dict.fromkeys(_QUOTIENTS, _quotient),
    **dict.fromkeys(names("Square Sqrt Rsqrt Reciprocal Inv Pow"), _power),
    **dict.fromkeys(("Log", "Log1p"), _logarithm),
    **dict.fromkeys(("Exp", "Softmax"), _exponential),
    **dict.fromkeys(names("Tanh Sigmoid Atan Softsign Sin Cos Softplus"), _bounded_slope),
    **dict.fromkeys(terms.SUMS | terms.MEANS | terms.CONTRACTIONS, _sum),
    "Mul": _product,
    "Cast": _same,
}
# No number matters to these, as long as it stays finite.
_IGNORE_VALUES = families.SHAPE_QUERIES | names("ZerosLike OnesLike IsNan IsInf IsFinite Assert")
_PASS_THROUGH = families.COPIES | SELECTING | names("Neg Abs CheckNumerics CheckNumericsV2")
_ORDERINGS = families.COMPARISONS - {"ApproximateEqual"}
# These treat 0, -0 and subnormal numbers alike, but for which of those they give.
_SMOOTH_AT_ZERO = (
    _RULES.keys() - names("Rsqrt Reciprocal Inv Pow Log")
    | terms.TRANSFORMS
    | families.IMAGE_FILTERS
    | names(
        "Expm1 Erf Erfc Floor Ceil Round Rint SquaredDifference LeakyRelu Elu Selu Prod LogSoftmax MaxPool"
    )
    | names("ArgMax ArgMin Bucketize LowerBound UpperBound Einsum")
)
