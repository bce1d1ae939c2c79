"""Reach into Keras's trainer for its epochs, and fix it for a script's own multi-worker strategy."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.tensorflow import trainer
from keras.src.trainers.data_adapters import array_slicing, get_data_adapter
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.data_adapters.tf_dataset_adapter import make_class_weight_map_fn

from tfspeed.internals.keras.keras_models import overrides
from tfspeed.internals.patches import Original, owner_of, patch, patched

SET_ON_CALLBACKS = ("params", "_model")


class _PlaceholderAdapter(DataAdapter):
    """Stands in for data that only the chief reads. It has as many batches, and none of their contents."""

    def __init__(self, length: int | None) -> None:
        self._length = length

    @property
    def num_batches(self) -> int | None:
        return self._length

    def get_tf_dataset(self) -> tf.data.Dataset:
        return tf.data.Dataset.range(1).repeat()


def sharing_epoch_length(
    is_chief: bool,
    share_length: Callable[[int | None], int | None],
    applies: Callable[[], bool],
    on_made: Callable[[Any, Mapping[str, Any], Callable[[], Any]], None],
) -> contextlib.AbstractContextManager[None]:
    """Make every worker's epochs as long as the chief's, and show only the chief's Keras the data.

    `on_made` gets each of Keras's iterators over epochs, its arguments, and a function that returns the
    adapter of this worker's own data.
    """

    def own_adapter(epochs: Any, arguments: Mapping[str, Any]) -> Any:
        if is_chief:
            return epochs.data_adapter
        others = ("distribute_strategy", "steps_per_execution")
        return get_data_adapter(**{name: value for name, value in arguments.items() if name not in others})

    def create(original: Callable[..., None], epochs: Any, **arguments: Any) -> None:
        if not applies():
            return original(epochs, **arguments)
        if is_chief:
            original(epochs, **arguments)
            share_length(epochs.data_adapter.num_batches)
        else:
            original(epochs, **{**arguments, "x": _PlaceholderAdapter(share_length(None))})
        on_made(epochs, arguments, lambda: own_adapter(epochs, arguments))

    return patched((trainer.TFEpochIterator, "__init__", create))


def source_of(epochs: Any) -> Any:
    return epochs._distributed_dataset


def set_source(epochs: Any, source: Iterable[Any]) -> None:
    """Have Keras take its iterators from `source`. Only a replicated step can read them."""
    epochs._distributed_dataset = source


def class_weighting(class_weight: Any) -> Callable[[Any], Any]:
    """Return what Keras's adapter of a dataset does to each batch."""
    if not class_weight:
        return lambda batch: batch
    weigh = tf.function(make_class_weight_map_fn(class_weight), autograph=False, reduce_retracing=True)
    return lambda batch: weigh(*batch) if isinstance(batch, tuple) else weigh(batch)


def arrays_and_batch_size(adapter: Any) -> tuple[Any, int]:
    """Return what an adapter of arrays holds. For any other adapter, the arrays are None."""
    return (adapter._inputs, int(adapter._batch_size)) if isinstance(adapter, ArrayDataAdapter) else (None, 0)


def as_tensors(adapter: ArrayDataAdapter) -> Any:
    """Return a copy of the arrays with the types and the structure of the adapter's batches."""
    arrays = array_slicing.convert_to_sliceable(adapter._inputs, target_backend="tensorflow")
    return tf.nest.map_structure(
        lambda part: part if part is None else tf.constant(np.array(part)), keras.tree.lists_to_tuples(arrays)
    )


def row_numbers(adapter: ArrayDataAdapter) -> tf.data.Dataset:
    """Return the dataset that the adapter would make if each row were its number."""
    numbering = copy.copy(adapter)
    numbering._inputs = np.arange(adapter._num_samples)
    return ArrayDataAdapter.get_tf_dataset(numbering)


def read_an_epoch(epochs: Any, reads_on: Callable[[], bool], on_batch: Callable[[Any], None]) -> None:
    """Read an epoch as `fit` would, so that shuffles, seeds and a PyDataset move on as they did."""
    with epochs.catch_stop_iteration():
        for *_, iterator in epochs:  # up to Keras 3.10, a step has one number and not two
            if reads_on():
                on_batch(next(iterator))
                for batch in itertools.islice(iterator, epochs.steps_per_execution - 1):
                    on_batch(batch)
            elif epochs.num_batches is None:
                break


def position(epochs: Any) -> list[Any]:
    return [epochs._num_batches, epochs._steps_seen, epochs._current_iterator is not None]


def set_position(epochs: Any, chiefs_position: list[Any]) -> None:
    epochs._num_batches, epochs._steps_seen, started = chiefs_position
    epochs._current_iterator = iter(epochs._get_iterator()) if started else None


def makes_its_own_function(model: Any, kind: str) -> bool:
    names = (f"make_{kind}_function", "_make_function")
    return any(overrides(model, keras.Model, name) for name in names)


def initial_epoch(model: Any) -> int | None:
    return model._initial_epoch


def set_initial_epoch(model: Any, epoch: int | None) -> None:
    model._initial_epoch = epoch


def set_monitor_direction(callback: Any) -> None:
    """Have a monitor choose min or max now. In its first epoch, that would flip a restored `min_delta`."""
    if getattr(callback, "monitor_op", True) is None:
        callback._set_monitor_op()


class _NullCheckpointer:
    """Stands in for Orbax's checkpointer."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None


def without_saving(orbax_checkpoint: Any) -> Any:
    """Return a copy of the callback that reads the model's state whenever it would, and writes nothing."""
    idle = copy.copy(orbax_checkpoint)
    idle.checkpointer, idle.save_on_background = _NullCheckpointer(), False
    return idle


def join(parts: list[Any]) -> Any:
    return trainer.concat(parts)


def patch_for_own_strategy() -> None:
    """Let `fit`, `evaluate` and `predict` work on a model that the script built in a strategy's scope."""
    base = owner_of(keras.Model, "_maybe_symbolic_build")
    patch(base, "_maybe_symbolic_build", _build_from_a_local_batch)
    patch(trainer, "reduce_per_replica", _reduce_per_replica)


def _spans_workers(strategy: Any) -> bool:
    return bool(trainer._collective_all_reduce_multi_worker(strategy))


def _build_from_a_local_batch(
    original: Original, model: Any, iterator: Any = None, data_batch: Any = None
) -> None:
    # Keras averages the first batch over the workers, which fails for tuples, strings and uneven parts.
    strategy = model.distribute_strategy
    if iterator is not None and _spans_workers(strategy):
        *_, batches = next(iter(iterator))
        iterator, data_batch = None, strategy.experimental_local_results(next(batches))[0]
    original(model, iterator=iterator, data_batch=data_batch)


def _reduce_per_replica(original: Callable[..., Any], values: Any, strategy: Any, reduction: str) -> Any:
    # Keras reduces a scalar along axis 0, and puts the replicas' predictions in the wrong order.
    if not _spans_workers(strategy):
        return original(values, strategy, reduction)
    if reduction == "concat":
        return tf.nest.map_structure(lambda value: strategy.gather(value, axis=0), values)
    return tf.nest.map_structure(lambda value: strategy.reduce("MEAN", value, axis=None), values)
