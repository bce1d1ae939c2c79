"""Trace Keras's one-device step inside a replica, and catch the places where a batch is more than its rows.

Keras's own distributed step clips gradients before it adds them, divides every loss by the number of
replicas whatever their share, and gives all replicas one dropout mask. So it is not told of the strategy.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.losses import loss as loss_module
from keras.src.losses import losses as builtin_losses
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.framework import tensor_util
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops_v2, resource_variable_ops

from tfspeed.internals.keras.keras_models import overridden
from tfspeed.internals.patches import Original, owner_of, patched


class Combiner(Protocol):
    """Turns one replica's part of a batch into the result for the whole batch."""

    share: Any

    def gradients(self, gradients: Sequence[Any]) -> Sequence[Any]: ...
    def moments(self, mean: Any, variance: Any, count: Any) -> tuple[Any, Any]: ...
    def whole(self, tensors: Sequence[Any]) -> Sequence[Any]: ...
    def draw(self, shape: Any, draw: Callable[[Any], Any]) -> Any: ...


class _ReplicaThread(threading.local):
    combiner: Combiner | None = None
    in_replica = False
    share_of_whole: Any = None  # while a metric is given the whole batch


_here = _ReplicaThread()
DRAWS = {
    gen_random_ops: ("random_standard_normal", "random_uniform", "random_uniform_int", "truncated_normal"),
    gen_stateless_random_ops_v2: (
        "stateless_random_normal_v2",
        "stateless_random_uniform_full_int_v2",
        "stateless_random_uniform_int_v2",
        "stateless_random_uniform_v2",
        "stateless_truncated_normal_v2",
    ),
}
_ACROSS_EXAMPLES = ("circle", "dice", "tversky")
_MEANS = ("mean", "sum_over_batch_size")


def share() -> Any:
    """Return this replica's share of the batch's rows."""
    return 1.0 if (combiner := _here.combiner) is None else combiner.share


def combining(combiner: Combiner | None) -> contextlib.AbstractContextManager[None]:
    """Let this combiner do the thread's batch-wide work, where that has been redirected."""
    return overridden(_here, combiner=combiner)


def _apply(original: Original, optimizer: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
    if (combiner := _here.combiner) is not None:
        grads = combiner.gradients(grads)
    # An optimizer that wraps others hands them gradients which are already the whole batch's.
    with combining(None):
        return original(optimizer, grads, *args, **kwargs)


def _moments(original: Original, layer: Any, inputs: Any, mask: Any) -> Any:
    mean, variance = original(layer, inputs, mask)
    if (combiner := _here.combiner) is None:
        return mean, variance
    count = tf.size(inputs, tf.int64) if mask is None else tf.math.count_nonzero(mask)
    return combiner.moments(mean, variance, count)


def _is_per_example(loss: Any) -> bool:
    function = getattr(loss, "fn", None)
    builtin = getattr(function, "__module__", None) == builtin_losses.__name__
    plain = type(loss).call is builtin_losses.LossFunctionWrapper.call
    return builtin and plain and function.__name__ not in _ACROSS_EXAMPLES  # type: ignore[union-attr]


def _loss(original: Original, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
    combiner = _here.combiner
    if combiner is None or loss.reduction in (None, "none") or _is_per_example(loss):
        return original(loss, y_true, y_pred, sample_weight)
    gathered = _gathered(combiner, y_true, y_pred, sample_weight)
    with combining(None):
        return original(loss, *gathered)


def _gathered(combiner: Combiner, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    given = (y_true, y_pred, sample_weight, getattr(y_pred, "_keras_mask", None))
    whole = combiner.whole(keras.tree.flatten(given))
    y_true, y_pred, sample_weight, mask = keras.tree.pack_sequence_as(given, whole)
    if mask is not None:
        y_pred._keras_mask = mask
    return y_true, y_pred, sample_weight


def needs_whole_batch(metric: keras.metrics.MeanMetricWrapper) -> bool:
    """Return whether a metric may be no mean over the rows, as a script's own F1 score is not."""
    is_builtin = str(getattr(metric._fn, "__module__", "")).startswith("keras.")
    return not is_builtin or getattr(metric._fn, "__name__", "") in _ACROSS_EXAMPLES


def _update_by_function(
    original: Original, metric: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    if (combiner := _here.combiner) is None or not needs_whole_batch(metric):
        return original(metric, y_true, y_pred, sample_weight)
    gathered = _gathered(combiner, y_true, y_pred, sample_weight)
    with overridden(_here, share_of_whole=combiner.share, combiner=None):
        return original(metric, *gathered)


def _reduce(
    original: Original,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    # A plain mean is right once each replica is weighted by its share. Other divisors need all the rows.
    combiner = _here.combiner
    is_plain = reduction in (None, "none") or (mask is None and reduction in _MEANS)
    if combiner is not None and not is_plain:
        values, sample_weight, mask = combiner.whole([values, sample_weight, mask])
    return original(values, sample_weight=sample_weight, mask=mask, reduction=reduction, dtype=dtype)


def _update_mean(original: Original, metric: Any, values: Any, sample_weight: Any = None) -> Any:
    # One number for a batch counts once, however many replicas the batch is split among.
    combiner = _here.combiner
    if (share := _here.share_of_whole) is not None:
        weights = tf.ones(tf.shape(values)[:1]) if sample_weight is None else sample_weight
        sample_weight = tf.cast(weights, metric.dtype) * tf.cast(share, metric.dtype)
    elif combiner and sample_weight is None and len(keras.ops.convert_to_tensor(values).shape) == 0:
        sample_weight = tf.cast(combiner.share, metric.dtype)
    return original(metric, values, sample_weight=sample_weight)


def _draw(original: Original, shape: Any, *args: Any, **kwargs: Any) -> Any:
    combiner = _here.combiner
    if combiner is None or tf.executing_eagerly():
        return original(shape, *args, **kwargs)
    shape = tf.convert_to_tensor(shape)
    known = tensor_util.constant_value_as_shape(shape)
    if not known.rank or known[0] is not None:
        return original(shape, *args, **kwargs)  # one draw for the batch, and the same on every replica
    return tf.ensure_shape(combiner.draw(shape, lambda whole: original(whole, *args, **kwargs)), known)


def _inline(original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Inline a nested tf.function: replicas cannot meet in it, and its traces hold other variables."""
    if not _here.in_replica or tf.executing_eagerly():
        return original(function, *args, **kwargs)
    if function.python_function.__module__.startswith("tensorflow."):
        return original(function, *args, **kwargs)
    autograph = tf.__internal__.autograph
    status = type(context := autograph.control_status_ctx())(type(context.status).ENABLED)
    return autograph.tf_convert(function.python_function, status)(*args, **kwargs)


def _optimizer_classes(base: Any = keras.optimizers.Optimizer) -> set[Any]:
    owner = owner_of(base, "apply")
    return {owner}.union(*map(_optimizer_classes, base.__subclasses__()))


def _patching_optimizers(replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    return patched(*((kind, "apply", replacement) for kind in _optimizer_classes()))


@contextlib.contextmanager
def recording_gradients(found: list[Any]) -> Iterator[None]:
    """Add to `found` the gradients that the one-device step gives its optimizers."""
    depth, graph = 0, tf.compat.v1.get_default_graph()

    def apply(original: Original, optimizer: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if not depth and tf.compat.v1.get_default_graph() is graph:
            found.extend(gradient for gradient in grads if gradient is not None)
        depth += 1
        try:
            return original(optimizer, grads, *args, **kwargs)
        finally:
            depth -= 1

    with _patching_optimizers(apply), _inlining(), overridden(_here, in_replica=True):
        yield


def _inlining() -> contextlib.AbstractContextManager[None]:
    return patched((type(tf.function(len)), "__call__", _inline))


@contextlib.contextmanager
def redirecting_batch_work() -> Iterator[None]:
    """Redirect the batch-wide work of the threads that are `combining`."""
    with (
        _patching_optimizers(_apply),
        _inlining(),
        patched(
            (keras.layers.BatchNormalization, "_moments", _moments),
            (keras.losses.Loss, "__call__", _loss),
            (loss_module, "reduce_weighted_values", _reduce),
            (keras.metrics.Mean, "update_state", _update_mean),
            (keras.metrics.MeanMetricWrapper, "update_state", _update_by_function),
            *((module, name, _draw) for module, names in DRAWS.items() for name in names),
        ),
    ):
        yield


class OneDevice:
    """Makes Keras see a replica's thread as the only one, with that device's copies of the variables.

    tf.distribute runs its replicas' threads one at a time, and switches only where they meet.
    """

    def __init__(
        self, model: Any, values: Sequence[tuple[Any, tf.Variable]], state: Mapping[str, Any]
    ) -> None:
        self._layers, self._values, self._state = model._flatten_layers(), values, state
        self._replica_mode = distribute_lib._get_per_thread_mode()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        vars(global_state.GLOBAL_STATE_TRACKER).update(self._state)
        point_at(self._values)
        with _in_mode(distribute_lib._get_default_replica_mode()), overridden(_here, in_replica=True):
            yield

    def meet(self, merge: Callable[..., Any], *arguments: Any) -> Any:
        losses = [list(layer._losses) for layer in self._layers]
        with _in_mode(self._replica_mode):
            merged = self._replica_mode.replica_context.merge_call(merge, arguments)
        point_at(self._values)
        for layer, own in zip(self._layers, losses, strict=True):
            layer._losses[:] = own
        return merged


@contextlib.contextmanager
def _in_mode(mode: Any) -> Iterator[None]:
    distribute_lib._push_per_thread_mode(mode)
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def thread_state() -> dict[str, Any]:
    """Return the global seed and the dtype policy, which Keras keeps for each thread."""
    state = vars(global_state.GLOBAL_STATE_TRACKER)
    return {name: state[name] for name in ("global_seed_generator", "dtype_policy") if name in state}


def point_at(values: Sequence[tuple[Any, tf.Variable]]) -> None:
    for variable, value in values:
        variable._value = value


def value_of(variable: Any) -> tf.Variable | None:
    return getattr(variable, "_value", None)


def copy_on(device: str, variable: tf.Variable) -> tf.Variable:
    with tf.init_scope(), tf.device(device):
        copy = tf.Variable(tf.identity(variable), trainable=variable.trainable)
    copy._unique_id = variable._unique_id  # by which an optimizer finds a variable's slots
    return copy


def watching_assignments(changed: Callable[[tf.Variable], None]) -> contextlib.AbstractContextManager[None]:
    def assign(original: Original, variable: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            changed(variable)
        return original(variable, *args, **kwargs)

    owners = (resource_variable_ops.BaseResourceVariable, resource_variable_ops.ResourceVariable)
    writers = ("assign", "scatter_", "_strided_slice_assign")
    return patched(*((o, name, assign) for o in owners for name in vars(o) if name.startswith(writers)))


@functools.cache
def incompatibility() -> str | None:
    """Say how this Keras or TensorFlow differs from what this module assumes, or return None."""
    changed: list[tf.Variable] = []
    try:
        with redirecting_batch_work(), watching_assignments(changed.append):
            _ = distribute_lib._get_default_replica_mode, distribute_lib._push_per_thread_mode
            _ = keras.layers.Layer._flatten_layers, builtin_losses.LossFunctionWrapper
            (variable := keras.Variable(0.0, name="probe")).assign(1.0)
    except AttributeError as error:
        return str(error)
    return None if changed and changed[0] is value_of(variable) else "assignments cannot be followed"
