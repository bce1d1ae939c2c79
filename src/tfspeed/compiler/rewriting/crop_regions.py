"""Find the ops that a crop can be moved ahead of: those that treat every position alike."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.effects import fails_on_values
from tfspeed.compiler.ir.ops import Op, Value
from tfspeed.compiler.rewriting.crops import Window
from tfspeed.compiler.vectorize.prepare.symbolic_shapes import SymbolicLengths

JOINS = ("Pack", "ExpandDims", "ConcatV2")
FREE = families.names("Identity EnsureShape ExpandDims StopGradient Snapshot")
_SAME_SHAPE = families.UNARY | {"EnsureShape"}


def data_of(op: Op) -> tuple[Value, ...]:
    return op.inputs[families.DATA_OPERANDS[op.type]]


def joined_axis(op: Op) -> int:
    """Return the axis of its result that one of the JOINS makes or lengthens."""
    axis = op.attr("axis") if op.type == "Pack" else op.inputs[-1].constant.item()  # type: ignore[union-attr]
    return int(axis % op.outputs[0].shape.rank)


def windows_before(op: Op, window: Window, crop: Op, lengths: SymbolicLengths) -> list[Window] | None:
    """Return the window on each data operand that gives this window of the result, if there are such."""
    if op.type not in _SAME_SHAPE | families.BROADCASTING and op.type not in JOINS:
        return None
    if any(value.shape.rank is None for value in (*op.inputs, *op.outputs)):
        return None
    if op.type in _SAME_SHAPE:
        return [window]
    if op.type in families.BROADCASTING:
        if fails_on_values(op) or op.attr("incompatible_shape_error") is False:
            return None
        return [_broadcast_window(op, operand, window, lengths) for operand in op.inputs]
    if op.type != "Pack" and op.inputs[-1].constant is None:
        return None
    axis = joined_axis(op)
    if (span := window[axis]) is not None:
        # As in random_crop: a slice as long as the axis starts at 0, or fails.
        whole = span.length is not None and span.length == op.outputs[0].shape[axis]
        if not whole or span.stretches or crop.type != "Slice":
            return None
    kept = (None,) if op.type == "ConcatV2" else ()
    return [(*window[:axis], *kept, *window[axis + 1 :])] * len(data_of(op))


def _broadcast_window(op: Op, operand: Value, window: Window, lengths: SymbolicLengths) -> Window:
    spans = []
    for axis in range(-operand.shape.rank, 0):
        span = window[axis]
        others = (v.shape[axis] for v in op.inputs if v is not operand and v.shape.rank >= -axis)
        if span is not None and any(size != 1 for size in others):
            if operand.shape[axis] == 1:
                span = None
            elif lengths.shape(operand)[axis] != lengths.shape(op.outputs[0])[axis]:
                span = replace(span, stretches=True)
        spans.append(span)
    return tuple(spans)


def region_of(crops: Mapping[Op, Window], lengths: SymbolicLengths, held: Collection[Op]) -> set[Op]:
    """Return the ops before the crops, other than the `held`, whose whole results would not be needed."""
    function, stops = lengths.function, set(held)
    while True:
        region = {op for crop, window in crops.items() for op in _passed(crop, window, lengths, stops)}
        needed = {
            op
            for op in region
            if op.outputs[0] in function.results
            or not all(
                _spares(use, op.outputs[0], region, crops) for use in function.consumers[op.outputs[0]]
            )
        }
        if not needed:
            return region
        stops |= needed


def _spares(use: Op, value: Value, region: Collection[Op], crops: Collection[Op]) -> bool:
    return use in region or use.type in families.SHAPE_QUERIES or (use in crops and use.inputs[0] is value)


def _passed(crop: Op, window: Window, lengths: SymbolicLengths, stops: Collection[Op]) -> Iterator[Op]:
    waiting, seen = [(crop.inputs[0], window)], set()
    while waiting:
        value, window = item = waiting.pop()
        op = lengths.function.producers.get(value)
        if item in seen or op is None or op in stops or not any(window):
            continue
        seen.add(item)
        if (windows := windows_before(op, window, crop, lengths)) is not None:
            yield op
            waiting.extend(zip(data_of(op), windows, strict=True))
