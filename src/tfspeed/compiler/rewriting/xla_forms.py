"""Replace ops for which XLA makes slow code by others with the same results.

It divides where it could shift, unless all numbers share one divisor. And it writes a stack of channels
number by number, where the same channels could be gathered and worked on side by side.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.ir import Op, Value, edit, families, indices_of

# Each different treatment is computed for all channels, so only a few cheap ones are worth it.
_MOST_TREATMENTS = 4
_CHEAP = families.EXACT_UNARY | families.names(
    "Add AddV2 Sub Mul Div RealDiv Maximum Minimum Bitcast BitwiseAnd BitwiseOr BitwiseXor"
)


@dataclass(frozen=True)
class _Channel:
    """Describes a value as one index along an axis of a tensor, with elementwise ops done on it."""

    whole: Value
    axis: int
    index: int
    steps: tuple[Op, ...] = ()


def in_cheaper_forms(ops: Sequence[Op]) -> list[Op]:
    """Return ops, for XLA to compile together, that make the same values to the same bits."""
    producers = {value: op for op in ops for value in op.outputs}
    return [new for op in ops for new in _on_bits(op) or _side_by_side(op, producers) or [op]]


def _on_bits(op: Op) -> list[Op]:
    if op.type not in ("FloorDiv", "FloorMod") or not op.outputs[0].dtype.is_integer:
        return []
    numbers, divisor = op.inputs
    if divisor.constant is None or np.any(divisor.constant <= 0):
        return []
    if np.any((low_bits := divisor.constant - 1) & divisor.constant):
        return []
    kind, operand = (
        ("BitwiseAnd", low_bits)
        if op.type == "FloorMod"
        else ("RightShift", np.log2(divisor.constant.astype(float)).round())
    )
    return [replace(op, type=kind, inputs=(numbers, Value.of(operand, divisor.dtype)))]


def _side_by_side(op: Op, producers: Mapping[Value, Op]) -> list[Op]:
    """Return `stack([f(x[..., i]), g(x[..., j])], -1)` as a choice between `f` and `g` of one gather."""
    if (
        op.type not in ("Pack", "ConcatV2")
        or not 0 < (rank := op.outputs[0].shape.rank or 0) <= families.MOST_BROADCAST_AXES
    ):
        return []
    parts, axis = (
        (op.inputs, op.attr("axis")) if op.type == "Pack" else (op.inputs[:-1], op.inputs[-1].constant)
    )
    channels = [each for part in parts if (each := _channel_of(part, producers)) is not None]
    if axis is None or int(axis) % rank != rank - 1 or len(channels) < max(len(parts), 2):
        return []
    whole = channels[0].whole
    if whole.shape.rank != rank or any((each.whole, each.axis) != (whole, rank - 1) for each in channels):
        return []
    treatments = [tuple(map(_step_name, each.steps)) for each in channels]
    models = dict(zip(treatments, channels, strict=True))
    if len(models) > _MOST_TREATMENTS:
        return []

    shape, indices = op.outputs[0].shape, Value.of([each.index for each in channels], tf.int32)
    gather = Op("GatherV2", (whole, indices, Value.of(rank - 1, tf.int32)), (Value(whole.dtype, shape),))
    ops, chosen = [gather.with_attrs(Tparams=whole.dtype, Tindices=tf.int32, Taxis=tf.int32)], None
    for treatment, model in models.items():
        [value] = gather.outputs
        for step in model.steps:
            inputs = tuple(given if given.shape.rank == 0 else value for given in step.inputs)
            value = Value(step.outputs[0].dtype, shape)
            ops.append(replace(step, inputs=inputs, outputs=(value,), done=object()))
        if chosen is not None:
            mask = Value.of([each == treatment for each in treatments], tf.bool)
            ops.append(
                Op("SelectV2", (mask, value, chosen), (Value(value.dtype, shape),)).with_attrs(T=value.dtype)
            )
        [chosen] = ops[-1].outputs if chosen is not None else [value]
    assert chosen is not None
    return [*ops, replace(edit.identity(chosen, op.outputs[0]), done=op.done)]


def _channel_of(value: Value, producers: Mapping[Value, Op]) -> _Channel | None:
    if (op := producers.get(value)) is None or not value.shape.rank:
        return None
    if op.type in _CHEAP:
        shaped = [given for given in op.inputs if given.shape.rank != 0]
        is_elementwise = len(shaped) == 1 and shaped[0].shape.rank == value.shape.rank
        earlier = _channel_of(shaped[0], producers) if is_elementwise else None
        return earlier and replace(earlier, steps=(*earlier.steps, op))
    whole = op.inputs[op.type == "Split"]
    if not (rank := whole.shape.rank) or whole.shape[-1] is None:
        return None
    if op.type == "Unpack":
        return _Channel(whole, op.attr("axis") % rank, op.outputs.index(value))
    if op.type == "Split" and op.inputs[0].constant is not None and len(op.outputs) == whole.shape[-1]:
        return _Channel(whole, int(op.inputs[0].constant) % rank, op.outputs.index(value))
    if op.type != "StridedSlice" or any(given.constant is None for given in op.inputs[1:]):
        return None
    *others, last = indices_of(op, rank)
    begin, _, strides = (np.asarray(given.constant) for given in op.inputs[1:])
    if np.any(strides != 1) or last.position is None or not last.shrinks:
        return None
    if any(each.axis is None or each.shrinks or not (each.from_start and each.to_end) for each in others):
        return None
    return _Channel(whole, rank - 1, int(begin[last.position]) % whole.shape[-1])


def _step_name(op: Op) -> Hashable:
    attrs = sorted((name, value.SerializeToString()) for name, value in op.attrs.items())
    scalars = (
        None if value.shape.rank != 0 else value if value.constant is None else value.constant.tobytes()
        for value in op.inputs
    )
    return op.type, *attrs, *scalars
