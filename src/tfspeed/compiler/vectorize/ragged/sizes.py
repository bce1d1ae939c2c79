"""Find the values of a batched function that hold rows end to end, and so change size with every batch."""

from tfspeed.compiler.ir import Function, Op, Value, families

# The number of elements that these give depends on the data.
_SIZED_BY_DATA = families.names(
    "Where Unique DynamicPartition StringSplit StringSplitV2 RaggedRange RaggedGather RaggedTensorFromVariant"
)


def joined_rows(function: Function) -> set[Value]:
    """Return the values whose size follows from the lengths of rows."""
    joined: set[Value] = set()
    totals: set[Value] = set()  # numbers such as the sum of those lengths
    for op in function.ops:
        reads_rows, reads_totals = not joined.isdisjoint(op.inputs), not totals.isdisjoint(op.inputs)
        counts = op.type in ("Sum", "Max") and op.outputs[0].dtype.is_integer
        if counts or reads_totals or (reads_rows and op.type in families.SHAPE_QUERIES):
            totals.update(value for value in op.outputs if value.static)
        if op.type == "ParseExampleV2":
            first = 3 * op.attr("num_sparse")
            dense = op.outputs[first : first + len(op.attr("Tdense"))]
            joined.update(value for value in op.outputs if not value.static and value not in dense)
        elif (
            op.type in _SIZED_BY_DATA or _takes_its_size_from(op, totals) or (reads_rows and not _stacks(op))
        ):
            joined.update(value for value in op.outputs if not value.static)
    return joined


def _takes_its_size_from(op: Op, totals: set[Value]) -> bool:
    is_sized = op.type in families.DRAWS or op.type in ("Fill", "Range", "ScatterNd")
    return is_sized and not totals.isdisjoint(op.inputs)


def _stacks(op: Op) -> bool:
    """Return whether the op gives one result for each row."""
    is_computed = (
        op.type == "Reshape" and op.inputs[1].constant is None and (op.outputs[0].shape.rank or 0) > 1
    )
    return is_computed or op.type == "RaggedTensorToTensor"
