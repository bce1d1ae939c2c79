"""Find the static shapes that are declared but never checked, and the stages that cannot rely on them.

TextVectorization promises `output_sequence_length` tokens, but gives none for a text without words. Nothing
checks what `set_shape` says of a decoded file or of a Python function's result. Where such a value goes on to
be batched, a broken promise is an error either way. Elsewhere it is not, and must not be believed.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Batch, Filter, Function, Map, Op, Stage, Trait, Value, edit, families
from tfspeed.compiler.ir.effects import calls_python
from tfspeed.compiler.ir.ops import CACHED
from tfspeed.compiler.ir.stages import ENDLESS
from tfspeed.compiler.vectorize.prepare.pinned_shapes import PINNED
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import SymbolicLengths
from tfspeed.refusal import Refusal

_PASS_ON_A_WRONG_SHAPE = families.ELEMENTWISE | families.MOVES.keys() | {"OneHot", "ResourceGather"}
_SHAPED_BY_THE_DATA = families.PYTHON | families.names(
    "DecodeBmp DecodeGif DecodeImage DecodeJpeg DecodePng DecodeWebP DecodeRaw ParseTensor"
)
UNCHECKED_SHAPE = Refusal(
    "varying-shape", "nothing checks a shape from set_shape, or from TextVectorization for an empty text"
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
    ops += [edit.identity(renames[v], v) for v in dict.fromkeys(function.results) if v in renames]
    return replace(function, ops=tuple(ops))


def _may_break_shape(function: Function, arguments_may: bool) -> bool:
    """Return whether a result may lack its declared shape. `arguments_may` says that of the arguments."""
    short = [value for op in _unchecked_ops(function) for value in op.outputs]
    return _reach_a_result([*short, *(function.arguments if arguments_may else ())], function)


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
    pads = [op for op in function.ops if op.type == "Pad"]
    pads = [op for op in pads if op.outputs[0].static and not op.inputs[0].static]
    if not pads:
        return []
    lengths = SymbolicLengths(function)
    return [op for op in pads if _to_a_multiple(op, lengths)]


def _of_rank(rank: int | None) -> tf.TensorShape:
    return tf.TensorShape(None if rank is None else [None] * rank)


def _to_a_multiple(pad: Op, lengths: SymbolicLengths) -> bool:
    amounts = lengths.listed(pad.inputs[1]) or ()
    return any(size is not None and isinstance(size.symbol, tuple) for size in amounts)


def _reach_a_result(values: Iterable[Value], function: Function) -> bool:
    short = {value for value in values if value.shape.rank != 0}
    for op in function.ops:
        if op.type in _PASS_ON_A_WRONG_SHAPE and not short.isdisjoint(op.inputs):
            short.update(op.outputs)
    return not short.isdisjoint(function.results)


def may_break_its_shape(stage: Stage) -> bool:
    """Return whether an element may have another shape than the stage's spec says."""
    if isinstance(stage, Batch):
        return False
    given = False
    for source in stage.inputs:
        given |= may_break_its_shape(source)
    if isinstance(stage, Map):
        return _may_break_shape(stage.function, given)
    inner = (body for op in stage.all_ops() for body in op.bodies)
    return given or any(_may_break_shape(body, False) for body in inner)


def may_not_stack(stage: Stage, facts: Facts) -> bool:
    """Return whether stacking the stage's elements could fail where the user's own batch would not."""
    if not may_break_its_shape(stage):
        return False
    later = () if isinstance(stage, Filter) else facts.later_stages(stage)
    consumer = next((s for s in later if not (s.has(Trait.KEEPS_ALL) or _keeps_shapes(s))), None)
    return type(consumer) is not Batch or consumer.size < 2 or may_drop_examples(consumer)


def may_drop_examples(batch: Batch) -> bool:
    """Return whether the batch drops a remainder that may not be empty."""
    length = batch.source.length
    return batch.drops_remainder and length != ENDLESS and (length < 0 or length % batch.size != 0)


def _keeps_shapes(stage: Stage) -> bool:
    return isinstance(stage, Map) and _may_break_shape(stage.function, True)


def hides_a_broken_shape(stages: Sequence[Stage]) -> bool:
    """Return whether elements may break their declared shape in the run's middle, but not at its end.

    Within maps that follow one another, `prepare` sees to that.
    """
    handed_on = [stages[0].source, *(stage for stage in stages if not isinstance(stage, Map))]
    return any(map(may_break_its_shape, handed_on)) and not may_break_its_shape(stages[-1])
