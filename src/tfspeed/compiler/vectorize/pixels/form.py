"""Compile a form of an op with XLA for one shape, check it against the kernel, and run it on any count.

A form makes the kernel's own sums and products in the kernel's order. How a kernel rounds depends on the
build of TensorFlow and on the processor, so each form must first give its bits in this process.
"""

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.compiler.analysis.numerics.ranges import limits
from tfspeed.compiler.ir import Op
from tfspeed.internals.graph import graphs

# A call into XLA takes as long as a kernel does for a few thousand pixels. A chunk stays in the cache.
_CHUNK_PIXELS, _SHORTEST_ROW, _LONGEST_ROW = 1 << 16, 1 << 8, 1 << 22
_ODD_NUMBERS = (1e-40, 0.0, -0.0, 1.0, -1.0, 0.5, 255.0, 2e-38, 1e-30, 3e38, -3e38, np.inf, -np.inf, np.nan)

# Keeps a product from being fused with a sum, and constants from being regrouped.
Rounded = Callable[[tf.Tensor], tf.Tensor]
Compiled = Callable[..., list[tf.Tensor]]


@dataclass(frozen=True)
class Use:
    """Describes an op where it stands, for the function that writes its form."""

    op: Op
    otherwise: Callable[
        [], Sequence[tf.Tensor]
    ]  # writes the op itself, for operands that a form does not cover
    batch: int | None = None  # what an unknown first axis is likely to be


class Form(abc.ABC):
    """Describes another way to compute an op, for operands of fixed shapes. Equal forms are compiled once."""

    @abc.abstractmethod
    def compute(self, rounded: Rounded, *operands: tf.Tensor) -> list[tf.Tensor]:
        """Return the result. If it holds only for some operands, a flag follows that says whether it does."""

    @abc.abstractmethod
    def kernel(self, *operands: tf.Tensor) -> tf.Tensor:
        """Return the result of the op itself."""

    @abc.abstractmethod
    def samples(self, rng: np.random.Generator) -> Iterator[Sequence[Any]]:
        """Yield operands on which any other rounding or treatment of odd numbers would show."""


@functools.lru_cache(maxsize=128)
def checked(form: Form) -> Compiled | None:
    """Return the compiled form, unless it differs from the kernel or this TensorFlow cannot compile it."""
    with tf.init_scope(), tf.device("/CPU:0"):
        if not tf.executing_eagerly():
            return None
        samples = [list(map(tf.constant, sample)) for sample in form.samples(np.random.default_rng(0))]
        specs = [tf.TensorSpec.from_tensor(operand) for operand in samples[0]]
        compiled = _compiled(form, specs)
        # Inside a function, as in a pipeline: XLA compiles once for both, and oneDNN's kernels are used.
        both = tf.function(lambda *given: (form.kernel(*given), compiled(*given)), autograph=False)
        run = both.get_concrete_function(*specs)
        try:
            pairs = (run(*sample) for sample in samples)
            agrees = all(all(flags) and same_bits(ours, theirs) for theirs, (ours, *flags) in pairs)
        except tf.errors.OpError:
            return None
    return compiled if agrees else None


def _compiled(form: Form, specs: Sequence[tf.TensorSpec]) -> Compiled:
    def tfspeed(zero: tf.Tensor, *operands: tf.Tensor) -> list[tf.Tensor]:
        def rounded(numbers: tf.Tensor) -> tf.Tensor:
            return tf.bitcast(tf.bitwise.bitwise_xor(tf.bitcast(numbers, tf.int32), zero), tf.float32)

        return form.compute(rounded, *operands)

    function = tf.function(tfspeed, jit_compile=True, autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec([], tf.int32), *specs)
    return lambda *operands: list(concrete(tf.constant(0), *operands))


def same_bits(ours: tf.Tensor, theirs: tf.Tensor) -> bool:
    new, old = ours.numpy().ravel(), theirs.numpy().ravel()
    bits = f"uint{8 * old.itemsize}"
    return bool(np.all((new.view(bits) == old.view(bits)) | ((new != new) & (old != old))))


def odd_numbers(
    rng: np.random.Generator, shape: Sequence[int], share: float, subnormal: bool = True
) -> np.ndarray:
    """Return float32 numbers between -1 and 1, but for this share of zeros, extremes and NaN."""
    numbers = rng.random(shape, "float32") * 2 - 1
    odd = rng.random(shape, "float32") < share
    numbers[odd] = rng.choice(np.array(_ODD_NUMBERS[not subnormal :], "float32"), odd.sum())
    return numbers


def rows_in_a_chunk(count: int | None, pixels: int, fewest: int) -> int:
    """Return how many of `count` rows of so many pixels one call should take, or 0 if no call would pay."""
    if not _SHORTEST_ROW <= pixels <= _LONGEST_ROW or (count is not None and count * pixels < fewest):
        return 0
    if count is not None and count * pixels <= 2 * _CHUNK_PIXELS:
        return count
    size = 1 << max((_CHUNK_PIXELS // pixels).bit_length() - 1, 0)
    # Chunks that come out even need no padded copy.
    return next((even for even in range(size, size // 2, -1) if (count or 0) % even == 0), size)


def in_chunks(
    compiled: Compiled, size: int, rows: Sequence[tf.Tensor], shared: Sequence[tf.Tensor] = ()
) -> list[tf.Tensor]:
    """Call a form that takes `size` rows on any number of them, so that XLA never compiles it again."""
    if rows[0].shape[0] == size:
        return compiled(*rows, *shared)
    count = tf.shape(rows[0])[0]
    chunks = []
    for tensor in rows:
        rest = tensor.shape[1:].as_list()
        if size > 1:
            # Padding is much faster along the only axis.
            missing = -count % size * int(np.prod(rest))
            tensor = tf.pad(tf.reshape(tensor, [-1]), [[0, missing]])
        chunks.append(tf.reshape(tensor, [-1, size, *rest]))
    stacked, *flags = graphs.for_each_row(lambda *chunk: compiled(*chunk, *shared), chunks)
    result = tf.reshape(stacked, [-1, *stacked.shape[2:]])
    return [result[:count] if size > 1 else result, *map(tf.reduce_all, flags)]


def or_else(results: Sequence[tf.Tensor], use: Use) -> tf.Tensor:
    """Return a form's result, or the op's own where its flag says that it does not hold."""
    result, *flags = results
    return graphs.rare_branch(flags[0], lambda: [result], use.otherwise)[0] if flags else result


def lacks_subnormals(numbers: tf.Tensor) -> tf.Tensor:
    """Return whether no number is subnormal."""
    # Less one and without the sign, a zero's bits are the greatest and a subnormal number's the least.
    bits = tf.bitcast(numbers, f"int{numbers.dtype.size * 8}")
    sizes = tf.bitwise.bitwise_and(bits - 1, bits.dtype.max)
    return tf.reduce_min(sizes) >= (1 << limits(numbers.dtype).nmant) - 1
