"""Find the static shapes that are declared but never checked, and the stages that cannot rely on them.

TextVectorization promises `output_sequence_length` tokens, but gives none for a text without words. Nothing
checks what `set_shape` says of a decoded file or of a Python function's result. Where such a value goes on to
be batched, a broken promise is an error either way. Elsewhere it is not, and must not be believed: a crop
gives its own shape to a picture of any size. The shapes of a TFDS dataset are its format, and are believed.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Batch, Filter, Function, Map, Op, Stage, Trait, Value, edit, families, walk
from tfspeed.compiler.ir.effects import calls_python
from tfspeed.compiler.ir.ops import CACHED
from tfspeed.compiler.ir.stages import ENDLESS
from tfspeed.compiler.vectorize.prepare.pinned_shapes import PINNED
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import SymbolicLengths
from tfspeed.refusal import Refusal

_PASS_ON_A_WRONG_SHAPE = families.ELEMENTWISE | families.MOVES.keys() | {"OneHot", "ResourceGather"}
# What these give may have the right shape although their data has not, unless it has no values at all.
_CROPS = families.names("Slice StridedSlice SplitV BroadcastTo GatherV2 GatherNd")
_SIZED_BY_AN_OPERAND = families.names("Pad PadV2 MirrorPad Tile")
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
    untrusted = {op for op in unchecked if not (results_are_stacked and _is_sure_to_show(op, function))}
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


def _is_sure_to_show(unchecked: Op, function: Function) -> bool:
    return _reach_a_result(unchecked.outputs, function, past_crops=unchecked.type == "Pad")


def _may_break_shape(function: Function, arguments_may: bool, past_crops: bool = True) -> bool:
    """Return whether a result may lack its declared shape. `arguments_may` says that of the arguments."""
    short = [value for op in _unchecked_ops(function) for value in op.outputs]
    return _reach_a_result([*short, *(function.arguments if arguments_may else ())], function, past_crops)


def _unchecked_ops(function: Function) -> list[Op]:
    return [*_short_pads(function), *_declared(function)]


def _declared(function: Function) -> Iterator[Op]:
    """Yield the ops with a static shape that only `set_shape` can have given them."""
    unchecked: set[Value] = set()
    for op in function.ops:
        hands_on = op.type in families.ELEMENTWISE and not unchecked.isdisjoint(op.inputs)
        if CACHED in op.attrs:
            unchecked.update(value for value in op.outputs if not value.static)
        elif hands_on or (op.type in _SHAPED_BY_THE_DATA and not _is_a_feature_of_tfds(op)):
            unchecked.update(value for value in op.outputs if not value.static)
            if PINNED not in op.attrs and any(value.static and value.shape.rank for value in op.outputs):
                yield op


def _is_a_feature_of_tfds(op: Op) -> bool:
    """Return whether TFDS decodes a picture here, whose shape the dataset's own description states."""
    ending = ("tensorflow_datasets", "core", "features", "image_feature.py")
    return op.type == "DecodeImage" and any(
        PurePath(f.filename).parts[-4:] == ending for f in op.traceback or ()
    )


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


def _reach_a_result(values: Iterable[Value], function: Function, past_crops: bool) -> bool:
    short = {value for value in values if value.shape.rank != 0}
    for op in function.ops:
        operands = op.inputs if past_crops else _uncropped_operands(op)
        if op.type in _PASS_ON_A_WRONG_SHAPE and not short.isdisjoint(operands):
            short.update(op.outputs)
    return not short.isdisjoint(function.results)


def _uncropped_operands(op: Op) -> Sequence[Value]:
    """Return the operands of which any other shape gives the results another shape."""
    if op.type == "StridedSlice" and (strides := op.inputs[3].constant) is not None:
        whole = (
            op.attr("begin_mask") & op.attr("end_mask") | op.attr("ellipsis_mask") | op.attr("new_axis_mask")
        )
        if whole == (1 << len(strides)) - 1 and (abs(strides) == 1).all():
            return op.inputs[:1]
    if op.type in _SIZED_BY_AN_OPERAND and not op.inputs[1].given:
        return ()
    if op.type in _CROPS:
        return op.inputs[1:2] if op.type.startswith("Gather") else ()
    return op.inputs


def may_break_its_shape(stage: Stage, past_crops: bool = True) -> bool:
    """Return whether an element may have another shape than the stage's spec says."""
    if isinstance(stage, Batch):
        return False
    given = False
    for source in stage.inputs:
        given |= may_break_its_shape(source, past_crops)
    if isinstance(stage, Map):
        return _may_break_shape(stage.function, given, past_crops)
    inner = (body for op in stage.all_ops() for body in op.bodies)
    return given or any(_may_break_shape(body, False) for body in inner)


def may_not_stack(stage: Stage, facts: Facts) -> bool:
    """Return whether stacking the stage's elements could fail where the user's own batch would not."""
    if not may_break_its_shape(stage):
        return False
    if not _shows_a_broken_shape(stage):
        return True
    later = () if isinstance(stage, Filter) else facts.later_stages(stage)
    consumer = next((s for s in later if not (s.has(Trait.KEEPS_ALL) or _keeps_shapes(s))), None)
    return type(consumer) is not Batch or consumer.size < 2 or may_drop_examples(consumer)


def may_drop_examples(batch: Batch) -> bool:
    """Return whether the batch drops a remainder that may not be empty."""
    length = batch.source.length
    return batch.drops_remainder and length != ENDLESS and (length < 0 or length % batch.size != 0)


def _keeps_shapes(stage: Stage) -> bool:
    return isinstance(stage, Map) and _may_break_shape(stage.function, True, _can_only_be_empty(stage))


def _shows_a_broken_shape(stage: Stage) -> bool:
    return may_break_its_shape(stage, _can_only_be_empty(stage))


def _can_only_be_empty(stage: Stage) -> bool:
    """Return whether a value that breaks its shape, up to this stage, has no values for a crop to take."""
    functions = [function for each in walk(stage) for function in each.functions.values()]
    bodies = (body for function in functions for op in function.all_ops() for body in op.bodies)
    return not any(any(_declared(function)) for function in (*functions, *bodies))


def hides_a_broken_shape(stages: Sequence[Stage]) -> bool:
    """Return whether elements may break their declared shape in the run's middle, but not at its end.

    Within maps that follow one another, `prepare` sees to that, but for the results of Python.
    """
    handed_on = [stages[0].source, *(stage for stage in stages if not isinstance(stage, Map))]
    declared = (op for stage in stages if isinstance(stage, Map) for op in _declared(stage.function))
    may_break = any(map(may_break_its_shape, handed_on)) or any(map(calls_python, declared))
    return may_break and not _shows_a_broken_shape(stages[-1])
