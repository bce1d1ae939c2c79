"""Float arithmetic composed at random, and the odd numbers to give it."""

import contextlib
import random

import numpy as np
import tensorflow as tf

SHAPES = ((), (3,), (16,), (3, 3), (2, 4, 3))
CONSTANTS = (0.0, 1.0, 1.0, -1.0, 0.5, 2.0, 3.0, 255.0, 0.1, 1 / 255, 10.0, 1e-8, 1e6)


def odd_numbers(dtype):
    """Zeros, the type's extremes, NaN, infinity, ties and exact powers."""
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        numbers = [0, 1, 2, 10, 100, 127, limits.max, limits.max - 1, limits.min, limits.min + 1]
        return np.array(numbers + [-1] * (limits.min < 0), dtype)
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny / 2, limits.tiny, limits.eps, limits.max, np.inf]
    sizes += [0.5, 1, 1.5, 2, 2.5, 8, 88.5, 100, 255, 256, 1e3, 1e4]
    sizes += [1e6, 1e9, 2**31, 1e20] * (limits.bits > 16)
    return np.array([np.nan, *sizes, *(-np.array(sizes, "float64"))], dtype)


def late_oddities(dice, rows, shape, dtype):
    """Ordinary examples, and after them flat ones, ones with an odd number and ones of odd numbers alone."""
    numbers = np.random.default_rng(dice.randrange(1 << 30))
    if np.issubdtype(dtype, np.integer):
        data = numbers.integers(0, 250 if dtype == "uint8" else 100, (rows, *shape)).astype(dtype)
    else:
        data = (numbers.uniform(dice.choice([-1, 0]), 1, (rows, *shape)) * dice.choice([1, 1, 255])).astype(
            dtype
        )
    odd = odd_numbers(dtype)
    if dice.random() < 0.4 and not np.issubdtype(dtype, np.integer):
        # Data of a narrow range lets the analysis allow more.
        odd = odd[abs(odd) <= dice.choice([1, 256])]
        odd = odd[~np.signbit(odd)] if dice.random() < 0.5 else odd
    for row in data.reshape(rows, -1)[rows // 3 :]:
        kind = dice.randrange(4)
        if kind == 0:
            row[:] = row[0]
        elif kind == 1:
            row[:] = numbers.choice(odd)
        elif kind == 2:
            row[numbers.integers(row.size)] = numbers.choice(odd)
        else:
            row[:] = numbers.choice(odd, row.size)
    return data


def arithmetic(seed, steps, endings=True):
    """A function of some floats, which builds the same ops each time. `endings` may make integers of them."""

    @tf.autograph.experimental.do_not_convert
    def body(*arguments):
        dice = random.Random(seed)
        pool = _Pool(dice, list(arguments))
        for _ in range(steps):
            pool.values.append(tf.convert_to_tensor(dice.choice(_STEPS)(pool)))
        results = [pool.values[-1], *dice.sample(pool.values[-3:], dice.choice([0, 0, 1]))]
        return tuple(dice.choice(_ENDINGS)(result) if endings else result for result in results)

    return body


class _Pool:
    def __init__(self, dice, values):
        self.dice, self.values = dice, values

    def pick(self, *options):
        return self.dice.choice(options)

    def last(self):
        return self.values[-1] if self.dice.random() < 0.75 else self.dice.choice(self.values)

    def constant(self, like):
        number = self.dice.choice(CONSTANTS)
        if like.shape.rank and like.shape[-1] and self.dice.random() < 0.15:
            return tf.constant(np.linspace(number, number + 1, like.shape[-1]), like.dtype)
        # One from outside the function is an argument to Grappler.
        with tf.init_scope() if self.dice.random() < 0.15 else contextlib.nullcontext():
            return tf.constant(number, like.dtype)

    def beside(self, x):
        fitting = [v for v in self.values if v.shape.rank == 0 or v.shape == x.shape[-v.shape.rank :]]
        return self.constant(x) if self.dice.random() < 0.5 else self.dice.choice(fitting or [x])

    def vector(self):
        x = self.last()
        return x if x.shape.rank else tf.stack([x, self.beside(x), x])


def _binary(pool):
    x = pool.last()
    operation = pool.pick(tf.add, tf.add, tf.subtract, tf.multiply, tf.multiply, tf.truediv, tf.truediv)
    return operation(*pool.dice.sample([x, pool.beside(x)], 2))


def _chain(pool):
    x, operation = pool.last(), pool.pick(tf.add, tf.multiply)
    return operation(operation(x, pool.beside(x)), pool.beside(x))


def _other_binary(pool):
    x, math = pool.last(), tf.math
    operation = pool.pick(
        *(tf.maximum, tf.minimum) * 2,
        *(tf.pow, tf.pow, math.squared_difference, math.divide_no_nan, math.floormod, math.atan2, math.xlogy),
    )
    return operation(x, pool.beside(x))


def _unary(pool):
    math = tf.math
    return pool.pick(
        *(tf.sqrt, math.log, tf.exp, tf.abs, tf.tanh, tf.nn.relu) * 2,
        *(math.log1p, math.expm1, math.rsqrt, math.reciprocal, tf.square, tf.negative, tf.sigmoid, tf.sign),
        *(tf.sin, tf.cos, tf.tan, tf.asin, tf.acos, tf.atan, tf.sinh, tf.cosh, tf.atanh, math.erf, math.erfc),
        *(tf.floor, tf.round, tf.nn.relu6, tf.nn.softplus, tf.nn.elu, tf.nn.leaky_relu, tf.nn.softsign),
    )(pool.last())


def _idiom(pool):
    x = pool.last()
    y = pool.beside(x)
    return pool.pick(
        lambda: tf.math.log(1 + x),
        lambda: tf.exp(x) - 1,
        lambda: y / tf.sqrt(x),
        lambda: x * y + pool.beside(x) * y,
        lambda: tf.square(x - y),
        lambda: tf.clip_by_value(x, 0, pool.pick(1, 255)),
        lambda: tf.where(~(x < y), x, pool.constant(x)),
        lambda: tf.where(tf.math.is_finite(x), x, pool.constant(x)),
        lambda: tf.add_n([x, *(tf.broadcast_to(pool.beside(x), tf.shape(x)) for _ in range(2))]),
        lambda: pool.pick(tf.nn.silu, tf.nn.gelu, lambda z: z * tf.sigmoid(z))(x),
        lambda: tf.cast(tf.cast(x, pool.pick(tf.float16, tf.float64)) * 3, x.dtype),
        lambda: tf.function(lambda z: z * 0.1, autograph=False)(x) * 10,
    )()


def _reduction(pool):
    x = pool.vector()
    reduce = pool.pick(tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.math.reduce_std)
    reduced = reduce(x, pool.pick(None, None, 0, -1), keepdims=True)
    return pool.pick(lambda: reduced, lambda: x - reduced, lambda: x / (reduced + 1e-8))()


def _along_an_axis(pool):
    x = pool.vector()
    weights = np.linspace(pool.pick(-1, 0), 1, (x.shape[-1] or 0) * 3).reshape(-1, 3)
    return pool.pick(
        lambda: tf.nn.softmax(x),
        lambda: tf.nn.log_softmax(x),
        lambda: tf.math.log(tf.nn.softmax(x)),
        lambda: tf.cumsum(x, pool.pick(0, -1)),
        lambda: tf.math.l2_normalize(x),
        lambda: tf.reduce_prod(x, -1),
        lambda: tf.tensordot(x, tf.constant(weights, x.dtype), 1),
    )()


def _move(pool):
    x = pool.vector()
    return pool.pick(
        lambda: x[0],
        lambda: x[1:] if (x.shape[0] or 0) > 1 else x,
        lambda: tf.reverse(x, [0]),
        lambda: tf.transpose(x),
        lambda: tf.reshape(tf.reshape(x, [-1]), tf.shape(x)),
        lambda: tf.concat([tf.exp(x), tf.exp(x / 2)], 0),
        lambda: tf.stack([x, x * 3])[1],
    )()


def _branch(pool):
    x, seed = pool.last(), pool.dice.random()
    outer = tf.constant(pool.pick(1.0, 2.0, 3.0), x.dtype)

    def side(number):
        inner = _Pool(random.Random(seed + number), [x])
        uses_outer = inner.pick(lambda _: x**outer, lambda _: tf.math.log(x + outer), lambda _: x + outer)
        return lambda: inner.pick(_chain, _unary, _idiom, uses_outer)(inner)

    settled = pool.dice.random() < 0.25
    return tf.cond(tf.constant(True) if settled else tf.reduce_max(x) > 0.6, side(0), side(1))


_STEPS = (*[_binary] * 5, *[_unary] * 3, _chain, _chain, _other_binary, _idiom, _idiom, _reduction)
_STEPS += (_along_an_axis, _move, _branch)
_ENDINGS = (
    *[tf.identity] * 6,
    lambda x: tf.cast(x, tf.int32),
    lambda x: tf.cast(x * 255, tf.uint8),
    lambda x: tf.saturate_cast(x * 255, tf.uint8),
    lambda x: x > 0,
    lambda x: x >= 1,
    lambda x: tf.argmax(tf.reshape(x, [-1])),
    lambda x: tf.bitcast(tf.where(tf.math.is_nan(x), tf.zeros_like(x), x), f"int{x.dtype.size * 8}"),
)
