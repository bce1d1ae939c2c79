"""Stand row numbers in for the rows of arrays, which are gathered later. The arrays are not copied."""

from collections.abc import Sequence

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Function, Kind, Op, Source, Stage, Value
from tfspeed.compiler.ir.ops import CHECKED
from tfspeed.internals.data import datasets


def arrays_of(stage: Stage, facts: Facts) -> list[tf.Tensor]:
    """Return the arrays whose rows the stage gives in order, if that is what it does."""
    if stage.kind is Kind.ZIP:
        branches = [arrays_of(source, facts) for source in stage.inputs]
        return [array for branch in branches for array in branch] if all(branches) else []
    if not isinstance(stage, Source) or stage.kind is not Kind.SLICES or stage.length < 1:
        return []
    arrays = list(datasets.source_tensors(stage.owner))
    # tf.distribute looks for a list of files to share out among its workers.
    refused = (tf.resource, tf.string) if facts.access.distributed else (tf.resource,)
    return arrays if all(tf.is_tensor(a) and a.dtype not in refused for a in arrays) else []


def source_of(numbers: tf.data.Dataset) -> Source:
    return Source(op=Kind.RANGE.op, spec=tf.TensorSpec([], tf.int64), owner=numbers)


def captured(array: tf.Tensor) -> Value:
    return Value(array.dtype, array.shape, captured=array)


def _gather(array: Value, indices: Value) -> Op:
    rows = Value(array.dtype, indices.shape.concatenate(array.shape[1:]))
    op = Op("GatherV2", (array, indices, Value.of(0, tf.int32)), (rows,))
    return op.with_attrs(
        Tparams=array.dtype, Tindices=indices.dtype, Taxis=tf.int32, batch_dims=0, **{CHECKED: True}
    )


def gathering(arrays: Sequence[tf.Tensor], shape: Sequence[int] = ()) -> Function:
    """Return the function from row numbers of this shape, which are in range, to those rows of each array."""
    numbers = Value(tf.int64, tf.TensorShape(shape))
    ops = tuple(_gather(captured(array), numbers) for array in arrays)
    return Function((numbers,), ops, tuple(op.outputs[0] for op in ops))
