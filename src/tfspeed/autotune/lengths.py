"""Estimate how many elements a stage gives, without reading them all."""

import math
import statistics
from collections.abc import Sequence

import tensorflow as tf

from tfspeed.autotune.probe import Prober
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.ir import Kind, Stage, Trait, families, walk
from tfspeed.compiler.ir.stages import ENDLESS
from tfspeed.internals.data.datasets import PRACTICALLY_ENDLESS, file_names
from tfspeed.internals.data.outlines import most_elements, size_of

_FILES, _RECORDS, _SECONDS = 8, 64, 0.1


def estimated_length(stage: Stage, prober: Prober, once: bool = False) -> float | None:
    """Return about how many elements a stage gives, or None if nothing tells. A filter keeps them all.

    With `once`, what a repeat gives again is not counted.
    """
    if once and stage.has(Trait.REPEATS):
        return estimated_length(stage.source, prober, once)
    if stage.length >= ENDLESS and not (once and any(earlier.has(Trait.REPEATS) for earlier in walk(stage))):
        return math.inf if stage.length == ENDLESS else float(stage.length)
    if stage.kind is Kind.RANGE and stage.owner is not None:  # A rewrite's numbers hide their length.
        return most_elements(stage.owner)
    if stage.kind is Kind.TAKE and stage.number("count") >= 0:
        return min(float(stage.number("count")), estimated_length(stage.source, prober, once) or math.inf)
    if stage.op in families.RECORD_READERS:
        names = [name for held in file_names(stage.owner) for name in tf.reshape(held, [-1]).numpy()]
        each = _records_for_each(names[:_FILES], stage, prober)
        return None if each is None else len(names) * each
    lengths = [estimated_length(source, prober, once) for source in stage.inputs]
    known = [length for length in lengths if length is not None]
    if stage.kind is Kind.ZIP and once:
        # A branch that repeats comes round with the longest.
        ending = (length for length in known if length < PRACTICALLY_ENDLESS)
        return max(ending, default=None if None in lengths else math.inf)
    if stage.kind is Kind.ZIP:
        return min(known, default=None) if len(known) == len(lengths) or math.inf not in known else None
    if not known or len(known) < len(lengths):
        return None
    if "batch_size" in stage.arguments:
        return known[0] / stage.number("batch_size")
    match stage.kind:
        case Kind.REPEAT:
            return known[0] * stage.number("count")
        case Kind.SKIP:
            return max(known[0] - stage.number("count"), 0)
        case Kind.SHARD:
            return known[0] / stage.number("num_shards")
        case Kind.CONCATENATE:
            return sum(known)
        case Kind.DIRECTED_INTERLEAVE:
            return min(known[0], sum(known[1:]))
        case Kind.UNBATCH | Kind.REBATCH:
            return known[0] * (batch_size(stage.source) or 1) / (batch_size(stage) or 1)
        case Kind.FLAT_MAP if stage.source.kind is Kind.WINDOW:
            return known[0]
        case Kind.GROUP_BY_WINDOW:
            return known[0] / _examples_in_a_group(stage)
        case kind if stage.has(Trait.FLATTENS) or kind is Kind.LEGACY_PARALLEL_INTERLEAVE:
            each = _records_in_a_file(stage, prober)
            return None if each is None else known[0] * each
    return known[0]


def _examples_in_a_group(stage: Stage) -> float:
    # Groups that are batched, as buckets are, have the size that their function picks from.
    batches = any("Batch" in op.type for op in stage.functions["reduce_func"].ops)
    sizing = stage.functions["window_size_func"]
    tables = (op.inputs[0] for op in sizing.ops if op.type in ("StridedSlice", "Identity"))
    sizes = next((value.constant for value in (*tables, *sizing.results) if value.constant is not None), None)
    return max(float(sizes.mean()), 1.0) if batches and sizes is not None and sizes.size else 1.0


def _records_in_a_file(stage: Stage, prober: Prober) -> float | None:
    reads_files = any(op.type in families.RECORD_READERS for op in stage.functions["f"].all_ops())
    if not reads_files or any(map(barriers.cannot_probe, walk(stage))):
        return None
    names = [
        part.numpy()
        for element in prober.sample(stage.source, _FILES, _SECONDS)
        for part in [part for part in element if part.dtype == tf.string and part.shape.rank == 0][:1]
    ]
    return _records_for_each(names, stage, prober)


def _records_for_each(names: Sequence[bytes], stage: Stage, prober: Prober) -> float | None:
    """Estimate the records in a file from a few sizes. It is too low for compressed files."""
    records = prober.sample(stage, _RECORDS, _SECONDS)
    try:
        sizes = [tf.io.gfile.stat(name).length for name in names]
    except tf.errors.OpError:
        return None
    if not sizes or not records:
        return None
    return statistics.fmean(sizes) / (statistics.fmean(sum(map(size_of, record)) for record in records) + 1)
