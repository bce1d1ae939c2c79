"""Make a function's ordered draws apart from its costly work, which can then be done for any examples alone.

A seeded op's numbers depend on how many calls came before. So every worker makes those calls for every
example, *early*, and hands the numbers on with the example. Of a large draw it hands on only the place in the
stream.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import tensorflow as tf

from tfspeed.compiler.analysis.caching.region import is_costly
from tfspeed.compiler.ir import Effect, Function, Op, Value, edit, effect_of, families
from tfspeed.compiler.ir.effects import DRAWS_IN_ORDER
from tfspeed.compiler.ir.ops import NEXT_SEED
from tfspeed.compiler.vectorize.random.philox import next_streams
from tfspeed.compiler.vectorize.random.philox_check import keyed_words_match

_LARGE_BYTES = 16 << 10
_SMALL_BYTES = 1 << 10
# Each of these gives the numbers of its stateful twin, from a place in that twin's stream.
_KEYED = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_RANK_STEP = 0x9E3779B9  # far from the small steps between a script's own seeds


def is_heavy(op: Op) -> bool:
    """Return whether the op does the kind of work that no two workers should both do."""
    if op.cache:
        return True
    values = [value for value in (*op.inputs, *op.outputs) if not value.given]
    pictures = any(not value.static and value.shape.rank not in (0, 1) for value in values)
    return is_costly(op) and (pictures or any((value.nbytes or 0) >= _LARGE_BYTES for value in values))


def draws_in_order(op: Op) -> bool:
    return bool(effect_of(op) & DRAWS_IN_ORDER)


def with_free_draws(function: Function, left: Collection[Op] = ()) -> Function:
    """Return the function with its ordered draws needing as little as they can. Those in `left` stay."""
    ops: list[Op] = []
    for op in function.ops:
        is_seeded = op.type in _KEYED and effect_of(op) is Effect.SEEDED and op not in left
        ops += _from_its_stream(op) if is_seeded and not _is_small_and_given(op) else [op]
    return replace(function, ops=tuple(ops))


def _is_small_and_given(draw: Op) -> bool:
    return all(value.given for value in draw.inputs) and is_small(draw)


def is_small(op: Op) -> bool:
    return all(value.static and (value.nbytes or 0) <= _SMALL_BYTES for value in op.outputs)


def _from_its_stream(draw: Op) -> list[Op]:
    def place(sizes: tf.Tensor) -> Sequence[tf.Tensor]:
        numbers = tf.reduce_prod(tf.cast(sizes, tf.int64))
        stream = tf.reshape(next_streams(draw.attr("seed"), draw.attr("seed2"), numbers, tf.constant(1)), [3])
        return stream[:1], stream[1:]

    if not keyed_words_match():
        return [draw]
    ops, key_and_counter = edit.spliced(place, draw.inputs[:1])
    return [*ops, _keyed(draw, key_and_counter)]


def _keyed(draw: Op, key_and_counter: Sequence[Value]) -> Op:
    shape, *limits = draw.inputs
    operands = (shape, *key_and_counter, Value.of(tf.random.Algorithm.PHILOX.value, tf.int32), *limits)
    keyed = replace(draw, type=_KEYED[draw.type], inputs=operands, attrs={})
    return keyed.with_attrs(dtype=draw.outputs[0].dtype, Tshape=shape.dtype)


def with_common_draws(function: Function, seed: tf.Tensor) -> Function:
    """Let the unseeded draws come from a seed variable, so that all workers make the same ones."""

    def key(state: tf.Tensor) -> Sequence[tf.Tensor]:
        return list(tf.raw_ops.StatelessRandomGetKeyCounter(seed=state))

    draws = [op for op in function.ops if op.type in _KEYED and effect_of(op) is Effect.RANDOM]
    if not draws:
        return function
    state = Value(tf.int64, tf.TensorShape([2]))
    variable = Value(seed.dtype, seed.shape, captured=seed)
    ops = [Op(NEXT_SEED, (variable, Value.of([0, 1], tf.int64)), (state,))]
    for op in function.ops:
        if op in draws:
            offset = [draws.index(op), 0]
            keying, key_and_counter = edit.spliced(lambda first, at=offset: key(first + at), [state])
            ops += [*keying, _keyed(op, key_and_counter)]
        else:
            ops.append(op)
    return replace(function, ops=tuple(ops))


def needed_for(function: Function, roots: Iterable[Op] = (), values: Iterable[Value] = ()) -> list[Op]:
    """Return the ops that these need, without the checks that they wait for, which can be made later."""
    ordered = {op.done for op in function.ops if draws_in_order(op)}
    freed = {op: replace(op, after=op.after & ordered) for op in function.ops}
    needed = edit.ancestry(list(freed.values()), (freed[op] for op in roots), values)
    return [op for op in function.ops if freed[op] in needed]


def can_be_early(op: Op) -> bool:
    """Return whether the op is light, and gives the same on every worker."""
    return not (op.bodies or is_heavy(op) or effect_of(op) & (~DRAWS_IN_ORDER))


def can_be_reseeded(op: Op) -> bool:
    """Return whether `reseeded` reaches all its seeded draws. A rewrite may have made constants of seeds."""
    inner = (each for each in Function((), (op,), ()).all_ops() if not each.bodies)
    return all(each.type in families.DRAWS for each in inner if draws_in_order(each))


def reseeded(function: Function, rank: int) -> Function:
    """Return the function with streams of this worker's own. Ops that had one seed still have."""

    def with_own_stream(op: Op) -> Op:
        if op.type not in families.DRAWS or effect_of(op) is not Effect.SEEDED:
            return op
        return op.with_attrs(seed2=(op.attr("seed2") + rank * _RANK_STEP) % (1 << 62))

    return edit.with_each_op(function, with_own_stream) if rank else function
