"""Put the faster form of an op in its place. The op itself stays for the operands that a form does not cover."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfspeed.compiler.analysis.numerics.kernels import same_in_a_form
from tfspeed.compiler.analysis.numerics.tolerances import Tolerances
from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.ir import Op, edit
from tfspeed.compiler.ir.ops import DOUBTFUL
from tfspeed.compiler.vectorize.pixels import colours, filters, mixing, projective


# Each takes an op, a function that writes it as it is, and its operands. It returns the result, or None.
_FORMS: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys(colours.COLOUR_OPS, colours.changed_colours),
    "ImageProjectiveTransformV2": projective.warped,
    "ImageProjectiveTransformV3": projective.warped,
    "DepthwiseConv2dNative": filters.filtered,
    "MatMul": mixing.weighted,
}


class _NoForm(Exception):
    """The op has no form for operands of these types and shapes."""


def in_faster_form(op: Op, tolerances: Tolerances) -> Sequence[Op]:
    """Return ops that make the op's result to the same bits, or none if it has no faster form."""
    if op.type not in _FORMS or DOUBTFUL in op.attrs:
        return ()
    if not same_in_a_form(op, tolerances.ranges) and not tolerances.allow(op):
        return ()

    def body(*operands: tf.Tensor) -> list[tf.Tensor]:
        if (result := _FORMS[op.type](op, lambda: emit(op, operands)[1], *operands)) is None:
            raise _NoForm
        return [result]

    try:
        ops, [result] = edit.spliced(body, op.inputs)
    except _NoForm:
        return ()
    last = replace(edit.identity(result, op.outputs[0]), done=op.done)
    return [replace(new, after=new.after | op.after, traceback=op.traceback) for new in (*ops, last)]
