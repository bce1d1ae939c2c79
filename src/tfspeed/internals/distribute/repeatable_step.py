"""Make a step repeatable, in the copy of it that is traced only to be compared."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework import tensor_util
from tensorflow.python.ops import gen_logging_ops, gen_random_ops, gen_stateless_random_ops_v2

from tfspeed.internals.distribute import replica_step
from tfspeed.internals.patches import patched

_SEED = (1, 2)


def _repeat_mean(shape: Any, mean: Any) -> tf.Tensor:
    return tf.broadcast_to(mean, tf.concat([tf.cast(shape, tf.int32), tf.shape(mean)], 0))


def _likeliest(logits: Any, count: Any, output_dtype: Any = None, **_: Any) -> tf.Tensor:
    return tf.tile(tf.argmax(logits, 1, output_dtype or tf.int64)[:, None], [1, count])


_DRAWS: dict[str, Callable[..., Any]] = {
    "random_standard_normal": lambda shape, dtype, **_: tf.random.stateless_normal(shape, _SEED, dtype=dtype),
    "random_uniform": lambda shape, dtype, **_: tf.random.stateless_uniform(shape, _SEED, dtype=dtype),
    "random_uniform_int": lambda shape, low, high, **_: tf.random.stateless_uniform(
        shape, _SEED, low, high, low.dtype
    ),
    "truncated_normal": lambda shape, dtype, **_: tf.random.stateless_truncated_normal(
        shape, _SEED, dtype=dtype
    ),
    "random_shuffle": lambda value, **_: tf.roll(value, 1, 0),
    "random_gamma": lambda shape, alpha, **_: _repeat_mean(shape, alpha),
    "random_poisson_v2": lambda shape, rate, dtype, **_: tf.cast(_repeat_mean(shape, rate), dtype),
    "multinomial": _likeliest,
}


def _in_graphs(replacement: Callable[..., Any]) -> Callable[..., Any]:
    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return (original if tf.executing_eagerly() else replacement)(*args, **kwargs)

    return call


def _repeat_one_draw(original: Callable[..., Any], shape: Any, *args: Any, **kwargs: Any) -> Any:
    known = tensor_util.constant_value_as_shape(shape := tf.convert_to_tensor(shape))
    if tf.executing_eagerly() or not known.rank or known[0] is not None:
        return original(shape, *args, **kwargs)
    row = original(tf.concat([tf.constant([1], shape.dtype), shape[1:]], 0), *args, **kwargs)
    return tf.ensure_shape(tf.broadcast_to(row, shape), known)


def _unless_gathered(original: Callable[..., Any], metric: Any, *args: Any, **kwargs: Any) -> Any:
    # Such a metric gets the whole batch on every replica, so there is nothing to compare.
    return None if replica_step.needs_whole_batch(metric) else original(metric, *args, **kwargs)


@contextlib.contextmanager
def with_fixed_draws(rows_draw_alike: bool) -> Iterator[None]:
    """Trace fixed draws, and no prints, summaries or metrics that are given as functions.

    With `rows_draw_alike`, it does not matter how a step lays its examples out before it draws for them.
    """
    stateless = replica_step.DRAWS[gen_stateless_random_ops_v2] if rows_draw_alike else ()
    with patched(
        *((gen_random_ops, name, _in_graphs(draw)) for name, draw in _DRAWS.items()),
        *((gen_stateless_random_ops_v2, name, _repeat_one_draw) for name in stateless),
        (gen_logging_ops, "print_v2", _in_graphs(lambda *_, **__: tf.no_op())),
        (tf.summary, "write", _in_graphs(lambda *_, **__: False)),
        (keras.metrics.MeanMetricWrapper, "update_state", _unless_gathered),
    ):
        yield
