"""Put the faster form of an op in its place. The op itself stays for the operands that a form does not cover."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.ir import Op, edit
from tfspeed.compiler.ir.ops import DOUBTFUL
from tfspeed.compiler.vectorize.pixels import colours, filters, form, mixing, projective


def _colours(op: Op, images: tf.Tensor, *amount: tf.Tensor) -> list[tf.Tensor] | None:
    is_scalar = all(each.shape == [] for each in amount)
    return colours.changed_colours(op.type, images, *amount) if is_scalar else None


# Each takes an op and its operands. It returns the results of a form, or None.
_FORMS: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys(colours.COLOUR_OPS, _colours),
    "ImageProjectiveTransformV2": projective.warped,
    "ImageProjectiveTransformV3": projective.warped,
    "DepthwiseConv2dNative": filters.filtered,
    "MatMul": mixing.weighted,
}


class _NoForm(Exception):
    """The op has no form for operands of these types and shapes."""


def in_faster_form(op: Op) -> Sequence[Op]:
    """Return ops that make the op's result to the same bits, or none if it has no faster form."""
    if op.type not in _FORMS or DOUBTFUL in op.attrs:
        return ()

    def body(*operands: tf.Tensor) -> list[tf.Tensor]:
        if (results := _FORMS[op.type](op, *operands)) is None:
            raise _NoForm
        return [form.or_else(results, lambda: emit(op, operands)[1])]

    try:
        ops, [result] = edit.spliced(body, op.inputs)
    except _NoForm:
        return ()
    last = replace(edit.identity(result, op.outputs[0]), done=op.done)
    return [replace(new, after=new.after | op.after, traceback=op.traceback) for new in (*ops, last)]
