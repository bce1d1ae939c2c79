"""Share the work of a padded batch between a smaller one and the tail that follows it."""

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.ir.kinds import Kind
from tfspeed.compiler.ir.ops import Value
from tfspeed.compiler.ir.stages import Batch, PaddedBatch, Stage
from tfspeed.compiler.vectorize.split import Padding

_MOST_AXES = 4  # of an example that a kernel can still pad in a batch


def paddings_of(batch: Batch) -> list[Padding]:
    """Return the padding of each part of an element, or nothing for a plain batch."""
    if not isinstance(batch, PaddedBatch):
        return []
    pairs = zip(batch.arguments["padded_shapes"], batch.arguments["padding_values"], strict=True)
    return [Padding(tuple(map(int, shape.numpy())), filler) for shape, filler in pairs]


def can_share(results: Sequence[Value], paddings: Sequence[Padding]) -> bool:
    """Return whether the results can be padded after they are batched."""
    # A value of varying shape is padded only once, and one that cannot fit is left to raise its error.
    varying = [value for value in results if not value.static]
    if len(set(varying)) < len(varying):
        return False
    for value, padding in zip(results, paddings, strict=True):
        if value.shape.rank is None:
            continue
        if value.shape.rank != len(padding.shape) or value.shape.rank > _MOST_AXES:
            return False
        sizes = list(zip(padding.shape, value.shape, strict=True))
        if any(have is not None and 0 <= want < have for want, have in sizes):
            return False
        # The padding kernel leaves out some types, strings on older versions among them.
        grows = any(want >= 0 and want != have for want, have in sizes[not value.static :])
        if value.dtype == tf.variant or (grows and not value.dtype.is_numeric):
            return False
    return True


def may_not_fit(results: Sequence[Value], paddings: Sequence[Padding]) -> bool:
    """Return whether making a batch of the results can raise an error."""
    if not paddings:
        return not all(value.static for value in results)
    pairs = zip(results, paddings, strict=True)
    return any(not value.static and max(padding.shape, default=0) >= 0 for value, padding in pairs)


def batch_of_carried(batch: Batch, carried: Sequence[Value], results: Sequence[Value]) -> Stage:
    """Return a batch that pads only the results that the head hands on with a varying shape."""
    if not isinstance(batch, PaddedBatch):
        return batch
    if all(value.static for value in carried):
        arguments = {name: batch.arguments[name] for name in ("batch_size", "drop_remainder")}
        return Batch(op=Kind.BATCH.op, spec=batch.spec, arguments=arguments, name=batch.name)
    shapes, fillers = [], []
    for value in carried:
        if value.static:
            shapes.append(tf.constant(value.shape.as_list(), tf.int64))
            fillers.append(tf.zeros([], value.dtype))
        else:
            shapes.append(batch.arguments["padded_shapes"][results.index(value)])
            fillers.append(batch.arguments["padding_values"][results.index(value)])
    return replace(batch, arguments={**batch.arguments, "padded_shapes": shapes, "padding_values": fillers})
