"""Functions for the tests of a cache's key. As a script, it prints their keys."""

import tensorflow as tf

from support.fuzzing.random_functions import random_function
from tfspeed.compiler.analysis.caching.identity import identity
from tfspeed.compiler.ir.ops import Function
from tfspeed.compiler.ir.read import trace


def random_work(seed: int) -> Function:
    sample = random_function(seed, steps=5, draws=False)
    return trace(sample.body, [tf.TensorSpec.from_tensor(tf.constant(array[0])) for array in sample.arrays])


def nested_work(
    branches=(tf.sin, tf.cos), cases=(tf.abs, tf.exp, tf.tanh), limit=3, captured=(1, 2), words=("a", "b")
) -> Function:
    """It holds each kind of function that an op can call, a captured tensor and two tables."""
    weights = tf.constant(captured, tf.float32)
    tables = [
        tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([word], [1.0]), 0.0) for word in words
    ]

    @tf.function(autograph=False)
    def called(x):
        return tf.cond(x > 0, lambda: branches[0](x), lambda: branches[1](x))

    def body(x, n, word):
        x = tf.switch_case(n, [lambda case=case: case(called(x)) for case in cases])
        _, x = tf.while_loop(lambda i, _: i < limit, lambda i, x: (i + 1, called(x)), (n, x))
        return [x * weights + tf.cond(n > 0, lambda: tables[0][word], lambda: tables[1][word])]

    return trace(body, [tf.TensorSpec([], dtype) for dtype in (tf.float32, tf.int32, tf.string)])


def keys(seeds) -> dict[int | None, str | None]:
    return {seed: identity(nested_work() if seed is None else random_work(seed)) for seed in seeds}


SEEDS = (None, 0, 1, 2, 3)

if __name__ == "__main__":
    print(sorted(keys(reversed(SEEDS)).values()))
