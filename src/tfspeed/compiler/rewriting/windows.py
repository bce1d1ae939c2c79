"""Turn a function of window datasets into one of tensors, each of which holds a whole window's rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.facts import element_bytes
from tfspeed.compiler.canonicalize.simplify import simplify
from tfspeed.compiler.ir import Function, Kind, Op, Trait, Value, edit
from tfspeed.compiler.ir.kinds import kind_of
from tfspeed.compiler.ir.stages import results_spec
from tfspeed.compiler.vectorize.call import require

_CHUNK_BYTES, _CHUNK_WINDOWS = 16 << 20, 256


@dataclass(frozen=True)
class Windows:
    size: int
    shift: int
    stride: int

    @property
    def offsets(self) -> np.ndarray:
        return np.arange(self.size, dtype="int64") * self.stride

    @property
    def span(self) -> int:
        return (self.size - 1) * self.stride + 1

    def rows_in_a_chunk(self, rows: Sequence[tf.TensorSpec], most: int) -> int:
        size = element_bytes(tuple(rows)) * self.size
        return max(min(most, _CHUNK_BYTES * self.shift // max(size, 1)), 1)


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


def with_gathered_series(function: Function) -> tuple[Function, Sequence[tf.TensorSpec]] | None:
    """Return a function that makes a dataset, with the windows over each of its series gathered in chunks.

    With it come the specs of that dataset's elements, if the windows' fixed size can be followed to them.
    """
    ops, specs = list[Op](), dict[Value, Sequence[tf.TensorSpec]]()
    for op in function.ops:
        if (found := _gathered(op, function)) is not None:
            ops += found[0]
            specs[op.outputs[0]] = found[1]
            continue
        ops.append(op)
        if not op.inputs or (given := specs.get(op.inputs[0])) is None:
            continue
        if op.type == "Identity" or Trait.PASSABLE in kind_of(op.type).traits:
            specs[op.outputs[0]] = given
        elif Trait.MAPS in kind_of(op.type).traits:
            [body] = op.bodies
            arguments = (*(Value(spec.dtype, spec.shape) for spec in given), *body.arguments[len(given) :])
            specs[op.outputs[0]] = results_spec(simplify(Function(arguments, *edit.applied(body, arguments))))
    if not specs:
        return None
    return edit.pruned(replace(function, ops=tuple(ops))), specs.get(function.results[0], ())


def _gathered(op: Op, function: Function) -> tuple[list[Op], Sequence[tf.TensorSpec]] | None:
    """Return ops that stand for `slices | window | flat_map`, and the specs of its elements."""
    if op.type != Kind.FLAT_MAP.op or len(op.inputs) != 1:
        return None
    window = function.producers.get(function.origin(op.inputs[0]))
    if window is None or window.type != Kind.WINDOW.op or any(v.constant is None for v in window.inputs[1:]):
        return None
    slices = function.producers.get(function.origin(window.inputs[0]))
    if slices is None or slices.type != Kind.SLICES.op or not all(v.shape.rank for v in slices.inputs):
        return None
    *settings, drops = (int(value.constant) for value in window.inputs[1:])  # type: ignore[arg-type]
    rows, shape = [tf.TensorSpec(v.shape[1:], v.dtype) for v in slices.inputs], Windows(*settings)
    if not can_be_stacked(rows) or min(settings) < 1:
        return None
    found = of_stacked_windows(op.bodies[0], rows, shape.size, flattens=True)
    if found is None or found.function.ops or not (drops or found.drops_short):
        return None
    picked = [found.function.arguments.index(value) for value in found.function.results]
    ops, [dataset] = edit.spliced(functools.partial(_series_windows, shape, picked), slices.inputs)
    return [*ops, replace(edit.identity(dataset, op.outputs[0]), done=op.done)], results_spec(found.function)


def _series_windows(shape: Windows, picked: Sequence[int], *arrays: tf.Tensor) -> list[tf.Tensor]:
    lengths = tf.stack([tf.shape(array, tf.int64)[0] for array in arrays])
    require(lengths == lengths[0], "All components must have the same size in the 0th dimension")

    @tf.autograph.experimental.do_not_convert
    def gather(starts: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(tf.gather(arrays[at], starts[:, tf.newaxis] + shape.offsets) for at in picked)

    size = shape.rows_in_a_chunk([tf.TensorSpec(a.shape[1:], a.dtype) for a in arrays], _CHUNK_WINDOWS)
    starts = tf.data.Dataset.range(0, tf.maximum(lengths[0] - shape.span + 1, 0), shape.shift)
    chunks = starts.batch(max(size // shape.shift, 1)).map(gather)
    # `unbatch` would add a map of its own, which tf.data prepares for each series.
    types, shapes = zip(*((part.dtype, part.shape[1:]) for part in chunks.element_spec), strict=True)
    variant = tf.data.experimental.to_variant(chunks)
    return [tf.raw_ops.UnbatchDataset(input_dataset=variant, output_types=types, output_shapes=shapes)]


def can_be_stacked(rows: Sequence[tf.TensorSpec]) -> bool:
    return all(row.shape.num_elements() and row.dtype not in (tf.variant, tf.resource) for row in rows)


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
