"""Put the faster form of an op in its place. The op stays for operands that the form does not cover."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfspeed.compiler.analysis.numerics.kernels import same_in_a_form
from tfspeed.compiler.analysis.numerics.tolerances import Tolerances
from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.ir import Function, Op, Value, edit
from tfspeed.compiler.ir.ops import DOUBTFUL
from tfspeed.compiler.ir.read import trace
from tfspeed.compiler.vectorize.pixels import colours, filters, mixing, projective, resizes
from tfspeed.compiler.vectorize.pixels.form import Use, lacks_subnormals
from tfspeed.internals.graph import graphs
from tfspeed.internals.graph.function_defs import INLINES_BRANCHES
from tfspeed.internals.graph.memo import Memo

# Each takes a Use and the op's operands. It returns the result, or None.
_FORMS: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys(colours.COLOUR_OPS, colours.changed_colours),
    "ImageProjectiveTransformV2": projective.warped,
    "ImageProjectiveTransformV3": projective.warped,
    "DepthwiseConv2dNative": filters.filtered,
    "ResizeNearestNeighbor": resizes.nearest,
    "ScaleAndTranslate": resizes.antialiased,
    "MatMul": mixing.weighted,
}
_functions: Memo[Hashable, Function] = Memo(most_entries=128)


class _NoForm(Exception):
    """The op has no form for operands of these types and shapes."""


def in_faster_form(op: Op, caller: Function, tolerances: Tolerances, batch: int | None) -> Sequence[Op]:
    """Return ops that make the op's result to the same bits, or none if it has no faster form."""
    if op.type not in _FORMS or DOUBTFUL in op.attrs or op.inputs[0].shape.rank is None:
        return ()
    if op.type == "MatMul" and not mixing.mixes_pixels(op, caller):
        return ()
    if (function := _written(op, batch)) is None:
        return ()
    # A form relies on the shape, which `set_shape` may have declared falsely. As a branch it is also
    # prepared only once for an iterator, however many places call it.
    is_safe = same_in_a_form(op, tolerances.ranges) or tolerances.allow(op)
    checks, [fits] = edit.spliced(_has_its_shape if is_safe else _also_lacks_subnormals, op.inputs[:1])
    arguments, results = (tuple(Value(v.dtype, v.shape) for v in part) for part in (op.inputs, op.outputs))
    kept = replace(op, inputs=arguments, outputs=results, done=object(), after=frozenset())
    branches = {"then_branch": (function,), "else_branch": (Function(arguments, (kept,), results),)}
    call = replace(op, type="StatelessIf", inputs=(fits, *op.inputs), attrs={}, functions=branches)
    types = {"Tin": [value.dtype for value in arguments], "Tout": [value.dtype for value in results]}
    marks = {INLINES_BRANCHES: False, graphs.RARE: True}
    call = call.with_attrs(Tcond=tf.bool, output_shapes=[value.shape for value in results], **types, **marks)
    return [*(replace(check, traceback=op.traceback) for check in checks), call]


def _has_its_shape(images: tf.Tensor) -> list[tf.Tensor]:
    declared, shape = [size or 0 for size in images.shape], tf.raw_ops.Shape(input=images)
    known = shape if all(declared) else shape * [min(size, 1) for size in declared]
    return [tf.reduce_all(tf.equal(known, declared))]


def _also_lacks_subnormals(images: tf.Tensor) -> list[tf.Tensor]:
    return [_has_its_shape(images)[0] & lacks_subnormals(images)]


def _written(op: Op, batch: int | None) -> Function | None:
    """Return the form as a function of the op's operands. A policy's branches hold the same op many times."""

    def body(*operands: tf.Tensor) -> list[tf.Tensor]:
        if (result := _FORMS[op.type](Use(op, lambda: emit(op, operands)[1], batch), *operands)) is None:
            raise _NoForm
        return [result]

    # Of constants, a form looks only at the size of a result.
    sizes = [v.constant.tobytes() for v in op.inputs if v.constant is not None and v.shape == [2]]
    attrs = sorted((name, value.SerializeToString()) for name, value in op.attrs.items())
    specs = [value.spec for value in op.inputs]
    if (
        function := _functions.get(
            key := (op.type, op.device, batch, op.outputs[0].spec, *attrs, *specs, *sizes)
        )
    ) is None:
        try:
            _functions.put(key, function := trace(body, specs))
        except _NoForm:
            return None
    return function
