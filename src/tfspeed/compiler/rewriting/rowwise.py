"""Show that a function of a batch treats each example on its own, and give that function of one example.

The function is specialized for one example and for each size of batch, which folds all arithmetic on
shapes away. Every value that is left must then be, for n examples, the n values of one example joined
along axis 0. Unknown means no.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Function, Op, Value, edit, families, function_effect, indices_of
from tfspeed.compiler.ir.effects import must_run
from tfspeed.compiler.vectorize.prepare.idioms import collapse_idioms

ENCODERS = families.names(
    "LookupTableFindV2 StringToHashBucketFast StringToHashBucketStrong SparseCross DenseBincount"
)
_MOST_ROUNDS = 8
_BY_ROW_NUMBERS = [b"FIRST_DIM_SIZE", b"VALUE_ROWIDS"]
_BY_WORD = families.ELEMENTWISE | families.STRING_UNARY | {"LookupTableFindV2"}
_RESHAPES = families.names("Reshape ExpandDims Squeeze EnsureShape")
_ELEMENTWISE = families.ELEMENTWISE | families.STRING_UNARY | {"ClipByValue"}
_BY_A_CONSTANT = families.names("Transpose Pad PadV2 MirrorPad Tile MatMul OneHot")
# The operands that may spell out the size of the batch.
_SIZED_OPERANDS = {"Reshape": (1,), "StridedSlice": (1, 2)}
# These work on the last axes of their first operand, so many of them.
_LAST_AXES = {
    **dict.fromkeys(families.names("RGBToHSV HSVToRGB FFT IFFT RFFT IRFFT Softmax LogSoftmax"), 1),
    **dict.fromkeys(families.names("ResizeBilinear ResizeBicubic ResizeNearestNeighbor ResizeArea"), 3),
    **dict.fromkeys(families.names("AdjustContrastv2 AdjustHue AdjustSaturation"), 3),
}
# These work along the axes that one of their operands names.
_AXES_OPERAND = {
    **dict.fromkeys(families.REDUCTIONS | families.names("ArgMax ArgMin Cumsum Cumprod ReverseV2"), 1),
    "Split": 0,
    "SplitV": 2,
    "GatherV2": 2,
    "ConcatV2": -1,
}


def of_one_example(
    function: Function, shapes: Sequence[tf.TensorShape], sizes: Collection[int], with_encoders: bool = False
) -> Function | None:
    """Return the function for one example of these shapes, if its results stack up as in these batches.

    On single examples `ENCODERS` are slow, so they count only `with_encoders`.
    """
    if function.compiled or function_effect(function):
        return None
    try:
        one, *others = (_specialized(function, shapes, size) for size in (1, *sizes))
    except ValueError:
        return None  # It declares a size for the batch.
    if with_encoders:
        one, *others = map(_with_plain_encoders, (one, *others))
    if any(value.given or not value.static or value.shape[:1] != [1] for value in one.results):
        return None
    pairs = zip(others, sizes, strict=True)
    if not all(_is_for_each_example(one, many, size, with_encoders) for many, size in pairs):
        return None
    examples = tuple(Value(v.dtype, shape) for v, shape in zip(one.arguments, shapes, strict=True))
    before, batches = edit.spliced(lambda *parts: [tf.expand_dims(part, 0) for part in parts], examples)
    ops, results = edit.applied(one, batches)
    after, results = edit.spliced(lambda *parts: [tf.squeeze(part, 0) for part in parts], results)
    return simplify(Function(examples, (*before, *ops, *after), results))


def _specialized(function: Function, shapes: Sequence[tf.TensorShape], size: int) -> Function:
    def with_count(op: Op) -> Op | Sequence[Op]:
        # TensorFlow cannot tell how many texts a table of their words is for.
        if (split := _split_behind(op, simple)) is None:
            return op
        [table] = op.outputs
        sized = Value(table.dtype, split.inputs[0].shape.concatenate(table.shape[1:]))
        return replace(op, outputs=(sized,)), edit.identity(sized, table)

    batches = tuple(
        Value(value.dtype, tf.TensorShape([size, *shape]))
        for value, shape in zip(function.arguments, shapes, strict=True)
    )
    simple = simplify(Function(batches, *edit.applied(function, batches)))
    counted = edit.with_each_op(simple, with_count)
    return simple if counted is simple else simplify(counted)


def _with_plain_encoders(function: Function) -> Function:
    """Return the function with static shapes for Keras's one-hot counts and for crosses of single columns."""

    def plain(op: Op) -> Op | Sequence[Op]:
        cross = function.producers.get(op.inputs[0]) if op.type == "SparseToDense" else None
        if (
            cross is None
            or not _crosses_columns(cross)
            or op.inputs[:3] != tuple(cross.outputs[n] for n in (0, 2, 1))
        ):
            return op
        # Each row has just one cross, so the sparse result has no gaps.
        crosses = Value(op.outputs[0].dtype, cross.inputs[0].shape[:1])
        outputs = (replace(cross.outputs[0]), crosses, replace(cross.outputs[2]))
        column = Value(crosses.dtype, cross.inputs[0].shape)
        added = Op("ExpandDims", (crosses, Value.of(1, tf.int32)), (column,), done=op.done)
        again = replace(cross, outputs=outputs)
        return again, added.with_attrs(T=column.dtype, Tdim=tf.int32), edit.identity(column, op.outputs[0])

    # A cross reads what a table has given, and is counted in its turn.
    for _ in range(_MOST_ROUNDS):
        if (changed := edit.with_each_op(function, plain)) is function:
            changed = collapse_idioms(function)
        if changed is function:
            break
        function = simplify(changed)
    return function


def _crosses_columns(op: Op) -> bool:
    shapes = {tuple(value.shape) for value in op.inputs if value.static and not value.given}
    is_dense = op.type == "SparseCross" and not op.attr("N") and all(value.static for value in op.inputs)
    return is_dense and len(shapes) == 1 and shapes.pop()[1:] == (1,) and not any(v.given for v in op.inputs)


def _encodes_rows(op: Op) -> bool:
    """Return whether it is an encoder, or a gather from an array, that treats each row on its own."""
    given = [value.given for value in op.inputs]
    if op.type == "LookupTableFindV2":
        return given == [True, False, True] and op.inputs[2].shape.rank == 0
    if op.type == "DenseBincount":
        return given == [False, True, True] and op.inputs[0].shape.rank == 2 and op.inputs[2].shape == [0]
    if op.type == "GatherV2":
        return given == [True, False, True] and op.inputs[2].constant == 0 and not op.attr("batch_dims")
    return _crosses_columns(op) or (op.type == "Gather" and given == [True, False])


def _is_for_each_example(one: Function, many: Function, size: int, with_encoders: bool) -> bool:
    """Return whether `many` is `one` for each of so many examples."""
    if [op.done for op in one.ops] != [op.done for op in many.ops] or any(map(must_run, one.ops)):
        return False
    twins = dict(zip((*one.arguments, *one.producers), (*many.arguments, *many.producers), strict=True))
    rows, tables, of_words = set(one.arguments), set[Op](), set[Op]()
    for op in one.ops:
        if (split := _split_behind(op, one)) is not None:
            tables.add(op)
            of_words |= edit.ancestry(one.ops, [op]) - edit.ancestry(one.ops, values=split.inputs)
    for op, twin in zip(one.ops, many.ops, strict=True):
        free = () if op in of_words else _SIZED_OPERANDS.get(op.type, ())
        for position, (value, other) in enumerate(zip(op.inputs, twin.inputs, strict=True)):
            if not value.given:
                among_words = of_words.issuperset((op, one.producers.get(value)))
                if twins[value] is not other or not (value in rows or among_words):
                    return False
            elif not other.given or (position not in free and not _same(value, other)):
                return False
        if op in of_words and op not in tables:
            continue
        encodes = with_encoders and _encodes_rows(op)
        if not (
            op in of_words or encodes or (_keeps_rows(op) and _keeps_rows(twin) and _cut_alike(op, twin))
        ):
            return False
        # The other results of a cross count the rows.
        for value in op.outputs[1:2] if op.type == "SparseCross" else op.outputs:
            if not value.static or not value.shape.rank or not value.shape[0]:
                return False
            if twins[value].shape != [value.shape[0] * size, *value.shape[1:]]:
                return False
            rows.add(value)
    return rows.issuperset(one.results) and tuple(twins[value] for value in one.results) == many.results


def _same(value: Value, other: Value) -> bool:
    if value.constant is None or other.constant is None:
        return value.captured is other.captured
    return value.shape == other.shape and bool(np.array_equal(value.constant, other.constant))


def _keeps_rows(op: Op) -> bool:
    """Return whether each place along axis 0 of its results comes from that place in its operands alone."""
    data = [value for value in op.inputs if not value.given]
    if not data or not op.outputs or not all(value.static for value in op.outputs):
        return False
    first, result = data[0], op.outputs[0]
    if op.type in _ELEMENTWISE:
        # Neither is a batch stretched along its axis, nor has a constant a row for each example.
        return all(
            v.shape.rank < result.shape.rank or v.shape[0] == 1
            if v.given
            else v.shape.rank == result.shape.rank and v.shape[0] == result.shape[0]
            for v in op.inputs
        )
    if op.type == "Pack":
        return len(data) == len(op.inputs) and spares_rows(op.attr("axis", 0), first, adds_one=True)
    if op.type == "ConcatV2":
        return data == list(op.inputs[:-1]) and spares_rows(op.inputs[-1].constant, first)
    if data != [op.inputs[op.type == "Split"]]:
        return False
    if (by_axes := keeps_rows_by_its_axes(op, first)) is not None:
        return by_axes
    if any(value.constant is None for value in op.inputs[1:]):
        return False
    if op.type == "StridedSlice":
        index = indices_of(op, first.shape.rank)[0]
        forwards = index.position is None or np.asarray(op.inputs[3].constant)[index.position] == 1
        return index.axis == 0 and not index.shrinks and forwards and result.shape[0] == first.shape[0]
    # A reshape keeps the order of the values, and so the examples apart.
    return op.type in _RESHAPES


def keeps_rows_by_its_axes(op: Op, data: Value) -> bool | None:
    """Return whether the op spares axis 0 of `data`, or None if only the sizes of its operands could tell."""
    if op.type == "Unpack":
        return spares_rows(op.attr("axis", 0), data)
    if op.type in _AXES_OPERAND:
        return not op.attr("batch_dims") and spares_rows(op.inputs[_AXES_OPERAND[op.type]].constant, data)
    if op.type in _LAST_AXES:
        return bool(data.shape.rank > _LAST_AXES[op.type])
    if op.type not in _BY_A_CONSTANT:
        return None
    if any(value.constant is None for value in op.inputs[1:]):
        return False
    parameter = np.asarray(op.inputs[1].constant)
    match op.type:
        case "Transpose" | "Pad" | "PadV2" | "MirrorPad":
            return not parameter[0].any()
        case "Tile":
            return bool(parameter[0] == 1)
        case "MatMul":
            return not op.attr("transpose_a")
    return spares_rows(op.attr("axis", -1), data, adds_one=True)


def spares_rows(axes: object, value: Value, adds_one: bool = False) -> bool:
    return axes is not None and bool(np.all(np.asarray(axes) % (value.shape.rank + adds_one)))


def _cut_alike(op: Op, twin: Op) -> bool:
    """Return whether a slice takes the same of each example in both forms."""
    # A slice's bounds may differ with the size of the batch only along the batch, all of which it takes.
    if op.type != "StridedSlice":
        return True
    along = indices_of(op, op.inputs[0].shape.rank)[0].position
    differing = (
        np.flatnonzero(op.inputs[bound].constant != twin.inputs[bound].constant).tolist() for bound in (1, 2)
    )
    return all(positions in ([], [along]) for positions in differing)


def _split_behind(op: Op, function: Function) -> Op | None:
    """Return the op that split the texts, if `op` lays out each text's words in a row of fixed length.

    That is what TextVectorization traces for a batch: split the texts, look up each word, pad each row.
    """
    if op.type != "RaggedTensorToTensor" or op.attr("row_partition_types") != _BY_ROW_NUMBERS:
        return None
    shape, words, filler, count, numbers = op.inputs
    if shape.constant is None or shape.shape != [2] or shape.constant[0] != -1 or shape.constant[1] < 1:
        return None
    counted, numbered = function.producers.get(count), function.producers.get(numbers)
    if counted is None or numbered is None or not _takes_first(counted, 0) or not _takes_first(numbered, 1):
        return None
    split = function.producers.get(counted.inputs[0])
    if split is None or split.type != "StringSplitV2" or split.inputs[0].shape[1:] != []:
        return None
    if (numbered.inputs[0], counted.inputs[0]) != split.outputs[::2] or not split.inputs[1].given:
        return None
    made = {split.outputs[1]}
    for later in function.ops:
        by_word = later.type in _BY_WORD
        scalars = all(v in made or (v.given and v.shape.rank == 0) for v in later.inputs)
        if by_word and scalars and later.outputs[0].shape.rank == 1:
            made.update(later.outputs)
    return split if words in made and filler.given and filler.shape.rank == 0 else None


def _takes_first(op: Op, axis: int) -> bool:
    """Return whether the op is `x[0]` of a vector, or `x[:, 0]` of a matrix."""
    if op.type != "StridedSlice" or op.inputs[0].shape.rank != axis + 1:
        return False
    masks = [op.attr(f"{name}_mask") for name in ("begin", "end", "shrink_axis", "ellipsis", "new_axis")]
    bounds = [None if value.constant is None else value.constant.tolist() for value in op.inputs[1:]]
    return masks == [axis, axis, 1 << axis, 0, 0] and bounds[::2] == [[0] * (axis + 1), [1] * (axis + 1)]
