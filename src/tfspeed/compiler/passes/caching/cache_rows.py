"""Encode a table's rows once: `numbers | batch | map(gather; f)` becomes `numbers | batch | map(cached)`.

This is for look-ups, hashes and crosses behind a shuffled batch, as a `FeatureSpace` has them. The cache goes
by the row's number, and is filled by the function as written, a batch at a time.
"""

from collections.abc import Sequence

import tensorflow as tf

from tfspeed.compiler.analysis.caching.recurrence import reads_of_each
from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.analysis.numerics.kernels import same_in_a_batch
from tfspeed.compiler.analysis.numerics.precision import ranges_in
from tfspeed.compiler.ir import Batch, Function, Stage, Trait, Value, edit, function_effect
from tfspeed.compiler.ir.ops import ENTRY_OVERHEAD, CacheCall, CacheSpec, cache_op
from tfspeed.compiler.ir.stages import ENDLESS, with_function
from tfspeed.compiler.rewriting import runs
from tfspeed.compiler.rewriting.proposal import Proposals, Rewrite
from tfspeed.compiler.rewriting.rowwise import ENCODERS, of_one_example
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal
from tfspeed.report import units

# What an op costs for a batch, what an encoder adds for each row, and what a look-up in the cache costs.
_OP_SECONDS, _ROW_SECONDS, _LOOK_UP_OPS = 4e-6, 2e-7, 50
_LEAST_READS, _SHARE_OF_FREE = 4, 0.5


def cache_rows(stage: Stage, facts: Facts) -> Proposals:
    if not facts.access.cache or not (maps := runs.maps_up_to(stage)):
        return
    # Only the user's own maps: what has been batched here has been weighed for a cache before.
    if type(batch := maps[0].source) is not Batch or any(member.owner is None for member in maps):
        return
    source = batch.source
    while source.has(Trait.PASSABLE):
        source = source.source
    if source.inputs or not (numbers := datasets.range_of(source.owner)):
        return
    function = runs.run_of(maps).function
    encoders = sum(op.type in ENCODERS for op in function.ops)
    seconds = len(function.ops) * _OP_SECONDS + encoders * batch.size * _ROW_SECONDS
    if (
        not encoders
        or function_effect(function)
        or seconds < _LOOK_UP_OPS * _OP_SECONDS + batch.size * _ROW_SECONDS
    ):
        return
    length = int(batch.source.owner.cardinality()) if batch.source.owner is not None else ENDLESS - 1
    if (reads := reads_of_each(stage, facts, len(numbers))) < _LEAST_READS or length < ENDLESS:
        return
    sizes = {batch.size, max(length, 0) % batch.size} - {0, 1}
    if (body := of_one_example(function, [tf.TensorShape([])], sizes, with_encoders=True)) is None:
        return
    ranges = ranges_in(body, batch)
    if not all(same_in_a_batch(op, ranges) for op in body.ops):
        yield Refusal("rounding", "a row could round another way at another place in a batch", stage.place)
        return

    size = sum(value.nbytes or 0 for value in body.results)
    cache = CacheSpec(
        body=body,
        room=(len(numbers) + batch.size) * (size + ENTRY_OVERHEAD),
        on_disk=None,
        examples=len(numbers),
        example_bytes=size,
        example_seconds=seconds / batch.size,
        hit_rate=1 - 1 / reads,
        has_large_files=False,
        file_settle_seconds=facts.target.file_settle_seconds,
    )
    free = max(facts.target.free_with_idle_bytes - facts.bytes_for_new_caches(), 0) * _SHARE_OF_FREE
    if cache.row_bytes is None:
        return
    if cache.room > free:
        # A batch with one row missing costs as much as it did.
        yield Refusal("memory", f"it needs {units.size(cache.room)}, which is not free", stage.place)
        return
    rows = tuple(Value(value.dtype, value.shape) for value in function.arguments)
    results = tuple(Value(value.dtype, value.shape) for value in function.results)
    look_up = cache_op(CacheCall(cache, True, _on_full_batches(function, batch.size)), rows, results)
    new = with_function(stage, batch, Function(rows, (look_up,), results))
    yield Rewrite(new, f"each row is encoded once, and kept: {units.size(cache.room)} in memory", stage.place)


def _on_full_batches(function: Function, size: int) -> Function:
    """Return the function for any number of rows. It is shown to treat each on its own only at its size."""

    def filled(numbers: tf.Tensor) -> list[tf.Tensor]:
        count = tf.size(numbers)
        return [count, tf.gather(numbers, tf.minimum(tf.range(size), count - 1))]

    def cut(count: tf.Tensor, *parts: tf.Tensor) -> Sequence[tf.Tensor]:
        return [part[:count] for part in parts]

    wanted = Value(function.arguments[0].dtype, tf.TensorShape([None]))
    before, (count, numbers) = edit.spliced(filled, [wanted])
    ops, batches = edit.applied(function, [numbers])
    after, results = edit.spliced(cut, [count, *batches])
    return Function((wanted,), (*before, *ops, *after), results)
