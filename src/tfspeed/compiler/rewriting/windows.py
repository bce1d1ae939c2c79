"""Turn a function of window datasets into one of tensors, each of which holds a whole window's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from tfspeed.compiler.ir import Function, Kind, Op, Value, edit


@dataclass(frozen=True)
class _Part:
    """Stands for one part of a dataset's elements: rows of a window, one by one or in a single batch."""

    window: Value
    rows: range
    is_batch: bool = False
    least: int = 1  # rows that the window must have for there to be an element

    @property
    def length(self) -> int:
        return 1 if self.is_batch else len(self.rows)


@dataclass(frozen=True)
class OfStackedWindows:
    function: Function  # from the stacked rows of each window to one element
    drops_short: bool  # whether it did nothing, and gave nothing, for a window that lacks rows


def of_stacked_windows(
    function: Function, rows: Sequence[tf.TensorSpec], size: int, flattens: bool
) -> OfStackedWindows | None:
    """Return the function for full windows of such rows, if each dataset that it reads has one element.

    With `flattens`, its result is such a dataset too.
    """
    windows = tuple(Value(row.dtype, tf.TensorShape([size, *row.shape])) for row in rows)
    known = {old: [_Part(new, range(size))] for old, new in zip(function.arguments, windows, strict=True)}
    ops: list[Op] = []
    for op in function.ops:
        if known.keys().isdisjoint(op.inputs):
            ops.append(op)
        elif op.type == "DatasetToSingleElement":
            if not _is_single(parts := known[op.inputs[0]]):
                return None
            cuts, values = _element(parts)
            ops += [*cuts, *map(edit.identity, values, op.outputs)]
        elif (found := _transformed(op, known)) is None:
            return None
        else:
            known[op.outputs[0]] = found
    if not flattens:
        is_plain = known.keys().isdisjoint(function.results)
        return OfStackedWindows(Function(windows, tuple(ops), function.results), False) if is_plain else None
    if ops or not _is_single(parts := known.get(function.results[0], [])):
        return None
    return OfStackedWindows(Function(windows, *_element(parts)), any(part.least == size for part in parts))


def _is_single(parts: Sequence[_Part]) -> bool:
    return min((part.length for part in parts), default=0) == 1


def _element(parts: Sequence[_Part]) -> tuple[tuple[Op, ...], tuple[Value, ...]]:
    """Return the ops and the values of the dataset's first element."""
    if all(part.is_batch and len(part.rows) == part.window.shape[0] for part in parts):
        return (), tuple(part.window for part in parts)

    def cut(*windows: tf.Tensor) -> list[tf.Tensor]:
        return [
            window[part.rows.start : part.rows.stop] if part.is_batch else window[part.rows.start]
            for window, part in zip(windows, parts, strict=True)
        ]

    return edit.spliced(cut, [part.window for part in parts])


def _transformed(op: Op, known: dict[Value, list[_Part]]) -> list[_Part] | None:
    if op.type in ("Identity", Kind.ZIP.op):
        if not all(value in known for value in op.inputs):
            return None
        parts = [part for value in op.inputs for part in known[value]]
        length = min(part.length for part in parts)
        return [part if part.is_batch else replace(part, rows=part.rows[:length]) for part in parts]
    source, *settings = op.inputs
    if source not in known or not settings or any(value.constant is None for value in settings):
        return None
    parts, numbers = known[source], [value.constant.tolist() for value in settings]  # type: ignore[union-attr]
    count = numbers[0]
    if not isinstance(count, int) or count < 1:
        return None
    if any(part.is_batch for part in parts):
        return parts if op.type == Kind.TAKE.op else None
    if op.type == Kind.TAKE.op:
        return [replace(part, rows=part.rows[:count]) for part in parts]
    if op.type == Kind.SKIP.op:
        return [replace(p, rows=p.rows[count:], least=p.rows.start + count + 1) for p in parts]
    length = parts[0].length
    if op.type != Kind.BATCH.op or not 0 < length <= count or (numbers[1] and length < count):
        return None
    return [replace(p, is_batch=True, least=p.rows.stop if numbers[1] else p.least) for p in parts]
