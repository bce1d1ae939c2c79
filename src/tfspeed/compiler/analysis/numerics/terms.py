"""List the ops that add many numbers up, and count how many."""

import math

from tfspeed.compiler.ir import Op
from tfspeed.compiler.ir.families import names

SUMS = names("Sum Cumsum AddN")
MEANS = names("Mean AvgPool AvgPool3D")
# Each term is a product of a number from the first operand and one from the second.
CONTRACTIONS = names("MatMul BatchMatMulV2 BatchMatMulV3 Conv2D Conv3D DepthwiseConv2dNative")
TRANSFORMS = frozenset(f"{kind}FFT{axes}" for kind in ("", "I", "R", "IR") for axes in ("", "2D", "3D"))


def count(op: Op) -> float:
    """Return the most terms in one number of the result, or infinity if that is not known."""
    first, last = op.inputs[0].shape, op.inputs[-1]
    if op.type == "AddN":
        return len(op.inputs)
    if op.type.startswith("AvgPool"):
        return float(math.prod(op.attr("ksize")))
    if first.rank is None or last.shape.rank is None:
        return math.inf
    if op.type in TRANSFORMS:
        sizes = first[-int(op.type[-2]) if op.type.endswith("D") else -1 :].as_list()
    elif "MatMul" in op.type:
        sizes = [first[-2 if op.attr("transpose_a") or op.attr("adj_x") else -1]]
    elif "Conv" in op.type:
        sizes = last.shape[: 2 if op.type.startswith("Depthwise") else -1].as_list()
    elif op.type.endswith("Softmax"):
        sizes = [first[-1]]
    elif (axes := reduced_axes(op)) is not None:
        sizes = [first[axis] for axis in axes]
    else:
        return math.inf
    return math.inf if None in sizes else float(math.prod(sizes))


def reduced_axes(op: Op) -> set[int] | None:
    """Return the axes of a reduction or a scan, counted from 0, if they are known and valid."""
    rank, axes = op.inputs[0].shape.rank, op.inputs[1].constant
    if rank is None or axes is None or not all(-rank <= axis < rank for axis in axes.flat):
        return None
    return {int(axis) % rank for axis in axes.flat}
