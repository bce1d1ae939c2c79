"""Batch random ops. Each example gets a draw of its own, and from a seed the very draw that it got before."""

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from tfspeed.compiler.backend.emit import emit
from tfspeed.compiler.ir import Effect, Op, Value, effect_of, families
from tfspeed.compiler.ir.ops import BULK, NEXT_SEED
from tfspeed.compiler.vectorize.call import Call, Result, each_reshaped, loop_over_examples
from tfspeed.compiler.vectorize.prepare.seeds import PHILOX_ON_A_CPU
from tfspeed.compiler.vectorize.random import philox
from tfspeed.compiler.vectorize.random.philox import Distribution, next_streams
from tfspeed.compiler.vectorize.random.philox_check import keyed_words_match, seeded_words_match
from tfspeed.compiler.vectorize.rules.elementwise import broadcast_operand
from tfspeed.internals.graph import graphs

SWITCH = "PlaceholderWithDefault"  # hands on a constant, and is not folded
# The kernel makes a block faster than we do, so past this many for each example a loop wins.
_MOST_BLOCKS = 64

STATEFUL = {
    "RandomUniform": philox.UNIFORM,
    "RandomUniformInt": philox.INTEGERS,
    "RandomStandardNormal": philox.NORMAL,
}
# These take a seed. Each has a V2 form, which takes a key, a counter and an algorithm in its place.
FROM_SEED = {
    "StatelessRandomUniform": philox.UNIFORM,
    "StatelessRandomUniformInt": philox.INTEGERS,
    "StatelessRandomUniformFullInt": philox.FULL_INTEGERS,
    "StatelessRandomNormal": philox.NORMAL,
}
_OTHER_STATELESS = families.names(
    "StatelessRandomGetKeyCounterAlg StatelessTruncatedNormal StatelessTruncatedNormalV2 "
    "StatelessMultinomial StatelessParameterizedTruncatedNormal StatelessRandomBinomial "
    "StatelessRandomGammaV2 StatelessRandomGammaV3 StatelessRandomPoisson StatelessShuffle "
    "StatelessSampleDistortedBoundingBox"
)


def draw_for_each_example(call: Call) -> Result:
    """Batch a stateful op that fills a shape with independent numbers."""
    op = call.op
    if effect_of(op) is Effect.SEEDED:
        # One larger draw would take other numbers from the stream.
        if op.type not in STATEFUL or not _computable(call, STATEFUL[op.type]) or not keyed_words_match():
            return loop_over_examples(call)
        streams = next_streams(op.attr("seed"), op.attr("seed2"), math.prod(call.result_shape()), call.size)
        return _numbers(call, STATEFUL[op.type], functools.partial(philox.keyed_words, streams))
    if not all(map(call.is_shared, range(len(call.operands)))):
        if op.type != "RandomUniformInt" or call.known(0) is None or call.rank(1) or call.rank(2):
            return loop_over_examples(call)
        limits = [
            broadcast_operand(call, i, call.result_shape()) for i in (1, 2) if 0 not in call.result_shape()
        ]
        if not limits:
            return loop_over_examples(call)
        return unless_compared(lambda: integers_between(*limits), lambda: loop_over_examples(call)[0])
    shape = tf.cast(tf.stack([call.size, *call.constant(0).tolist()]), op.inputs[0].dtype)
    return call.emit(shape, *call.parameters(), **{BULK: True})


def unless_compared(
    at_once: Callable[[], tf.Tensor], in_turn: Callable[[], tf.Tensor], is_faster: tf.Tensor | None = None
) -> tf.Tensor:
    """Choose between two forms of an unseeded draw. Only `in_turn` can be given the original's stream.

    A probe for comparing turns the marked switch off.
    """
    switch = Op(SWITCH, (), (Value(tf.bool, tf.TensorShape([])),))
    [usual] = emit(switch.with_attrs(dtype=tf.bool, shape=[], **{BULK: True}), [tf.constant(True)])[1]
    usual = usual if is_faster is None else usual & is_faster
    return graphs.rare_branch(usual, lambda: [at_once()], lambda: [in_turn()])[0]


def large_integers(shape: tf.Tensor) -> tf.Tensor:
    """Draw from all the int64 that are not negative, with no seed."""
    low, high = (tf.constant(limit, tf.int64) for limit in (0, tf.int64.max))
    return tf.raw_ops.RandomUniformInt(shape=shape, minval=low, maxval=high)


def integers_between(low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    """Draw one integer for each pair of limits, with no seed."""
    numbers = tf.reshape(low, [-1, 1]), tf.reshape(high, [-1, 1])
    # Each number takes one word for every four of its bytes.
    shape = tf.stack([tf.size(low), low.dtype.size // 4])
    words = tf.cast(tf.bitwise.bitwise_and(large_integers(shape), 2**32 - 1), tf.uint32)
    return tf.reshape(philox.INTEGERS.convert(words, low.dtype, *numbers), tf.shape(low))


def draw_from_each_seed(call: Call) -> Result:
    distribution = FROM_SEED[call.op.type]
    if not (_computable(call, distribution) and is_seed(call, 1) and seeded_words_match()):
        return loop_over_examples(call)
    return _numbers(call, distribution, functools.partial(philox.seeded_words, call.stacked(1)))


def draw_from_each_key(call: Call) -> Result:
    distribution = FROM_SEED[call.op.type.removesuffix("V2")]
    shapes = (call.operands[1].shape, call.operands[2].shape)
    usual = call.known(3) in PHILOX_ON_A_CPU and shapes == ([1], [2])
    if not (usual and _computable(call, distribution) and keyed_words_match()):
        return loop_over_examples(call)
    streams = tf.concat([call.stacked(1), call.stacked(2)], axis=1)
    return _numbers(call, distribution, functools.partial(philox.keyed_words, streams))


def key_from_each_seed(call: Call) -> Result:
    if not (is_seed(call, 0) and keyed_words_match()):
        return loop_over_examples(call)
    return philox.key_and_counter(call.stacked(0))


def is_seed(call: Call, index: int) -> bool:
    return call.op.inputs[index].dtype in (tf.int32, tf.int64) and call.operands[index].shape == [2]


def _parameters(call: Call, distribution: Distribution) -> range:
    return range(len(call.operands) - distribution.parameters, len(call.operands))


def _computable(call: Call, distribution: Distribution) -> bool:
    shape, dtype = call.known(0), call.op.outputs[0].dtype
    return (
        shape is not None
        and shape.tolist() == call.result_shape()
        and dtype in distribution.dtypes
        and 0 < distribution.blocks(math.prod(shape.tolist()), dtype) <= _MOST_BLOCKS
        and all(call.operands[i].shape.rank == 0 for i in _parameters(call, distribution))
    )


def _numbers(call: Call, distribution: Distribution, words: Callable[[int], tf.Tensor]) -> tf.Tensor:
    shape, dtype = call.result_shape(), call.op.outputs[0].dtype
    count = math.prod(shape)
    parameters = [call.aligned(i, 1) for i in _parameters(call, distribution)]
    numbers = distribution.convert(words(distribution.blocks(count, dtype)), dtype, *parameters)
    return each_reshaped(numbers[:, :count], shape)


def count_seeds(call: Call) -> Result:
    """Advance a Keras seed variable for the whole batch: the n-th example finds it n steps further on."""
    step = call.shared(1)
    [first] = call.emit(call.shared(0), step * tf.cast(call.size, step.dtype))
    return first + tf.range(call.size, dtype=step.dtype)[:, tf.newaxis] * step


RULES = {
    **dict.fromkeys(families.DRAWS | _OTHER_STATELESS, loop_over_examples),
    **dict.fromkeys((*STATEFUL, "TruncatedNormal"), draw_for_each_example),
    **dict.fromkeys(FROM_SEED, draw_from_each_seed),
    **{f"{name}V2": draw_from_each_key for name in FROM_SEED},
    "StatelessRandomGetKeyCounter": key_from_each_seed,
    NEXT_SEED: count_seeds,
}
