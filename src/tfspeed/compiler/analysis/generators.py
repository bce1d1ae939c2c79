"""Recognise the stage that `from_generator` makes."""

import tensorflow as tf

from tfspeed.compiler.ir import Kind, Op, Stage, families
from tfspeed.compiler.ir.stages import ops_in

# Arguments that only tfspeed gives a stage.
FETCH = "rows_a_call"  # that are taken from Python, and converted by our own code
LEAD = "lead"  # the rows that shuffles have read beyond those that they have given
# Present if its strings can be made up. For each part that names a file: its decoder and its result's shape.
NAMES_FILES = "names_files"

# Beside the work of making a larger row, TensorFlow's on it hardly counts.
SMALL_ROW_BYTES = 64 << 10


_ON_ANY_TEXT = (
    (families.STRING_UNARY - families.names("StringToNumber DecodeBase64 DecodeCompressed"))
    | families.COPIES
    | families.SHAPE_QUERIES
    | families.names("Equal NotEqual AddV2 StringJoin ReduceJoin StringSplit StringSplitV2 StringNGrams")
    | families.names("LookupTableFindV2 UnicodeDecode SparseCross RaggedTensorToVariant")
)


def takes_any_text(root: Stage) -> bool:
    """Return whether made-up words would do for the pipeline's strings, which it neither parses nor opens."""
    reading = (op for op in ops_in(root) if any(v.dtype == tf.string and not v.given for v in op.inputs))
    return all(op.type in _ON_ANY_TEXT for op in reading)


def generator_of(stage: Stage) -> Op | None:
    """Return the generator's op if `from_generator` made the stage, with the same arguments always."""
    if stage.kind is not Kind.FLAT_MAP or not stage.inputs or stage.source.kind is not Kind.TENSOR:
        return None
    ops = [op for op in stage.functions["f"].ops if op.type != "Identity"]
    return ops[0] if [op.type for op in ops] == [Kind.GENERATOR.op] and not ops[0].allocation else None


def next_row_call(stage: Stage) -> Op | None:
    """Return the call by which a generator of plain tensors, which no probe may run, gives its next row."""
    if (generator := generator_of(stage)) is None or generator.loader is not None:
        return None
    calls = [op for op in generator.functions["next_func"][0].ops if op.type != "Identity"]
    return calls[0] if [op.type for op in calls] == ["PyFunc"] else None
