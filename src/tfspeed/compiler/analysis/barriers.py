"""Find the stages that no probe reads through. They divide a pipeline into segments, searched one by one."""

from collections.abc import Iterator

import tensorflow as tf

from tfspeed.compiler.analysis.facts import own_effect
from tfspeed.compiler.ir import (
    Effect,
    Function,
    Kind,
    Map,
    Op,
    Opaque,
    Stage,
    Trait,
    Value,
    effect_of,
    families,
    function_effect,
)
from tfspeed.internals.data import datasets

_MADE_UP_LENGTH, _MADE_UP_SIDE = 32, 256


def is_cache(stage: Stage) -> bool:
    return stage.has(Trait.CACHES)


def is_barrier(stage: Stage) -> bool:
    return is_cache(stage) or cannot_probe(stage)


def cannot_probe(stage: Stage) -> bool:
    """Return whether even a copy of the stage, if run, could change what the user's own run will see."""
    for function in stage.functions.values():
        for op in function.ops if function_effect(function) & Effect.PYTHON else ():
            has_stand_in = isinstance(stage, Map) and made_up_shapes(op, function)
            if effect_of(op) & Effect.PYTHON and not has_stand_in:
                return True
    return bool(own_effect(stage) & Effect.UNKNOWN)


def may_write_files(stage: Stage) -> bool:
    if isinstance(stage, Opaque):
        return datasets.keeps_files(stage.owner)
    return any(_writes_files(op) for op in stage.all_ops())


def _writes_files(op: Op) -> bool:
    if op.type == "PrintV2":
        return "file://" in str(op.attr("output_stream"))
    return op.type.startswith(("Write", "Save", "CacheDataset", "Snapshot", "DatasetToTFRecord", "MergeV2"))


def made_up_shapes(op: Op, function: Function) -> list[tf.TensorShape] | None:
    """Return shapes for numbers that could stand in for a Python call's results, if they can be told."""
    if op.type not in families.PYTHON or not all(v.dtype.is_numeric or v.dtype.is_bool for v in op.outputs):
        return None
    shapes = [shape_in_use(value, function) for value in op.outputs]
    return None if any(shape is None for shape in shapes) else shapes


def shape_in_use(value: Value, function: Function) -> tf.TensorShape | None:
    """Return the shape that later ops require of a value, or else a made-up one of its rank."""
    ranked = None
    while not value.static:
        ranked = made_up_shape(value.shape) if ranked is None else ranked
        uses = function.consumers.get(value, ())
        keeping = families.UNARY | {"EnsureShape", "Reshape"}
        following = next((op for op in uses if op.type in keeping and op.inputs[0] is value), None)
        if following is None:
            return ranked
        [value] = following.outputs
    return value.shape


def made_up_shape(shape: tf.TensorShape) -> tf.TensorShape | None:
    """Fill in the unknown sizes: one is taken for a length, several for a picture's sides and colours.

    Only the work after a size has been fixed is ever batched, so the guess has little bearing on a gain.
    """
    if shape.rank is None:
        return None
    sizes = shape.as_list()
    if sizes.count(None) > 2 and sizes[-1] is None:
        sizes[-1] = 3
    side = _MADE_UP_SIDE if sizes.count(None) == 2 else _MADE_UP_LENGTH
    return tf.TensorShape([side if size is None else size for size in sizes])


def segment(end: Stage) -> Iterator[Stage]:
    """Yield the stages from `end` back to the barriers, which are left out; each before its inputs."""
    if not is_barrier(end):
        yield end
        for source in end.inputs:
            yield from segment(source)


def segment_ends(stage: Stage, is_end: bool = True) -> Iterator[Stage]:
    """Yield the last stage of every segment, from the last segment on."""
    if is_end:
        yield stage
    # A snapshot is found again by the graph before it, which must therefore stay as it is.
    if stage.kind is not Kind.SNAPSHOT:
        for source in stage.inputs:
            yield from segment_ends(source, is_barrier(stage))
