"""Recognise what TextVectorization traces for a batch: split the texts, look up each word, pad each row."""

from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.ops import Function, Op

_BY_ROW_NUMBERS = [b"FIRST_DIM_SIZE", b"VALUE_ROWIDS"]
_BY_WORD = families.ELEMENTWISE | families.STRING_UNARY | {"LookupTableFindV2"}


def split_behind(op: Op, function: Function) -> Op | None:
    """Return the op that split the texts, if `op` lays out each text's words in a row of fixed length."""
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
