"""Fix the shape of a window into an array: `data[i : i + n]` becomes `gather(data, i + arange(n))`.

Tracing cannot tell its length, which keeps all that follows per example. But where the numbers come from a
range or an array, it can be shown that no window runs over an end. That gains nothing by itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import (
    Filter,
    Function,
    Kind,
    Map,
    Op,
    PaddedBatch,
    Source,
    Stage,
    Trait,
    Value,
    edit,
)
from tfspeed.compiler.ir.indexing import indices_of
from tfspeed.compiler.ir.ops import CHECKED
from tfspeed.compiler.ir.stages import with_function
from tfspeed.compiler.rewriting import runs
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.compiler.vectorize.prepare.bounds_checks import Bounds, entry_of, integer_bounds, is_within
from tfspeed.internals.data import datasets

_MOST_ROWS = 2048  # A longer window is better copied in one piece.
# A whole number, or a sum of multiples of values. The key None stands for 1.
_Sum = dict[Value | None, int]
# For one axis: a constant index or slice, or a first row with the offsets from it, or a new axis.
_Pick = int | slice | tuple[Value, np.ndarray] | None


def gather_slices(stage: Stage, facts: Facts) -> Proposals:
    if not runs.is_editable(stage):
        return
    function = stage.functions["f"]
    if not any(_is_candidate(op) and _stops_batching(op) for op in function.ops):
        return
    bounds = _bounds_in(function, stage.source)
    ops, count = list[Op](), 0
    for op in function.ops:
        if not _is_candidate(op) or (found := _as_gather(op, function, bounds)) is None:
            ops.append(op)
            continue
        added = (*found[0], replace(edit.identity(*found[1], *op.outputs), done=op.done))
        ops += [replace(new, after=op.after, traceback=op.traceback) for new in added]
        count += _stops_batching(op)
    if count:
        new = with_function(stage, stage.source, simplify(replace(function, ops=tuple(ops))))
        yield Rewrite(new, "its windows stay inside their arrays, and so have one shape", stage.place)


def _is_candidate(op: Op) -> bool:
    return op.type == "Range" or (op.type in ("StridedSlice", "Slice") and op.inputs[0].given)


def _stops_batching(op: Op) -> bool:
    return not op.outputs[0].static or (op.type == "Slice" and op.inputs[1].constant is None)


def _bounds_in(function: Function, source: Stage) -> dict[Value, Bounds]:
    pairs = zip(function.arguments, _bounds_of(source), strict=True)
    return integer_bounds(function, {value: each for value, each in pairs if each and value.shape.rank == 0})


def _bounds_of(stage: Stage) -> Sequence[Bounds | None]:
    """Return the least and the greatest number in each part of the stage's elements, where that is known."""
    parts = datasets.flat_specs(stage.spec)
    if isinstance(stage, Map):
        found = _bounds_in(stage.function, stage.source)
        return [found.get(value) if value.shape.rank == 0 else None for value in stage.function.results]
    if stage.kind is Kind.ZIP:
        return [each for source in stage.inputs for each in _bounds_of(source)]
    copies = isinstance(stage, Filter) or (
        stage.has(Trait.KEEPS_VALUES) and not isinstance(stage, PaddedBatch)
    )
    if copies and len(stage.inputs) == 1 and not stage.has(Trait.CACHES):  # A file may hold older numbers.
        return _bounds_of(stage.source)
    if isinstance(stage, Source) and (numbers := datasets.range_of(stage.owner)):
        ends = _extremes([numbers[0], numbers[-1]])
        return [ends if is_within(ends, parts[0].dtype.min, parts[0].dtype.max) else None]
    arrays = datasets.source_tensors(stage.owner) if stage.kind is Kind.SLICES and stage.length > 0 else ()
    if len(arrays) == len(parts):
        return [_extremes(a) if a.dtype.is_integer and a.shape.rank == 1 else None for a in arrays]
    return [None] * len(parts)


def _extremes(numbers: Any) -> Bounds | None:
    low, high = np.min(numbers), np.max(numbers)
    return (np.asarray(low, float), np.asarray(high, float)) if -(2**52) < low <= high < 2**52 else None


def _as_gather(
    op: Op, function: Function, bounds: Mapping[Value, Bounds]
) -> tuple[tuple[Op, ...], tuple[Value, ...]] | None:
    if op.type == "Range":
        first, last, step = op.inputs
        if first.given or first not in bounds or last not in bounds or step.constant is None:
            return None
        offsets = _offsets(first, last, int(step.constant), function, bounds)
        return None if offsets is None else edit.spliced(lambda start: [start + offsets], [first])
    if not op.inputs[0].static or not all(value.static for value in op.inputs[1:]):
        return None
    picks = (_of_slice if op.type == "Slice" else _of_strided_slice)(op, function, bounds)
    if picks is None or not (starts := [pick[0] for pick in picks if isinstance(pick, tuple)]):
        return None

    def cut(array: tf.Tensor, *firsts: tf.Tensor) -> list[tf.Tensor]:
        waiting, rest, axis = list(firsts), list[Any](), 0
        for pick in picks:
            if isinstance(pick, tuple):
                array = tf.gather(array, waiting.pop(0) + pick[1], axis=axis)
                rest += [slice(None)] * pick[1].ndim
                axis += pick[1].ndim
            else:
                rest.append(pick)
                axis += pick is not None
        return [array if all(pick == slice(None) for pick in rest) else array[tuple(rest)]]

    ops, results = edit.spliced(cut, [op.inputs[0], *starts])
    return tuple(new.with_attrs(**{CHECKED: True}) if new.type == "GatherV2" else new for new in ops), results


def _of_slice(op: Op, function: Function, bounds: Mapping[Value, Bounds]) -> list[_Pick] | None:
    picks: list[_Pick] = []
    for axis, length in enumerate(op.inputs[0].shape):
        first, size = (entry_of(value, axis, function) for value in op.inputs[1:])
        if not isinstance(size, int) or size < -1:
            return None
        if isinstance(first, int) and 0 <= first <= length - max(size, 0):
            whole = first == 0 and size in (-1, length)
            picks.append(slice(None) if whole else slice(first, None if size < 0 else first + size))
        elif 0 < size <= _MOST_ROWS and _is_between(first, 0, length - size, bounds):
            picks.append((first, np.arange(size)))  # type: ignore[arg-type]
        else:
            return None
    return picks


def _of_strided_slice(op: Op, function: Function, bounds: Mapping[Value, Bounds]) -> list[_Pick] | None:
    picks: list[_Pick] = []
    for index in indices_of(op, op.inputs[0].shape.rank):
        if index.axis is None or index.position is None:
            picks.append(None if index.axis is None else slice(None))
            continue
        length = op.inputs[0].shape[index.axis]
        first, last, step = (entry_of(value, index.position, function) for value in op.inputs[1:])
        if not isinstance(step, int) or not step:
            return None
        if index.shrinks:
            if index.from_start or step != 1:
                return None
            if isinstance(first, int) and -length <= first < length:
                picks.append(first)
            elif _is_between(first, 0, length - 1, bounds):
                picks.append((first, np.zeros((), int)))  # type: ignore[arg-type]
            else:
                return None
            continue
        begin, end = None if index.from_start else first, None if index.to_end else last
        if not isinstance(begin, Value) and not isinstance(end, Value):
            picks.append(slice(begin, end, None if step == 1 else step))
            continue
        # Python's rules would cut short a window that runs over an end.
        if not isinstance(begin, Value) or not isinstance(end, Value):
            return None
        inside = _is_between(begin, 0, length - 1, bounds) and _is_between(end, 0, length, bounds)
        if not inside or (offsets := _offsets(begin, end, step, function, bounds)) is None:
            return None
        picks.append((begin, offsets))
    return picks


def _is_between(number: int | Value, low: int, high: int, bounds: Mapping[Value, Bounds]) -> bool:
    return isinstance(number, Value) and number.shape.rank == 0 and is_within(bounds.get(number), low, high)


def _offsets(
    first: Value, last: Value, step: int, function: Function, bounds: Mapping[Value, Bounds]
) -> np.ndarray | None:
    """Return the steps from `first` up to `last`, if those two are always equally far apart."""
    apart = _added(_sum_of(last, function, bounds), _sum_of(first, function, bounds), -1)
    if apart.keys() != {None} or step < 1 or not 0 < apart[None] <= _MOST_ROWS * step:
        return None
    return np.arange(0, apart[None], step)


def _sum_of(value: Value, function: Function, bounds: Mapping[Value, Bounds], depth: int = 8) -> _Sum:
    if value.constant is not None:
        return {None: int(value.constant)}
    op = function.producers.get(value)
    # A value that may have wrapped round has no bounds, or those of its type.
    low, high = value.dtype.min + 1, value.dtype.max - 1
    if op is None or not depth or not _is_between(value, low, high, bounds):
        return {value: 1}
    if op.type not in _LINEAR or not all(v.dtype.is_integer and v.shape.rank == 0 for v in op.inputs):
        return {value: 1}
    first, *others = (_sum_of(operand, function, bounds, depth - 1) for operand in op.inputs)
    if op.type != "Mul":
        return _added(first, others[0], -1 if op.type == "Sub" else 1) if others else first
    factor, terms = (first, others[0]) if first.keys() == {None} else (others[0], first)
    return _added({}, terms, factor[None]) if factor.keys() == {None} else {value: 1}


_LINEAR = ("Identity", "Cast", "Add", "AddV2", "Sub", "Mul")


def _added(one: _Sum, other: _Sum, times: int) -> _Sum:
    total = {key: one.get(key, 0) + times * other.get(key, 0) for key in (*one, *other)}
    return {key: factor for key, factor in total.items() if factor}
