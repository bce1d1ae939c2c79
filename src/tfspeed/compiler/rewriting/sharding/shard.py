"""Write one worker's pipeline: `head | map(own rows) | unbatch | map(work) | batch | map(work on rows)`.

An element has the worker's rows of the script's batch, the number of rows in that batch, and a *checksum* of
the head's whole element. Workers with equal checksums have divided the same batch among them.
"""

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.ir import Filter, Function, Kind, Stage, Value, edit
from tfspeed.compiler.ir.read import trace
from tfspeed.compiler.ir.stages import after, in_parallel, mapped, stacked_spec
from tfspeed.compiler.rewriting.sharding import draws
from tfspeed.compiler.rewriting.sharding.divide import Division
from tfspeed.internals.data import datasets

# Whoever opens such a name gets the same object.
_ADDRESS = "(gs|s3|https?)://.*"
_FILES_AT_ONCE = 16


def head_alone(division: Division, skipped: int) -> Stage:
    """Return a pipeline with an element for each of the script's batches, which does none of the work."""
    return _without_remainder(after(division.head, Kind.SKIP, count=skipped), division, division.columns)


def shard(division: Division, rank: int, workers: int, skipped: int = 0) -> Stage:
    """Return the pipeline of one worker, without its first batches if some are `skipped`."""
    head, columns, work = division.head, division.columns, division.on_example
    source = after(head, Kind.SKIP, count=skipped) if skipped else head
    # Where examples are batched again, each batch has as many. A shorter one repeats its last row.
    each = -(-division.size // workers)

    def span(total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # A worker that has no row of a short batch works on another's, since not every kernel takes none.
        start = total * rank // workers
        return start, tf.maximum(total * (rank + 1) // workers, start + 1)

    def own_rows(*parts: tf.Tensor) -> list[tf.Tensor]:
        contents = [_contents(parts[column]) for column in division.files] if workers > 1 else []
        (start, stop), of_batch = span(parts[columns]), [*parts[columns:], checksum([*parts, *contents])]
        if work is None:
            return [*(part[start:stop] for part in parts[:columns]), *of_batch]
        picked = tf.minimum(start + tf.range(each), parts[columns] - 1)
        repeated = (tf.broadcast_to(part, [each, *part.shape]) for part in of_batch)
        return [
            *(tf.ensure_shape(tf.gather(p, picked), [each, *p.shape[1:]]) for p in parts[:columns]),
            *repeated,
        ]

    result: Stage = in_parallel(mapped(source, trace(own_rows, datasets.flat_specs(head.spec)), None))
    if work is not None:
        result = _with_work(result, draws.reseeded(work, rank), each, division)
    count = len(work.results) if work is not None else columns

    def unpacked(*parts: tf.Tensor) -> list[tf.Tensor]:
        total, *drawn, digest = (part if work is None else part[0] for part in parts[count:])
        start, stop = span(total)
        return [*(part[: stop - start] for part in parts[:count]), total, *drawn, start, stop, digest]

    first = trace(unpacked, datasets.flat_specs(result.spec))
    ops, rows = edit.applied(division.on_rows, first.results[:-1])
    last = Function(first.arguments, (*first.ops, *ops), (*rows, first.results[count], first.results[-1]))
    return in_parallel(mapped(result, last, None))


def _with_work(batches: Stage, work: Function, size: int, division: Division) -> Stage:
    spec = tuple(tf.TensorSpec(part.shape[1:], part.dtype) for part in datasets.flat_specs(batches.spec))
    passed = tuple(Value(part.dtype, part.shape) for part in spec[len(work.arguments) :])
    function = replace(work, arguments=(*work.arguments, *passed), results=(*work.results, *passed))
    done = in_parallel(mapped(after(batches, Kind.UNBATCH, spec), function, None))

    def batched(rows: Stage) -> Stage:
        return after(rows, Kind.BATCH, stacked_spec(rows.spec, size), batch_size=size, drop_remainder=True)

    # A map next to its batch can be batched, but a remainder of varying shapes might not make a batch.
    if all(value.static for value in work.results):
        return _without_remainder(batched(done), division, len(work.results))
    return batched(_without_remainder(done, division, len(work.results)))


def _without_remainder(stage: Stage, division: Division, total: int) -> Stage:
    """Drop what belongs to a remainder. The part at the position `total` has its batch's number of rows."""
    if (size := division.full_size) is None:
        return stage
    is_full = trace(lambda *parts: [tf.reduce_all(parts[total] == size)], datasets.flat_specs(stage.spec))
    return Filter(op=Kind.FILTER.op, inputs=(stage,), spec=stage.spec, functions={"predicate": is_full})


def checksum(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Return 64 bits that change with any value in the parts."""
    digests = [tf.fingerprint(tf.reshape(part, [1, -1])) for part in parts]
    return tf.reshape(tf.bitcast(tf.fingerprint(tf.concat(digests, 1)), tf.int64), [])


def _contents(names: tf.Tensor) -> tf.Tensor:
    """Return a checksum of each file. One that is missing raises an error."""

    def of_file(name: tf.Tensor) -> tf.Tensor:
        is_everyones = tf.strings.regex_full_match(name, _ADDRESS)
        return checksum([tf.cond(is_everyones, lambda: name, lambda: tf.io.read_file(name))])

    spec = tf.TensorSpec([], tf.int64)
    return tf.map_fn(
        of_file, tf.reshape(names, [-1]), fn_output_signature=spec, parallel_iterations=_FILES_AT_ONCE
    )
