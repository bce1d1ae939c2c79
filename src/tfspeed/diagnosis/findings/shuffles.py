"""Find faults of shuffles: one that undoes a split in each epoch, and one too small for sorted data."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf

from tfspeed.autotune.probe import Prober, in_memory_source, size_of
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.barriers import is_cache
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import Batch, Filter, Kind, Map, Shuffle, Stage, Trait, walk
from tfspeed.diagnosis import live_objects
from tfspeed.diagnosis.findings.subject import Examined, finding, is_reshuffle, line_that_made
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets
from tfspeed.internals.data.datasets import Element
from tfspeed.report.entries import Finding

_SPLITTING = {kind.op: kind.name.lower() for kind in (Kind.TAKE, Kind.SKIP, Kind.SHARD)}
_MOST_PEEKED = 2
_PAIRS, _LEAST_PAIRS = 40, 16
# Fewer examples of the other labels could pair up by chance.
_LEAST_OF_OTHER_LABELS = 6
_SECONDS, _MOST_RECORDS, _MOST_BYTES = 1.5, 200_000, 128 << 20
_CHUNK, _LARGEST_BATCH = 256, 4096
_LEFT_OUT = Trait.KEEPS_ORDER | Trait.DROPS | Trait.CACHES


@dataclass(frozen=True, eq=False)
class SplitSide:
    """A `take`, `skip` or `shard` that may be one side of a split of a dataset."""

    name: str
    numbers: tuple[int, ...]
    source: tf.data.Dataset = field(repr=False)

    @property
    def is_a_peek(self) -> bool:
        return self.name == "take" and 0 <= self.numbers[0] <= _MOST_PEEKED

    def complements(self, other: "SplitSide", both_are_read: bool) -> bool:
        """Return whether the two split one dataset.

        A `take` that is not known to be read may be a peek, unless it ends where the `skip` does.
        """
        if self.source is not other.source:
            return False
        if self.name == other.name == "shard":
            return self.numbers[0] == other.numbers[0] and self.numbers != other.numbers
        take_and_skip = {self.name, other.name} == {"take", "skip"}
        return take_and_skip and (both_are_read or self.numbers == other.numbers)


def sides_of(pipeline: Examined) -> dict[SplitSide, Stage]:
    """Return the pipeline's possible sides of a split, each with the shuffle that undoes the split."""
    found = {}
    for stage in walk(pipeline.root):
        shuffle = _reshuffle_behind(stage) if stage.op in _SPLITTING else None
        if shuffle is not None and (side := _side(stage.owner)) is not None:
            found[side] = shuffle
    return found


def leaking_split(pipeline: Examined, earlier: Sequence[SplitSide] = ()) -> Iterator[Finding]:
    """Report a side whose other side exists, or is among those that the job has read `earlier`."""
    if not (sides := sides_of(pipeline)):
        return
    existing = list(filter(None, map(_side, live_objects.instances(tf.data.Dataset))))
    for side, shuffle in sides.items():
        other = next((other for other in earlier if side.complements(other, not side.is_a_peek)), None)
        if other := other or next((other for other in existing if side.complements(other, False)), None):
            names = " and ".join(f"{name}()" for name in sorted({side.name, other.name}, reverse=True))
            yield finding(
                "leaking-split",
                "wrong",
                line_that_made(shuffle) or pipeline.place_of(shuffle),
                f"{names} split a dataset that is shuffled anew in every epoch",
                "held-out examples are trained on, and their scores are too good",
                "Split before shuffling, or give the shuffle reshuffle_each_iteration=False and shuffle the "
                "training part again. Ask one of Keras's loaders for validation_split and subset instead.",
            )


def _side(dataset: tf.data.Dataset) -> SplitSide | None:
    if not any(name in type(dataset).__name__ for name in _SPLITTING) or not datasets.is_eager(dataset):
        return None
    parts = datasets.take_apart(dataset)
    if parts is None or parts.op not in _SPLITTING:
        return None
    numbers = tuple(map(int, parts.arguments.values()))
    return SplitSide(_SPLITTING[parts.op], numbers, datasets.unwrapped(parts.inputs[0]))


def _reshuffle_behind(stage: Stage) -> Stage | None:
    for source in stage.inputs:
        if is_reshuffle(source):
            return source
        if not is_cache(source) and (found := _reshuffle_behind(source)) is not None:
            return found
    return None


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
    is_batched = batch_size(plain)
    rows = [row for [target] in targets for row in (target.numpy() if is_batched else [target.numpy()])]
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
