"""Do arithmetic on a picture by whole lines: `picture - mean` becomes `lines(picture) - tile(mean, width)`.

A kernel that broadcasts a few channels takes one number at a time. This is for pictures of differing sizes,
as they are before a resize, which XLA would compile once for each size.
"""

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.ir import Map, Op, Stage, edit, families, place_of_op
from tfspeed.compiler.ir.ops import DOUBTFUL
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite

_MOST_CHANNELS = 8
_SAME_ANYWHERE = families.names("Add AddV2 Sub Mul RealDiv SquaredDifference")


def tile_channels(stage: Stage, facts: Facts) -> Proposals:
    if (
        not isinstance(stage, Map)
        or stage.function.compiled
        or facts.errors_race_draws(stage, stage.function)
    ):
        return
    slow = [op for op in stage.function.all_ops() if _channels_among(op) is not None]
    compiled = {
        inner
        for op in stage.function.all_ops()
        if op.type in families.CALLS
        for inner in op.bodies[0].all_ops()
    }
    if slow := [op for op in slow if op not in compiled]:
        function = edit.with_each_op(stage.function, lambda op: _by_lines(op) if op in slow else op)
        summary = "arithmetic on channels runs on whole lines of a picture"
        yield Rewrite(replace(stage, functions={"f": function}), summary, place_of_op(slow[0]) or stage.place)


def _channels_among(op: Op) -> int | None:
    """Return the position of an operand with one number for each channel, if the other is a whole picture."""
    if (
        op.type not in _SAME_ANYWHERE
        or DOUBTFUL in op.attrs
        or op.outputs[0].dtype not in (tf.float32, tf.float64)
    ):
        return None
    for position, (channels, picture) in enumerate((op.inputs, op.inputs[::-1])):
        if not channels.static or not 1 <= channels.shape.rank <= (picture.shape.rank or 0):
            continue
        count = channels.shape.num_elements()
        is_picture = picture.shape.rank > 2 and picture.shape[-3:].as_list() == [None, None, count]
        if is_picture and 1 < count <= _MOST_CHANNELS and channels.shape[-1] == count:
            return position
    return None


def _by_lines(op: Op) -> Sequence[Op]:
    position = _channels_among(op)

    def by_lines(*operands: tf.Tensor) -> list[tf.Tensor]:
        channels, picture = operands[::-1] if position else operands
        # A grey picture may have been declared to have three channels, and is then broadcast.
        shape = tf.broadcast_dynamic_shape(tf.shape(picture), channels.shape)
        line = tf.tile(tf.reshape(channels, [-1]), shape[-2:-1])
        lines = tf.reshape(tf.broadcast_to(picture, shape), [tf.reduce_prod(shape[:-2]), tf.size(line)])
        [result] = emit(replace(op, after=frozenset()), [lines, line] if position else [line, lines])[1]
        return [tf.reshape(result, shape)]

    ops, [result] = edit.spliced(by_lines, op.inputs)
    return [
        replace(new, after=op.after, traceback=op.traceback)
        for new in (*ops, edit.identity(result, op.outputs[0]))
    ]
