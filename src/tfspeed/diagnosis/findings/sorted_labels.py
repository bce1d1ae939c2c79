"""Find data that is sorted by label, and stays nearly sorted behind a small shuffle buffer."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfspeed.autotune.probe import Prober, in_memory_source, size_of
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir.kinds import Kind, Trait
from tfspeed.compiler.ir.stages import Batch, Filter, Map, Shuffle, Stage, walk
from tfspeed.diagnosis.findings.subject import Examined, finding, is_reshuffle
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets
from tfspeed.internals.data.datasets import Element
from tfspeed.report.entries import Finding

_PAIRS, _LEAST_PAIRS = 40, 16
# Fewer examples of the other labels could pair up by chance.
_LEAST_OF_OTHER_LABELS = 6
_SECONDS, _MOST_RECORDS, _MOST_BYTES = 1.5, 200_000, 128 << 20
_CHUNK, _LARGEST_BATCH = 256, 4096
_LEFT_OUT = Trait.KEEPS_ORDER | Trait.DROPS | Trait.CACHES


def small_shuffle(pipeline: Examined) -> Iterator[Finding]:
    """Report a shuffle if labels that lie one buffer apart are much more alike than any two."""
    shuffles = [stage for stage in walk(pipeline.root) if stage.has(Trait.SHUFFLES) or is_reshuffle(stage)]
    if not pipeline.trains or len(shuffles) != 1 or not isinstance(shuffle := shuffles[0], Shuffle):
        return
    held = shuffle.number("buffer_size")
    if held < 0 or 0 <= shuffle.length < 4 * held or any(map(barriers.cannot_probe, walk(pipeline.root))):
        return
    if not isinstance(pipeline.root.spec, tuple) or len(pipeline.root.spec) < 2 or batch_size(shuffle):
        return
    labels = _labels_of_pairs(pipeline.root, held)
    if len(labels) < 2 * _LEAST_PAIRS:
        return
    counts = collections.Counter(labels)
    chance = sum((count / len(labels)) ** 2 for count in counts.values())
    alike = np.mean([first == second for first, second in zip(labels[::2], labels[1::2], strict=False)])
    if len(labels) - max(counts.values()) >= _LEAST_OF_OTHER_LABELS and alike - chance > (1 - chance) / 2:
        whole = f"all {shuffle.length:,}" if shuffle.length > 0 else "all"
        yield finding(
            "small-shuffle",
            "wrong",
            pipeline.place_of(shuffle),
            f"the data is sorted by label, and shuffle({held}) holds only a small part of it",
            f"batches hold few labels: {alike:.0%} of examples one buffer apart share theirs, against "
            f"{chance:.0%} by chance",
            f"Shuffle {whole} examples while they are small (file names or indices), or shuffle them on "
            "disk, as tfspeed pack does.",
        )


def _labels_of_pairs(root: Stage, distance: int) -> list[bytes]:
    prober = Prober(Budget(60))
    if (plain := _for_pairs(root, distance, prober)) is None:
        return []
    elements = prober.sample(plain, -(-2 * _PAIRS // (batch_size(plain) or 1)), policy.deadline(_SECONDS))
    targets = [tf.nest.flatten(datasets.structured(plain.spec, element)[1]) for element in elements]
    if not all(len(target) == 1 and isinstance(target[0], tf.Tensor) for target in targets):
        return []
    rows = [
        row for [target] in targets for row in (target.numpy() if batch_size(plain) else [target.numpy()])
    ]
    # A mask or a sequence is no label.
    return [repr(np.asarray(row).tolist()).encode() for row in rows[: 2 * _PAIRS] if np.ndim(row) <= 1]


def _for_pairs(stage: Stage, distance: int, prober: Prober) -> Stage | None:
    """Return the pipeline with only its maps and batches, on pairs of examples that lie `distance` apart."""
    if isinstance(stage, Shuffle | Filter) or stage.has(_LEFT_OUT) or stage.kind is Kind.TAKE_WHILE:
        return _for_pairs(stage.source, distance, prober)
    if isinstance(stage, Map | Batch) or stage.kind is Kind.ZIP:
        inputs = tuple(filter(None, (_for_pairs(source, distance, prober) for source in stage.inputs)))
        if len(inputs) < len(stage.inputs):
            return None
        if isinstance(stage, Batch) and not stage.drops_remainder:
            stage = stage.with_arguments(batch_size=min(stage.size, 2 * _LEAST_PAIRS))
        return replace(stage, inputs=inputs)
    # Batches are not what the shuffle holds, nor are the buckets or windows that are made after it.
    if any("batch_size" in earlier.arguments or isinstance(earlier, Shuffle) for earlier in walk(stage)):
        return None
    pairs = _pairs_of(stage, distance, prober)
    return in_memory_source(pairs, stage.spec, 1 + _LARGEST_BATCH // len(pairs)) if pairs else None


def _positions(length: int, distance: int) -> list[int]:
    if length < 4 * distance:
        return []
    # From 1, since the first line may be a header. In an order of which any beginning covers the data.
    starts = np.random.default_rng(0).permutation(np.linspace(1, length - distance - 1, _PAIRS).astype(int))
    return [int(position) for start in np.asarray(starts) for position in (start, start + distance)]


def _pairs_of(source: Stage, distance: int, prober: Prober) -> list[Element]:
    if source.kind is Kind.SLICES:
        columns = datasets.source_tensors(source.owner)
        return [[column[row] for column in columns] for row in _positions(source.length, distance)]
    specs = tf.nest.flatten(source.spec)
    if not all(isinstance(spec, tf.TensorSpec) for spec in specs):
        return []
    rows = _CHUNK if all(spec.shape.is_fully_defined() for spec in specs) else 1
    chunks = _first_chunks(source, rows, prober)
    length = sum(len(chunk[0]) for chunk in chunks)
    return [[part[row % rows] for part in chunks[row // rows]] for row in _positions(length, distance)]


def _first_chunks(source: Stage, rows: int, prober: Prober) -> Sequence[Element]:
    chunks: list[Element] = []
    size, stopwatch = 0, Stopwatch(policy.deadline(_SECONDS), most=_MOST_RECORDS // rows)
    try:
        for chunk in stopwatch.over(datasets.flat_iterator(prober.for_timing(source).batch(rows))):
            chunks.append(chunk)
            size += sum(map(size_of, chunk))
            if size > _MOST_BYTES:
                break
    except tf.errors.OpError:
        pass  # The script will meet its own bad record.
    return chunks
