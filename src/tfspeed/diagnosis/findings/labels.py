"""Read a sample of a pipeline's labels from all over its data, without the work on their examples."""

import itertools
import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.autotune.probe import Prober, in_memory_source
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import Batch, Filter, Function, Kind, Map, Shuffle, Stage, Trait, Value, edit, walk
from tfspeed.compiler.ir.stages import in_series, stacked_spec, with_function
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets
from tfspeed.internals.data.datasets import Element
from tfspeed.internals.data.outlines import size_of

PAIRS, _DISTANCES, _MOST_LABELS = 40, 7, 1_000_000
_SECONDS, _MOST_RECORDS, _MOST_BYTES = 0.3, 200_000, 128 << 20
# On a busy machine the first elements come late, and a few thousand records are worth waiting for.
_MOST_SECONDS, _LEAST_RECORDS = 1.0, 4096
_CHUNK, _BATCH, _LARGEST_BATCH = 256, 16, 4096
_LEFT_OUT = Trait.KEEPS_ORDER | Trait.DROPS | Trait.CACHES
_PLAIN = frozenset({np.ndarray, int, float, bool, *np.sctypeDict.values()})
Span = tuple[float, float]  # of a stage's elements, the first and the end of those that are read


def classes_of(labels: Any) -> list[object]:
    """Return a class for each row of labels, or nothing if they are masks, sequences or measurements."""
    rows = np.asarray(labels)
    if rows.ndim == 2 and rows.shape[1] > 1:
        is_one_hot = rows.dtype.kind in "biuf" and (rows.sum(1) == 1).all() and (rows.max(1) == 1).all()
        return rows.argmax(1).tolist() if is_one_hot else []
    if rows.ndim not in (1, 2) or (rows.dtype.kind == "f" and (rows != np.round(rows)).any()):
        return []
    return rows.ravel().tolist()


def first_target(y: Any) -> np.ndarray:
    """Return the first of a `fit`'s targets, or nothing unless that is a dense column or table."""
    if isinstance(y, list) and all(map(np.isscalar, y)):
        return np.asarray(y)
    first: Any = next(iter(tf.nest.flatten(y)), None)
    is_dense = hasattr(first, "__array__") and not isinstance(first, tf.RaggedTensor | tf.SparseTensor)
    is_small = is_dense and len(first.shape) in (1, 2) and first.shape[0] <= _MOST_LABELS
    return np.asarray(first) if is_small else np.empty(0)


def plain_target(y: Any) -> np.ndarray | None:
    """Return the first of a batch's targets, if it is numbers that can be read without running any code."""
    while type(y) in (tuple, dict) and y:
        y = next(iter(y.values() if type(y) is dict else y))
    is_on_host = isinstance(y, tf.Tensor) and "CPU" in y.device and y.dtype.is_numeric
    is_plain = type(y) in _PLAIN or (
        type(y) is list and _PLAIN.issuperset(map(type, y)) and len({*map(np.shape, y)}) == 1
    )
    rows = np.asarray(y) if is_plain or is_on_host else None
    return rows if rows is not None and rows.dtype.kind in "biuf" else None


def positions_of_pairs(length: int, distance: int, count: int = PAIRS) -> list[int]:
    """Return the places of pairs that lie about so far apart. Any beginning of the list covers the data."""
    if length < max(4 * distance, 2 * PAIRS):
        return []
    # From 1, since the first line may be a header.
    starts = np.random.default_rng(0).permutation(np.linspace(1, length - distance - 1, count).astype(int))
    # Classes that take turns are alike at any multiple of their number, so the distance varies.
    steps = itertools.cycle(range(distance, max(distance - _DISTANCES, 0), -1))
    return [int(position) for start in np.asarray(starts) for position in (start, start + next(steps))]


def labels_of_pairs(root: Stage, distance: int) -> list[object]:
    """Return the classes of pairs of examples that lie `distance` apart before any shuffle."""
    return classes_of(rows) if (rows := rows_of_pairs(root, distance)) else []


def rows_of_pairs(root: Stage, distance: int) -> list[np.ndarray]:
    """Return the first target of such pairs, if it is a number or a vector."""
    if not isinstance(root.spec, tuple) or len(root.spec) < 2:
        return []
    spec = next(iter(tf.nest.flatten(root.spec[1])), None)
    if not isinstance(spec, tf.TensorSpec) or (spec.shape.rank or 0) > 1 + bool(batch_size(root)):
        return []
    column, reader = len(datasets.flat_specs(root.spec[0])), _PairReader(distance)
    plain = reader.for_pairs(root, {column}, (0, math.inf))
    if plain is None or any(map(barriers.cannot_probe, walk(plain))):
        return []
    size = batch_size(plain)
    elements = reader.prober.sample(plain, -(-2 * PAIRS // (size or 1)), policy.deadline(_MOST_SECONDS))
    rows = [
        row
        for element in elements
        for row in (element[column].numpy() if size else [element[column].numpy()])
    ]
    return rows[: 2 * PAIRS] if len({np.shape(row) for row in rows}) == 1 else []


@dataclass
class _PairReader:
    distance: int
    prober: Prober = field(default_factory=lambda: Prober(Budget(60)))

    def for_pairs(self, stage: Stage, needed: Set[int], span: Span) -> Stage | None:
        """Return the pipeline's maps and batches alone, on pairs. Parts that are not `needed` are 0."""
        if isinstance(stage, Shuffle | Filter) or stage.has(_LEFT_OUT) or stage.kind is Kind.TAKE_WHILE:
            return self.for_pairs(stage.source, needed, _span_before(stage, span))
        if isinstance(stage, Map):
            return self._map(stage, needed, span)
        if isinstance(stage, Batch):
            source = self.for_pairs(stage.source, needed, (span[0] * stage.size, span[1] * stage.size))
            return source and _batched(stage, source)
        if stage.kind is Kind.UNBATCH and span == (0, math.inf):
            batch = next(itertools.filterfalse(_hands_on, walk(stage.source)))
            return self.for_pairs(batch.source, needed, span) if isinstance(batch, Batch) else None
        if stage.kind is Kind.ZIP:
            return self._zip(stage, needed, span)
        if stage.kind is Kind.CONCATENATE and any(isinstance(each, Shuffle) for each in of_examples(stage)):
            return self._in_runs(stage, needed, span)
        # Batches are not what a shuffle holds, nor are the buckets or windows that are made after it.
        if any("batch_size" in each.arguments or barriers.cannot_probe(each) for each in walk(stage)):
            return None
        pairs = (
            [] if any(isinstance(each, Shuffle) for each in of_examples(stage)) else self._pairs(stage, span)
        )
        return _source_of(pairs, stage, needed)

    def _in_runs(self, stage: Stage, needed: Set[int], span: Span) -> Stage | None:
        """Return pairs of joined datasets that have one label each, which their own shuffles cannot mix."""
        parts, rows = list(_joined(stage)), []
        for part in parts:
            plain = (
                None if batch_size(part) or part.length < 0 else self.for_pairs(part, needed, (0, math.inf))
            )
            if plain is None or any(map(barriers.cannot_probe, walk(plain))):
                return None
            seen = self.prober.sample(plain, 2 * PAIRS, policy.deadline(_MOST_SECONDS))
            if len(seen) < PAIRS or not all(np.array_equal(e[n], seen[0][n]) for e in seen for n in needed):
                return None
            rows.append(seen[0])
        ends = np.cumsum([part.length for part in parts])
        found = np.searchsorted(ends, self._positions(span, ends[-1]), "right")
        return _source_of([rows[at] for at in found], stage, needed)

    def _positions(self, span: Span, length: int) -> list[int]:
        start, end = (int(min(edge, length)) for edge in span)
        return [start + position for position in positions_of_pairs(end - start, self.distance)]

    def _map(self, stage: Map, needed: Set[int], span: Span) -> Stage | None:
        function, zero = stage.function, Value.of(0, tf.int32)
        results = tuple(value if n in needed else zero for n, value in enumerate(function.results))
        live = edit.ancestry(function.ops, values=results)
        ops = tuple(op for op in function.ops if op in live)
        used = {*results, *(value for op in ops for value in op.inputs)}
        source = self.for_pairs(
            stage.source, {n for n, v in enumerate(function.arguments) if v in used}, span
        )
        if source is None:
            return None
        given = zip(function.arguments, datasets.flat_specs(source.spec), strict=True)
        arguments = tuple(value if value in used else Value(spec.dtype, spec.shape) for value, spec in given)
        return in_series(with_function(stage, source, Function(arguments, ops, results)))

    def _zip(self, stage: Stage, needed: Set[int], span: Span) -> Stage | None:
        inputs, first = [], 0
        for source in stage.inputs:
            count = len(datasets.flat_specs(source.spec))
            if (
                part := self.for_pairs(source, {n for n in range(count) if first + n in needed}, span)
            ) is None:
                return None
            inputs.append(part)
            first += count
        return replace(stage, inputs=tuple(inputs), spec=tuple(part.spec for part in inputs))

    def _pairs(self, source: Stage, span: Span) -> list[Element]:
        if source.kind is Kind.SLICES:
            rows = self._positions(span, source.length)
            columns = [
                tf.unstack(tf.gather(each, rows)) for each in datasets.source_tensors(source.owner) if rows
            ]
            return [list(row) for row in zip(*columns, strict=True)]
        specs = tf.nest.flatten(source.spec)
        if not all(isinstance(spec, tf.TensorSpec) for spec in specs):
            return []
        size = _CHUNK if all(spec.shape.is_fully_defined() for spec in specs) else 1
        chunks = first_chunks(self.prober, source, size)
        length = sum(len(chunk[0]) for chunk in chunks)
        return [[part[row % size] for part in chunks[row // size]] for row in self._positions(span, length)]


def _joined(stage: Stage) -> Iterator[Stage]:
    if stage.kind is not Kind.CONCATENATE:
        yield stage
    for source in stage.inputs if stage.kind is Kind.CONCATENATE else ():
        yield from _joined(source)


def _source_of(pairs: Sequence[Element], like: Stage, needed: Set[int]) -> Stage | None:
    zero, specs = tf.constant(0), datasets.flat_specs(like.spec)
    kept = [[part if n in needed else zero for n, part in enumerate(pair)] for pair in pairs]
    spec = tuple(each if n in needed else tf.TensorSpec([], tf.int32) for n, each in enumerate(specs))
    return in_memory_source(kept, spec, 1 + _LARGEST_BATCH // len(kept)) if kept else None


def first_chunks(prober: Prober, source: Stage, rows: int) -> Sequence[Element]:
    """Return as many of the first batches of so many rows as can be read in a moment."""
    chunks: list[Element] = []
    size, stopwatch = 0, Stopwatch(policy.deadline(_MOST_SECONDS), most=_MOST_RECORDS // rows)
    budget = Budget(policy.deadline(_SECONDS))
    try:
        for chunk in stopwatch.over(datasets.flat_iterator(prober.for_timing(source).batch(rows))):
            chunks.append(chunk)
            size += sum(map(size_of, chunk))
            if size > _MOST_BYTES or (budget.left <= 0 and len(chunks) * rows >= _LEAST_RECORDS):
                break
    except tf.errors.OpError:
        pass  # The script will meet its own bad record.
    return chunks


def of_examples(stage: Stage) -> Iterator[Stage]:
    """Yield the stages back to those that open files. A shuffle before them only orders the files."""
    yield stage
    if not (stage.has(Trait.FLATTENS) and getattr(stage.source.spec, "dtype", None) == tf.string):
        for source in stage.inputs:
            yield from of_examples(source)


def _hands_on(stage: Stage) -> bool:
    """Return whether the stage changes no element, as the map that `unbatch` puts before itself does not."""
    is_empty = isinstance(stage, Map) and all(op.type == "Identity" for op in stage.function.ops)
    return stage.has(Trait.KEEPS_ALL) or (is_empty and stage.spec == stage.source.spec)


def _span_before(stage: Stage, span: Span) -> Span:
    count = stage.number("count") if stage.kind in (Kind.TAKE, Kind.SKIP) else -1
    if count >= 0:
        return (
            (span[0], min(span[1], count)) if stage.kind is Kind.TAKE else (span[0] + count, span[1] + count)
        )
    is_in_step = stage.has(Trait.KEEPS_ALL | Trait.ANNOTATES) and not stage.has(
        Trait.SHUFFLES | Trait.REPEATS
    )
    return span if is_in_step else (0, math.inf)


def _batched(stage: Batch, source: Stage) -> Stage:
    """Return a plain batch. A batch that pads its examples has nothing left to pad."""
    size = stage.size if stage.drops_remainder else min(stage.size, _BATCH)
    arguments = {"batch_size": size, "drop_remainder": stage.drops_remainder}
    spec = stacked_spec(source.spec, size if stage.drops_remainder else None)
    return Batch(op=Kind.BATCH.op, inputs=(source,), spec=spec, arguments=arguments)


def with_small_batches(stage: Stage, size: int) -> Stage:
    """Return the pipeline with at most so many examples in a batch, where its maps allow that."""
    if isinstance(stage, Batch) and not stage.drops_remainder:
        return stage.with_arguments(batch_size=min(stage.size, size))
    if isinstance(stage, Map) or stage.has(Trait.KEEPS_ALL) or stage.kind is Kind.ZIP:
        return replace(stage, inputs=tuple(with_small_batches(source, size) for source in stage.inputs))
    return stage
