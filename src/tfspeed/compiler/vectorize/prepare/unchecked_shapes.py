"""Find the static shapes that are declared but never checked, and so may be wrong.

TextVectorization promises `output_sequence_length` tokens, but gives none for a text without words. Nothing
checks what `set_shape` says of a decoded file or of a Python function's result. Where such a value goes on to
be batched, a broken promise is an error either way. Elsewhere it is not, and must not be believed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.ir import edit, families
from tfspeed.compiler.ir.effects import calls_python
from tfspeed.compiler.ir.ops import CACHED, Function, Op, Value
from tfspeed.compiler.vectorize.prepare.pinned_shapes import PINNED
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import SymbolicLengths

_PASS_ON_A_WRONG_SHAPE = families.ELEMENTWISE | families.MOVES.keys() | {"OneHot", "ResourceGather"}
_SHAPED_BY_THE_DATA = families.PYTHON | families.names(
    "DecodeBmp DecodeGif DecodeImage DecodeJpeg DecodePng DecodeWebP DecodeRaw ParseTensor"
)


def forget_unchecked_shapes(function: Function, results_are_stacked: bool = True) -> Function:
    """Forget each unchecked static shape, unless it reaches a result that `batch` will check."""
    # A probe needs the shapes of Python's results, for what stands in for them.
    unchecked = (op for op in _unchecked_ops(function) if not calls_python(op))
    untrusted = {
        op for op in unchecked if not (results_are_stacked and _reach_a_result(op.outputs, function))
    }
    if not untrusted:
        return function
    renames: dict[Value, Value] = {}
    ops = []
    for op in function.ops:
        if op in untrusted or not renames.keys().isdisjoint(op.inputs):
            # `simplify` infers again all that follows from the ops alone.
            unknown = {v: Value(v.dtype, _of_rank(v.shape.rank)) for v in op.outputs if not v.given}
            op = replace(edit.rewired(op, renames), outputs=tuple(unknown.get(v, v) for v in op.outputs))
            renames.update(unknown)
        ops.append(op)
    for result in dict.fromkeys(function.results):
        if result in renames:
            ops.append(Op("Identity", (renames[result],), (result,)).with_attrs(T=result.dtype))
    return replace(function, ops=tuple(ops))


def may_break_shape(function: Function, given_too_few: bool) -> bool:
    """Return whether a result may lack its declared shape. `given_too_few` says that of the arguments."""
    short = [value for op in _unchecked_ops(function) for value in op.outputs]
    return _reach_a_result([*short, *(function.arguments if given_too_few else ())], function)


def _unchecked_ops(function: Function) -> list[Op]:
    return [*_short_pads(function), *_declared(function)]


def _declared(function: Function) -> Iterator[Op]:
    """Yield the ops with a static shape that only `set_shape` can have given them."""
    unchecked: set[Value] = set()
    for op in function.ops:
        hands_on = op.type in families.ELEMENTWISE and not unchecked.isdisjoint(op.inputs)
        if CACHED in op.attrs:
            unchecked.update(value for value in op.outputs if not value.static)
        elif hands_on or op.type in _SHAPED_BY_THE_DATA:
            unchecked.update(value for value in op.outputs if not value.static)
            if PINNED not in op.attrs and any(value.static and value.shape.rank for value in op.outputs):
                yield op


def _short_pads(function: Function) -> list[Op]:
    pads = [
        op for op in function.ops if op.type == "Pad" and op.outputs[0].static and not op.inputs[0].static
    ]
    if not pads:
        return []
    lengths = SymbolicLengths(function)
    return [op for op in pads if _to_a_multiple(op, lengths)]


def _of_rank(rank: int | None) -> tf.TensorShape:
    return tf.TensorShape(None if rank is None else [None] * rank)


def _to_a_multiple(pad: Op, lengths: SymbolicLengths) -> bool:
    return any(
        size is not None and isinstance(size.symbol, tuple) for size in lengths.listed(pad.inputs[1]) or ()
    )


def _reach_a_result(values: Iterable[Value], function: Function) -> bool:
    short = {value for value in values if value.shape.rank != 0}
    for op in function.ops:
        if op.type in _PASS_ON_A_WRONG_SHAPE and not short.isdisjoint(op.inputs):
            short.update(op.outputs)
    return not short.isdisjoint(function.results)
