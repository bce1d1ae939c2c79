"""Batch the draws of which each example wants another number, and shuffles."""

import math
from collections.abc import Callable

import tensorflow as tf

from tfspeed.compiler.ir import Effect, effect_of
from tfspeed.compiler.vectorize.call import Call, RaggedBatch, Result, unbatchable
from tfspeed.compiler.vectorize.ragged import layout
from tfspeed.compiler.vectorize.ragged.packed import loop_over_rows
from tfspeed.compiler.vectorize.random import draws, philox
from tfspeed.compiler.vectorize.random.philox import Distribution
from tfspeed.compiler.vectorize.random.philox_check import keyed_words_match, seeded_words_match

_LONGEST_SORTED = 512  # beyond this, sorting a row takes longer than a call of the kernel that shuffles it


def draw_rows(call: Call) -> Result:
    """Batch a stateful op that fills a row with independent numbers."""
    op, distribution = call.op, draws.STATEFUL[call.op.type]
    if not _computable(call, distribution):
        return loop_over_rows(call)
    lengths, inner = layout.requested(call, 0)
    counts = lengths * math.prod(inner)
    if effect_of(op) is Effect.SEEDED:
        if not keyed_words_match():
            return loop_over_rows(call)
        streams = philox.next_streams(op.attr("seed"), op.attr("seed2"), counts, call.size)
        return _numbers(call, distribution, lambda blocks: philox.keyed_words(streams, blocks))

    def at_once() -> tf.Tensor:
        shape = tf.stack([tf.reduce_sum(lengths), *inner])
        limits = [layout.repeated(call.stacked(i), counts) for i in range(1, len(op.inputs))]
        if limits and not all(map(call.is_shared, (1, 2))):
            return tf.reshape(draws.integers_between(*limits), shape)
        return call.emit(tf.cast(shape, op.inputs[0].dtype), *call.parameters())[0]

    return RaggedBatch(draws.unless_compared(at_once, lambda: _looped_values(call)), lengths)


def draw_rows_from_seeds(call: Call) -> Result:
    distribution = draws.FROM_SEED[call.op.type]
    if not (_computable(call, distribution) and draws.is_seed(call, 1) and seeded_words_match()):
        return loop_over_rows(call)
    return _numbers(call, distribution, lambda blocks: philox.seeded_words(call.stacked(1), blocks))


def _computable(call: Call, distribution: Distribution) -> bool:
    [result] = call.op.outputs
    if not layout.is_row(result) or 0 in result.shape:
        raise unbatchable("more than the first axis of its result differs from one example to the next")
    limits = call.operands[len(call.operands) - distribution.parameters :]
    return result.dtype in distribution.dtypes and all(limit.shape.rank == 0 for limit in limits)


def _numbers(call: Call, distribution: Distribution, words: Callable[[tf.Tensor], tf.Tensor]) -> RaggedBatch:
    (lengths, inner), dtype = layout.requested(call, 0), call.op.outputs[0].dtype
    counts, each = lengths * math.prod(inner), philox.BLOCK_BYTES // dtype.size
    blocks = (counts + each - 1) // each
    limits = range(len(call.operands) - distribution.parameters, len(call.operands))
    parameters = [layout.repeated(call.stacked(i), blocks)[:, None] for i in limits]
    numbers = tf.reshape(distribution.convert(words(blocks), dtype, *parameters), [-1])
    wanted = layout.slices(RaggedBatch(numbers, blocks * each), 0, counts).values
    return RaggedBatch(tf.reshape(wanted, [-1, *inner]), lengths)


def shuffle_rows(call: Call) -> Result:
    """Batch RandomShuffle. Sorting by random keys makes every order as likely as shuffling does."""
    length = call.operands[0].shape[0] if call.rank(0) else None
    if effect_of(call.op) is not Effect.RANDOM or not call.rank(0) or (length or 0) > _LONGEST_SORTED:
        return loop_over_rows(call)
    rows = layout.as_rows(call.operands[0], call.size)

    def at_once() -> tf.Tensor:
        keys = draws.large_integers(tf.shape(rows.values)[:1])
        padded = layout.to_dense(RaggedBatch(keys, rows.lengths), [-1], tf.constant(-1, tf.int64))
        order = tf.math.top_k(padded, tf.shape(padded)[1]).indices + layout.starts(rows.lengths)[:, None]
        return tf.gather(rows.values, layout.from_dense(order, rows.lengths).values)

    is_short = tf.reduce_max(rows.lengths) <= _LONGEST_SORTED
    return RaggedBatch(draws.unless_compared(at_once, lambda: _looped_values(call), is_short), rows.lengths)


def _looped_values(call: Call) -> tf.Tensor:
    [result] = loop_over_rows(call)
    if isinstance(result, RaggedBatch):
        return result.values
    length, *inner = call.result_shape()
    return tf.reshape(result, [call.size * length, *inner])


RULES = {"RandomShuffle": shuffle_rows}
ROW_RULES = {
    **RULES,
    **dict.fromkeys(draws.STATEFUL, draw_rows),
    **dict.fromkeys(draws.FROM_SEED, draw_rows_from_seeds),
}
