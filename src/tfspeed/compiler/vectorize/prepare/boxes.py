"""Turn a box of any size that is cut out and padded again, as in CutMix, into a mask of static shape.

`pad(slice(x, begin, size), paddings)` becomes `where(inside, shifted x, 0)`, which can be batched.
"""

from collections.abc import Sequence

import tensorflow as tf

from tfspeed.compiler.ir import Function, Op, Value
from tfspeed.compiler.vectorize.call import gather_checked, require
from tfspeed.compiler.vectorize.prepare.rewriting import Replacement, replaced, written_as
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import SymbolicLengths

# For each axis of a value, the axis of the box that it is; None for an added one.
Axes = Sequence[int | None]


def mask_boxes(function: Function) -> Function:
    found: dict[Op, Replacement] = {}
    unneeded: set[Value] = set()
    for cut in function.ops:
        if cut.type != "Slice" or not cut.inputs[0].static or cut.outputs[0].static:
            continue
        source = cut.inputs[0]
        if 0 in source.shape or not (source.dtype.is_floating or source.dtype.is_integer):
            continue
        views, readers = _views(cut, function)
        pads = [op for op in readers if op.type in ("Pad", "PadV2") and op.outputs[0].static]
        shapes = [op for op in readers if op.type == "Shape"]
        only_padded = all(op.inputs[0] in views and views.keys().isdisjoint(op.inputs[1:]) for op in pads)
        escapes = len(pads + shapes) != len(readers) or views.keys() & function.results
        if pads and only_padded and not escapes:
            found |= {op: _masked(cut, op, views[op.inputs[0]], function) for op in pads}
            found |= {op: _shape_of_box(cut, op, views[op.inputs[0]]) for op in shapes}
            unneeded.update(views)
    if not found:
        return function
    lengths = SymbolicLengths(function)
    # What replaces a pad raises the slice's errors too.
    lengths.worked_out.update(unneeded)
    return replaced(lengths, found)


def _views(cut: Op, function: Function) -> tuple[dict[Value, Axes], list[Op]]:
    """Return the box with axes of length 1 added or removed, and the other ops that read any of those."""
    views: dict[Value, Axes] = {cut.outputs[0]: range(cut.inputs[0].shape.rank)}
    readers = []
    for op in function.ops:
        if views.keys().isdisjoint(op.inputs):
            continue
        source = op.inputs[0]
        axes = list(views.get(source, ()))
        if op.type == "ExpandDims" and op.inputs[1].constant is not None:
            axes.insert(int(op.inputs[1].constant.item()) % (len(axes) + 1), None)
        elif op.type == "Squeeze" and (gone := {axis % len(axes) for axis in op.attr("squeeze_dims")}):
            if any(source.shape[axis] != 1 for axis in gone):
                readers.append(op)
                continue
            axes = [axis for position, axis in enumerate(axes) if position not in gone]
        elif op.type != "Identity":
            readers.append(op)
            continue
        views[op.outputs[0]] = axes
    return views, readers


def _sizes(cut: Op, begin: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return tf.where(size == -1, tf.constant(cut.inputs[0].shape.as_list(), size.dtype) - begin, size)


def _along(axes: Axes, vector: tf.Tensor, added: int) -> list[tf.Tensor]:
    return [
        tf.constant(added, tf.int64) if axis is None else tf.cast(vector[axis], tf.int64) for axis in axes
    ]


def _shape_of_box(cut: Op, query: Op, axes: Axes) -> Replacement:
    def shape(begin: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.stack(_along(axes, _sizes(cut, begin, size), 1)), query.outputs[0].dtype)

    return written_as(shape, *cut.inputs[1:])


def _masked(cut: Op, pad: Op, axes: Axes, function: Function) -> Replacement:
    whole, wanted = cut.inputs[0].shape.as_list(), pad.outputs[0].shape.as_list()
    begins, amounts = _packed(cut.inputs[1], function), _packed(pad.inputs[1], function)
    filler = pad.inputs[2] if pad.type == "PadV2" else Value.of(0, pad.inputs[0].dtype)

    def paste(
        x: tf.Tensor, begin: tf.Tensor, size: tf.Tensor, paddings: tf.Tensor, fill: tf.Tensor
    ) -> tf.Tensor:
        size, paddings = _sizes(cut, begin, size), tf.cast(paddings, tf.int64)
        room = tf.constant(whole, size.dtype) - begin
        require((begin >= 0) & (size >= 0) & (size <= room), f"Expected a slice to lie within {whole}")
        require(paddings >= 0, "Paddings must be non-negative")
        for axis in reversed([axis for axis in range(len(whole)) if axis not in axes]):
            x = gather_checked(x, tf.clip_by_value(begin[axis], 0, whole[axis] - 1), axis, 0)
        x = tf.reshape(x, [1 if axis is None else whole[axis] for axis in axes])
        inside = tf.constant(True)
        starts, sizes = _along(axes, begin, 0), _along(axes, size, 1)
        require(tf.reduce_sum(paddings, 1) + sizes == wanted, f"Expected the padded shape to be {wanted}")
        for position, (own, length) in enumerate(zip(axes, wanted, strict=True)):
            if pad.inputs[0].shape[position] == length == x.shape[position]:
                continue
            within = tf.range(length, dtype=tf.int64) - paddings[position, 0]
            column = [length, *[1] * (len(axes) - position - 1)]
            inside &= tf.reshape((within >= 0) & (within < sizes[position]), column)
            put_back = own is not None and begins and amounts and begins[own] is amounts[2 * position]
            if not (put_back and length == x.shape[position]):
                places = tf.clip_by_value(within + starts[position], 0, x.shape[position] - 1)
                x = gather_checked(x, places, position, 0)
        return tf.where(inside, x, fill)

    return written_as(paste, *cut.inputs, pad.inputs[1], filler)


def _packed(value: Value, function: Function) -> Sequence[Value]:
    """Return the scalars that a small tensor was packed from, in order, or none if it was not."""
    while (op := function.producers.get(value)) is not None and op.type == "Reshape":
        value = op.inputs[0]
    return op.inputs if op is not None and op.type == "Pack" and value.shape.rank == 1 else ()
