"""Replace ops by equivalent ones without losing an error that the old ones could raise."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.ir import Function, Op, Value, can_fail, edit, families, indices_of
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import SymbolicLengths

# New ops, and the values that stand for the outputs of the old one.
Replacement = tuple[Sequence[Op], Sequence[Value]]


def written_as(body: Callable[..., tf.Tensor], *operands: Value) -> Replacement:
    return edit.spliced(lambda *tensors: [body(*tensors)], operands)


def replaced(lengths: SymbolicLengths, replacements: Mapping[Op, Replacement]) -> Function:
    """Return the function with these ops replaced. Each replacement must raise where its op does."""
    function = lengths.function
    if not replacements:
        return function
    ops: list[Op] = []
    for op in function.ops:
        if op not in replacements:
            ops.append(op)
            continue
        added, results = replacements[op]
        ops.extend(replace(new, after=op.after, traceback=op.traceback) for new in added)
        for result, output in zip(results, op.outputs, strict=True):
            ops.append(replace(edit.identity(result, output), after=op.after))
    checks = edit.error_checks(ops, function.results, lambda op: not _is_harmless(op, lengths), whole=True)
    return replace(function, ops=(*ops, *checks.values()))


def _is_harmless(op: Op, lengths: SymbolicLengths) -> bool:
    if not can_fail(op) or op.type == "StringFormat" or lengths.worked_out.issuperset(op.outputs):
        return True
    source = op.inputs[0] if op.inputs else None
    if source is None or source.shape.rank is None:
        return False
    if op.type == "DecodeRaw":
        return bool(op.outputs[0].dtype.size == 1)
    if op.type == "Reshape":
        return op.inputs[1].constant is not None and op.inputs[1].constant.tolist() == [-1]
    if op.type in families.REDUCTIONS | {"ExpandDims"}:
        return op.inputs[1].constant is not None
    if op.type == "StridedSlice" and op.inputs[3].constant is not None and op.inputs[3].constant.all():
        picked = [index.axis for index in indices_of(op, source.shape.rank) if index.shrinks]
        # Tracing has checked a constant index against a dimension that it knew.
        return all(op.inputs[1].constant is not None and source.shape[axis] for axis in picked)
    return False
