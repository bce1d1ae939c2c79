"""Turn a function of a batch into one of some of its rows, which gives those rows of the result.

A value either has *rows*, one along axis 0 for each example in hand, or does not depend on the examples at
all. The second kind, such as a Keras layer's draws, is worked out for the whole batch as written, and is cut
where it meets the first. Only the ops listed here may touch rows. Sizes that tracing left open are checked
when the function runs.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.ir import Function, Op, Value, edit, families, indices_of, place_of_op
from tfspeed.compiler.rewriting import rowwise
from tfspeed.refusal import Refusal

_BROADCASTS = families.ELEMENTWISE | families.STRING_UNARY | {"ClipByValue", "AddN", "LookupTableFindV2"}
_WARPS = families.names("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
# None of these has a jump or a pole, in any operand or in its first.
_CONTINUOUS = families.COPIES | families.names(
    "Add AddV2 AddN Sub Mul Neg Minimum Maximum ClipByValue Mean Sum Cast"
)
_OF_THEIR_FIRST = _WARPS | families.names("RealDiv ResizeBilinear ResizeBicubic ResizeArea")
_Span = Sequence[Value]  # the batch's number of rows, the first row in hand, and the one after the last


def of_some_rows(function: Function) -> Function:
    """Return the function with three more arguments, the span of its rows, or raise a Refusal."""
    span = tuple(Value(tf.int32, tf.TensorShape([])) for _ in range(3))
    rows = {value: _of_any_length(value) for value in function.arguments}
    ops: list[Op] = []

    def computed(body: Callable[..., tf.Tensor], value: Value) -> Value:
        added, [result] = edit.spliced(lambda *tensors: [body(*tensors)], [rows.get(value, value), *span])
        ops.extend(added)
        return result

    for op in function.ops:
        if rows.keys().isdisjoint(op.inputs):
            ops.append(op)
        elif op.type in ("Shape", "ShapeN"):
            for operand, result in zip(op.inputs, op.outputs, strict=True):
                sizes = _sizes_of_the_batch if operand in rows else lambda value, *_: tf.shape(value)
                whole = computed(lambda *given: tf.cast(sizes(*given), result.dtype), operand)  # noqa: B023
                ops.append(edit.identity(whole, result))
        elif op.type == "Assert" and op.inputs[0] not in rows:
            ops.append(edit.rewired(op, rows))
        elif (by_row := _operands_by_row(op, rows)) is None:
            reason = f"its {op.type} is not known to treat each row of a batch on its own"
            raise Refusal("not-divisible", reason, place_of_op(op))
        else:
            cut = _own_or_shared if op.type in _BROADCASTS | _WARPS else _own
            operands = [
                rows.get(value) or (computed(cut, value) if position in by_row else value)
                for position, value in enumerate(op.inputs)
            ]
            if op.type == "Reshape":
                operands[1] = computed(_sizes_of_the_rows, op.inputs[1])
            if op.type == "EnsureShape" and (length := op.attr("shape")[0]) is not None:
                operands[0] = computed(functools.partial(_if_batch_has, length), op.inputs[0])
            rows.update((value, _of_any_length(value)) for value in op.outputs)
            changed = replace(op, inputs=tuple(operands), outputs=tuple(rows[value] for value in op.outputs))
            is_check = op.type == "EnsureShape"
            ops.append(changed.with_attrs(shape=changed.outputs[0].shape) if is_check else changed)
    if any(value not in rows and not value.shape.rank for value in function.results):
        raise Refusal("not-divisible", "a part of its batches has no rows")
    results = tuple(rows.get(value) or computed(_own, value) for value in function.results)
    return Function((*(rows[value] for value in function.arguments), *span), tuple(ops), results)


def stays_small(op: Op, function: Function) -> bool:
    """Return whether a last bit of the op's results goes on only as it would through a model's own layers."""
    touched = set(op.outputs)
    for later in function.ops:
        if touched.isdisjoint(later.inputs) or later.type in families.SHAPE_QUERIES:
            continue
        as_data = later.type in _OF_THEIR_FIRST and touched.isdisjoint(later.inputs[1:])
        if not (later.type in _CONTINUOUS or as_data):
            return False
        touched.update(later.outputs)
    return all(value.dtype in (tf.float32, tf.float64) for value in touched)


def _of_any_length(value: Value) -> Value:
    shape = value.shape
    return Value(value.dtype, tf.TensorShape([None, *shape[1:]]) if shape.rank else shape)


def _sizes_of_the_batch(rows: tf.Tensor, total: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    if rows.shape[1:].is_fully_defined():
        return tf.stack([total, *rows.shape[1:]])  # A draw of this shape then needs no example.
    return tf.concat([[total], tf.shape(rows)[1:]], 0)


def _sizes_of_the_rows(sizes: tf.Tensor, total: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    # With -1, the reshape itself fails unless the first axis would have had the batch's length.
    with _checking(tf.equal(sizes[0], tf.cast(total, sizes.dtype)) | tf.equal(sizes[0], -1)):
        return tf.concat([[tf.cast(stop - start, sizes.dtype)], sizes[1:]], 0)


def _if_batch_has(length: int, rows: tf.Tensor, total: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    with _checking(
        tf.equal(total, length), f"a batch does not have the {length} rows that ensure_shape asks for"
    ):
        return tf.identity(rows)


def _own(value: tf.Tensor, total: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    with _checking(tf.equal(tf.shape(value)[0], total)):
        return tf.gather(value, tf.range(start, stop))


def _own_or_shared(value: tf.Tensor, total: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    if value.shape[0] == 1:
        return value
    length = tf.shape(value)[0]
    with _checking(tf.equal(length, total) | tf.equal(length, 1)):
        return tf.gather(value, tf.minimum(tf.range(start, stop), length - 1))


def _checking(condition: tf.Tensor, text: str = "a map mixes the rows of a batch") -> tf.control_dependencies:
    return tf.control_dependencies([tf.debugging.Assert(condition, [text])])


def _operands_by_row(op: Op, rows: Collection[Value]) -> Collection[int] | None:
    """Return the positions of the operands that have a row for each example, if the op keeps rows apart."""
    ranks = [value.shape.rank for value in op.outputs]
    unranked = any(value.shape.rank is None for value in op.inputs if value.dtype != tf.resource)
    if not ranks or unranked or op.bodies or (op.type != "ParseExampleV2" and not all(ranks)):
        return None
    if op.type in _BROADCASTS:
        found = [position for position, value in enumerate(op.inputs) if value.shape.rank == ranks[0]]
    elif op.type in _WARPS:
        found = [0, 1]
    elif op.type == "Select":
        found = [position for position, value in enumerate(op.inputs) if value.shape.rank]
    elif op.type in ("Pack", "ConcatV2"):
        axis = op.attr("axis", 0) if op.type == "Pack" else op.inputs[-1].constant
        found = list(range(len(op.inputs) - (op.type != "Pack"))) * rowwise.spares_rows(axis, op.outputs[0])
    elif op.type == "GatherV2" and op.inputs[0] not in rows:
        found = [1] if op.inputs[2].constant == 0 and not op.attr("batch_dims") else []
    else:
        data = int(op.type == "Split")
        found = [data] if _keeps_rows(op, op.inputs[data]) else []
    has_rows = {position for position, value in enumerate(op.inputs) if value in rows}
    return found if has_rows.issubset(found) else None


def _keeps_rows(op: Op, data: Value) -> bool:
    """Return whether the op, whose other operands are parameters, leaves axis 0 of `data` as it is."""
    if (by_axes := rowwise.keeps_rows_by_its_axes(op, data)) is not None:
        return by_axes
    match op.type:
        case "Reshape" | "EnsureShape" | "DecodeRaw" | "DecodePaddedRaw" | "DecodeCSV":
            return True
        case "BiasAdd":
            return bool(data.shape.rank > 1)
        case "ExpandDims":
            return rowwise.spares_rows(op.inputs[1].constant, op.outputs[0])
        case "Squeeze":
            return bool(op.attr("squeeze_dims")) and rowwise.spares_rows(op.attr("squeeze_dims"), data)
        case "StridedSlice":
            index, strides = indices_of(op, data.shape.rank)[0], op.inputs[3].constant
            steps_by_one = index.position is None or (strides is not None and strides[index.position] == 1)
            return (
                index.axis == 0 and index.from_start and index.to_end and not index.shrinks and steps_by_one
            )
        case "ParseExampleV2":
            is_dense = not op.attr("num_sparse") and not op.attr("ragged_value_types")
            return is_dense and all(shape.is_fully_defined() for shape in op.attr("dense_shapes"))
    return False
