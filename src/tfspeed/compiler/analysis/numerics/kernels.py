"""List the ops that give the very same bits when a rewrite runs them in another way. Any other op may not.

A kernel works through a tensor in vector registers and finishes the rest one by one, often by other formulas.
XLA has kernels of its own, and so has oneDNN, which tf.data uses unless it calls a function directly.
"""

import math

import tensorflow as tf

from tfspeed.compiler.analysis.numerics import terms
from tfspeed.compiler.analysis.numerics.errors import ROUNDED_ONCE, SELECTING, ULPS
from tfspeed.compiler.analysis.numerics.ranges import Ranges, fits
from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.effects import Effect, effect_of
from tfspeed.compiler.ir.families import names
from tfspeed.compiler.ir.ops import DOUBTFUL, Op, computes_with_floats, is_float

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


def same_anywhere(op: Op, ranges: Ranges) -> bool:
    """Return whether each number of the result is the same, wherever in a tensor its operands stand."""
    if not computes_with_floats(op):
        return True
    if op.type == "Cast" and op.outputs[0].dtype.is_integer:
        return fits(ranges[op.inputs[0]], op.outputs[0].dtype)
    return _is_real(op) and (op.type in _IN_TENSORFLOW or (op.type == "AddN" and len(op.inputs) <= 2))


def same_in_a_batch(op: Op, ranges: Ranges) -> bool:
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
    return not computes_with_floats(op) or op.type == "AddN" or any(op.type in family for family in known)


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
