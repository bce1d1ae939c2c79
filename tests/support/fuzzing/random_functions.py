"""Map functions composed at random from the families of ops that have batching rules.

Most axes are as long as a batch of 3, so that a wrong axis keeps its shape, and every value that a
function computes is among its results.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from support.oracle import noise, whole

_LARGEST = 400  # elements of a value that later steps may use
_MOST_AXES = 5


@dataclass(frozen=True)
class Sample:
    body: Callable[..., tuple[tf.Tensor, ...]]  # builds the same ops each time that it is traced
    arrays: tuple[np.ndarray, ...]  # its arguments, one row for each example
    steps: tuple[str, ...]


def random_function(seed, steps=10, rows=7, draws=True, failing=False):
    """`draws` allows seeded stateful random ops, and `failing` indices that are out of range now and then."""
    choices = [step for step in STEPS if draws or step not in _DRAWING]
    chosen = random.Random(seed).choices(choices, k=steps)
    words = np.array(["a b", "Été", "", "one two three", "7", " x,y "], object)
    arrays = (
        noise(rows, 3, 3, seed=seed),
        np.abs(noise(rows, 3, 4, 3, seed=seed + 1)),
        noise(rows, seed=seed + 2),
        whole(9, rows, 3, seed=seed) - 2,
        whole(50, rows, seed=seed + 1, dtype="int64"),
        whole(256, rows, 3, 3, seed=seed + 2, dtype="uint8"),
        words[whole(len(words), rows, 3, seed=seed + 3)],
    )

    @tf.autograph.experimental.do_not_convert
    def body(*arguments):
        pool = Pool(random.Random(seed), failing, list(arguments), set())
        return tuple(pool.run(step) for step in chosen)

    return Sample(body, arrays, tuple(step.__name__ for step in chosen))


@dataclass
class Pool:
    """The values that a step can use.

    Batching may change the last bit of a rounded float. Only the others, the exact ones, are compared,
    sorted or made integers.
    """

    dice: random.Random
    failing: bool
    values: list[tf.Tensor]
    rounded: set[int]  # by id
    used_rounded: bool = False

    def run(self, step):
        self.used_rounded = False
        result = tf.convert_to_tensor(step(self))
        kept = result
        if result.dtype.is_floating and step in _ROUNDING:
            kept = tf.clip_by_value(result, -2, 2)  # so that errors do not grow from step to step
        if result.dtype.is_floating and (step in _ROUNDING or self.used_rounded):
            self.rounded.add(id(kept))
        if 0 < kept.shape.num_elements() <= _LARGEST and kept.shape.rank <= _MOST_AXES:
            self.values.append(kept)
        return result

    def any(self, fits=lambda dtype: True, rank=0, exact=False):
        """A value with at least `rank` axes; a recent one more often than not."""
        able = [v for v in self.values if fits(v.dtype) and not (exact and id(v) in self.rounded)]
        value = self.dice.choice(able[-2:] if self.maybe() else able)
        self.used_rounded |= id(value) in self.rounded
        while value.shape.rank < rank:
            value = tf.stack([value] * 3, self.dice.randint(0, value.shape.rank))
        return value

    def floats(self, rank=0, exact=False):
        return self.any(lambda dtype: dtype == tf.float32, rank, exact)

    def integers(self, rank=0):
        return self.any(lambda dtype: dtype.is_integer, rank)

    def numbers(self, rank=0, exact=False):
        return self.floats(rank, exact) if self.maybe() else self.integers(rank)

    def strings(self, rank=0):
        return self.any(lambda dtype: dtype == tf.string, rank)

    def shaped(self, shape, dtype=tf.float32, exact=False):
        """A value of this shape and type: of the example, or now and then a constant."""
        count = math.prod(shape)
        if dtype == tf.string:
            source = self.strings()
        elif self.maybe(0.25):
            return tf.cast(
                noise(*shape, seed=self.seed()) * (1 if dtype.is_floating else 3)
                + 3 * (not dtype.is_floating),
                dtype,
            )
        elif dtype == tf.bool:
            source = self.integers() % 2 == 0
        else:
            source = tf.cast(self.floats(exact=exact) if dtype.is_floating else self.integers(), dtype)
        places = (np.arange(count) + self.dice.randrange(3)) % source.shape.num_elements()
        return tf.reshape(tf.gather(tf.reshape(source, [-1]), places), shape)

    def beside(self, value, dtype=None, exact=False):
        """A value that broadcasts against this one, with fewer axes or with one more."""
        shape = [1 if self.maybe(0.3) else n for n in value.shape[self.dice.randint(0, value.shape.rank) :]]
        if len(shape) == value.shape.rank < _MOST_AXES and self.maybe(0.4):
            shape = [3, *shape]
        return self.shaped(shape, dtype or value.dtype, exact)

    def index(self, limit, shape=()):
        """Indices below `limit`."""
        extra = self.failing and self.maybe(0.3)
        return self.shaped(shape, self.pick(tf.int32, tf.int64)) % (limit + extra)

    def truth(self):
        return self.shaped([], exact=True) > 0.1 if self.maybe() else self.index(2) == 0

    def image(self, channels=3):
        return tf.abs(self.shaped([self.pick(3, 4), self.pick(3, 5), channels], exact=True))

    def axis(self, value, extra=0):
        rank = value.shape.rank + extra
        return self.dice.randrange(-rank, rank)

    def axes(self, value):
        chosen = self.dice.sample(range(value.shape.rank), self.dice.randint(0, value.shape.rank))
        return [axis - value.shape.rank * self.maybe() for axis in chosen]

    def pick(self, *options):
        return self.dice.choice(options)

    def maybe(self, chance=0.5):
        return self.dice.random() < chance

    def seed(self):
        return self.dice.randint(1, 1000)


def unary(pool):
    return pool.pick(tf.tanh, tf.sin, tf.exp, tf.sigmoid, tf.square, tf.nn.softplus, tf.nn.elu)(pool.floats())


def exact_unary(pool):
    return pool.pick(tf.abs, tf.negative, tf.floor, tf.sign, tf.round, tf.nn.relu)(
        pool.floats(exact=True) * 4
    )


def arithmetic(pool):
    x = pool.floats()
    operation = pool.pick(tf.add, tf.subtract, tf.multiply, tf.maximum, tf.math.squared_difference)
    return operation(*pool.dice.sample([x, pool.beside(x)], 2))


def integer_arithmetic(pool):
    x = pool.integers()
    if pool.maybe(0.4):
        return pool.pick(tf.math.floordiv, tf.math.floormod)(x, pool.beside(x) % 5 + (not pool.failing))
    operation = pool.pick(tf.add, tf.multiply, tf.minimum, tf.bitwise.bitwise_xor, tf.bitwise.bitwise_and)
    return operation(*pool.dice.sample([x, pool.beside(x)], 2))


def compare(pool):
    x = pool.numbers(exact=True)
    return pool.pick(tf.less, tf.equal, tf.greater_equal, tf.not_equal)(x, pool.beside(x, exact=True))


def select(pool):
    x = pool.any()
    other = pool.beside(x)
    return tf.where(pool.shaped(pool.pick(x, other).shape.as_list()[-1:], tf.bool), x, other)


def cast(pool):
    if pool.maybe():
        return tf.cast(pool.floats(exact=True) * 8, pool.pick(tf.int32, tf.int64, tf.bool, tf.float64))
    dtype = pool.pick(tf.int32, tf.int64, tf.uint8, tf.int16, tf.uint32, tf.float16, tf.float32, tf.bool)
    return tf.cast(pool.integers() % 5, dtype)


def reduce(pool):
    x = pool.numbers()
    operation = pool.pick(tf.reduce_sum, tf.reduce_max, tf.reduce_min, tf.reduce_mean)
    return operation(x, pool.pick(None, pool.axes(x), pool.axes(x)), keepdims=pool.maybe())


def normalize(pool):
    x = pool.floats(1)
    return pool.pick(tf.nn.softmax, tf.nn.log_softmax, tf.reduce_logsumexp)(x, pool.axis(x))


def scan(pool):
    x = pool.numbers(1)
    return tf.cumsum(x, pool.axis(x), exclusive=pool.maybe(), reverse=pool.maybe())


def order(pool):
    x = pool.floats(1, exact=True)
    if pool.maybe(0.2):
        return tf.searchsorted(tf.sort(x), pool.shaped([*x.shape[:-1], 2], exact=True))
    if pool.maybe(0.2):
        return pool.pick(*tf.math.top_k(x, min(2, x.shape[-1])))
    return pool.pick(tf.sort, tf.argsort, tf.argmax, tf.argmin)(x, axis=pool.axis(x))


def rearrange(pool):
    x = pool.any(rank=1)
    return pool.pick(
        lambda: tf.transpose(x, pool.dice.sample(range(x.shape.rank), x.shape.rank)),
        lambda: tf.reshape(x, pool.pick([-1], [-1, x.shape[0]], x.shape[::-1])),
        lambda: tf.expand_dims(x, pool.axis(x, 1)),
        lambda: tf.squeeze(x),
        lambda: tf.reverse(x, tf.constant(pool.axes(x), tf.int32)),
        lambda: tf.roll(x, pool.pick(2, pool.index(9) - 4), pool.axis(x)),
    )()


def grow(pool):
    x = pool.any(rank=1)
    return pool.pick(
        lambda: tf.tile(x, [pool.pick(1, 2) for _ in x.shape]),
        lambda: tf.repeat(x, 2, pool.axis(x)),
        lambda: tf.broadcast_to(x, [3, *(3 if n == 1 else n for n in x.shape)]),
        lambda: tf.fill([3, 2], pool.shaped([], x.dtype)),
        lambda: tf.stack([x, pool.shaped(x.shape, x.dtype)], pool.axis(x, 1)),
        lambda: tf.concat([pool.shaped(x.shape, x.dtype), x], pool.axis(x)),
    )()


def pad(pool):
    x = pool.shaped([3] * pool.pick(1, 2, 3), pool.pick(tf.float32, tf.int32, tf.uint8))
    paddings = [[pool.pick(0, 1, 2), pool.pick(0, 1)] for _ in x.shape]
    return tf.pad(x, paddings, pool.pick("CONSTANT", "REFLECT", "SYMMETRIC"), pool.pick(0, 1))


def take_apart(pool):
    x = pool.any(rank=1)
    axis = pool.axis(x)
    sizes = pool.pick(x.shape[axis], [1, -1])
    return pool.pick(*(tf.unstack(x, axis=axis) if pool.maybe() else tf.split(x, sizes, axis)))


def fixed_slice(pool):
    x = pool.any(rank=1)
    spans = (slice(None), slice(1, None), slice(None, None, -1), slice(None, -1), slice(None, None, 2), 0, -1)
    index = [pool.pick(*spans) for _ in range(pool.dice.randint(1, x.shape.rank))]
    for extra in (None, ...):
        if pool.maybe(0.3):
            index.insert(pool.dice.randint(0, len(index)), extra)
    return x[tuple(index)]


def moving_slice(pool):
    x = pool.any(rank=1) if pool.maybe(0.7) else tf.constant(noise(3, 4, 3))
    sizes = [pool.dice.randint(1, n) for n in x.shape]
    starts = [tf.cast(pool.index(n - size + 1), tf.int32) for n, size in zip(x.shape, sizes, strict=True)]
    if pool.maybe():
        return tf.slice(x, starts, sizes)
    index, shape = [], []
    for length, start, size in zip(x.shape, starts, sizes, strict=True):
        entry, kept = pool.pick(
            (start, []),
            (-1 - start, []),
            (slice(start, start + size), [size]),
            (slice(None, None, pool.pick(1, -1)), [length]),
        )
        index.append(entry)
        shape.extend(kept)
    return tf.ensure_shape(x[tuple(index)], shape)


def gather(pool):
    x = pool.any(rank=1) if pool.maybe(0.7) else tf.constant(noise(3, 3, 2))
    axis = pool.axis(x)
    leading = pool.dice.randint(0, axis % x.shape.rank)
    indices = pool.index(x.shape[axis], [*x.shape[:leading], *pool.pick([], [3], [2, 3])])
    return tf.gather(x, indices, axis=axis % x.shape.rank if leading else axis, batch_dims=leading)


def by_tuples(pool):
    x = pool.numbers(1)
    depth = pool.dice.randint(1, x.shape.rank)
    indices = tf.stack([tf.cast(pool.index(n, [3]), tf.int32) for n in x.shape[:depth]], -1)
    updates = pool.shaped([3, *x.shape[depth:]], x.dtype)
    return pool.pick(
        lambda: tf.gather_nd(x, pool.pick(indices, indices[0])),
        lambda: tf.tensor_scatter_nd_update(x, indices, updates),
        lambda: tf.tensor_scatter_nd_max(x, indices, updates),
        lambda: tf.scatter_nd(indices, updates, x.shape),
        lambda: tf.math.unsorted_segment_sum(x, pool.index(4, x.shape[:depth]) - 1, 3),
    )()


def one_hot(pool):
    indices = pool.index(4, pool.pick([], [3], [3, 3]))
    return tf.one_hot(indices, 3, axis=pool.pick(-1, 0), dtype=pool.pick(tf.float32, tf.int32))


def multiply(pool):
    x = pool.floats(2)
    *stack, rows, columns = x.shape
    return pool.pick(
        lambda: x @ pool.shaped([*pool.pick([], stack), columns, 3]),
        lambda: tf.matmul(pool.shaped([*pool.pick([], stack), rows, 3]), x, transpose_a=True),
        lambda: tf.matmul(x, x, transpose_b=True),
        lambda: tf.tensordot(x, pool.shaped([columns, 2]), 1),
        lambda: tf.einsum("...ab,b->...a", x, pool.shaped([columns])),
    )()


def branch(pool):
    """Each side runs a step of its own, which may be another branch."""
    dtype, shape = pool.pick(tf.float32, tf.int64, tf.string), pool.pick([], [3], [3, 3])

    def side():
        dice = random.Random(pool.seed())

        def run():
            inner = Pool(dice, pool.failing, list(pool.values), set(pool.rounded))
            inner.run(dice.choice([step for step in STEPS if step not in _DRAWING]))
            inner.values = inner.values[:7] + inner.values[-1:] * 3
            return inner.shaped(shape, dtype)

        return run

    if pool.maybe():
        return tf.cond(pool.truth(), side(), side())
    return tf.switch_case(tf.cast(pool.index(4), tf.int32), [side(), side(), side()])


def draw(pool):
    shape, seed = pool.pick([], [3], [3, 3]), pool.seed()
    return pool.pick(
        lambda: tf.random.uniform(shape, seed=seed),
        lambda: tf.random.uniform(shape, -2, 7, tf.int32, seed=seed),
        lambda: tf.random.uniform(shape, 0, tf.cast(pool.index(5), tf.int64) + 1, tf.int64, seed=seed),
        lambda: tf.image.random_crop(pool.image(), [2, 3, 3], seed=seed),
        lambda: tf.image.random_flip_left_right(pool.image(), seed=seed),
        lambda: tf.random.shuffle(pool.any(rank=1), seed=seed),
    )()


def draw_in_a_branch(pool):
    x, seed = pool.floats(), pool.seed()
    return tf.cond(pool.truth(), lambda: x + tf.random.normal(x.shape, seed=seed), lambda: x)


def stateless_draw(pool):
    shape, seed = pool.pick([], [3], [5]), pool.shaped([2], pool.pick(tf.int32, tf.int64))
    return pool.pick(
        lambda: tf.random.stateless_uniform(shape, seed),
        lambda: tf.random.stateless_uniform(shape, seed, -3, 9, pool.pick(tf.int32, tf.int64)),
        lambda: tf.random.split(seed, 3) % 100,
        lambda: tf.image.stateless_random_crop(pool.image(), [2, 2, 3], seed),
    )()


def resample(pool):
    image = pool.image(pool.pick(1, 3))
    method = pool.pick("bilinear", "nearest", "bicubic", "area", "lanczos3")
    return pool.pick(
        lambda: tf.image.resize(image, [3, 6], method, antialias=pool.maybe()),
        lambda: tf.image.crop_and_resize(image[None], pool.shaped([3, 4], exact=True), [0, 0, 0], [3, 2]),
        lambda: tf.image.rot90(image[:3, :3], tf.cast(pool.index(4), tf.int32)),
        lambda: tf.image.pad_to_bounding_box(image, tf.cast(pool.index(3), tf.int32), 1, 6, 6),
        lambda: tf.nn.conv2d(image[None], noise(2, 2, image.shape[2], 3), 1, "SAME"),
        lambda: tf.nn.depthwise_conv2d(image[None], pool.shaped([3, 3, image.shape[2], 2]), [1] * 4, "SAME"),
        lambda: tf.nn.max_pool2d(image[None], 2, 1, "VALID"),
    )()


def recolour(pool):
    adjust = pool.pick(
        tf.image.adjust_brightness, tf.image.adjust_contrast, tf.image.adjust_saturation, tf.image.adjust_hue
    )
    return adjust(pool.image(), tf.abs(pool.shaped([], exact=True)) % 1)


def spectrum(pool):
    wave = pool.shaped([*pool.pick([], [3]), 24])
    return pool.pick(
        lambda: tf.abs(tf.signal.stft(wave, 8, pool.pick(3, 4), pad_end=pool.maybe())),
        lambda: tf.signal.irfft(tf.signal.rfft(wave)),
        lambda: tf.signal.dct(wave, norm="ortho"),
    )()


def text(pool):
    x = pool.strings()
    return pool.pick(
        lambda: pool.pick(tf.strings.upper, tf.strings.strip, tf.strings.length)(x),
        lambda: tf.strings.join([x, pool.shaped(pool.pick([], x.shape), tf.string)], "-"),
        lambda: tf.strings.reduce_join(x, pool.axis(x) if x.shape.rank else None, separator=" "),
        lambda: tf.strings.regex_replace(x, "[aeiou]", "_"),
        lambda: tf.strings.to_hash_bucket_fast(x, 11),
        lambda: tf.strings.substr(x, 0, 2),
        lambda: tf.strings.to_number(tf.strings.as_string(pool.index(99, [3])), tf.int32),
        lambda: tf.strings.reduce_join(tf.strings.split(pool.shaped([], tf.string)), separator="+"),
    )()


_DRAWING = (draw, draw_in_a_branch)
_ROUNDING = (
    *(unary, arithmetic, reduce, normalize, scan, by_tuples, multiply),
    *(branch, draw_in_a_branch, resample, recolour, spectrum),
)
STEPS = (
    *_ROUNDING,
    *(exact_unary, integer_arithmetic, compare, select, cast, order, rearrange, grow, pad, take_apart),
    *(fixed_slice, moving_slice, gather, one_hot, draw, stateless_draw, text),
)
