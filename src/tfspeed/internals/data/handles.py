"""Patch the places where TensorFlow takes hold of a dataset's graph, to choose which form it gets.

A program may add stages to an optimized dataset, and so get datasets of TensorFlow's own classes. A
rewritten graph is also of no use outside the process: it refers to this process's caches, and another run may
choose other rewrites. So wherever one would leave, the pipeline as written does.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.experimental.ops import data_service_ops
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.data.ops.iterator_ops import OwnedIterator

from tfspeed.internals import callers
from tfspeed.internals.data import rebuilding
from tfspeed.internals.data.datasets import Built, Dataset, Optimized
from tfspeed.internals.data.rebuilding import as_written, reads_optimized
from tfspeed.internals.data.switchable import Listener, Switchable
from tfspeed.internals.patches import patch

Original = Callable[..., Any]
# Gives an iterator over some form of a dataset, and whoever may later put another form in its place.
Start = Callable[[Dataset, callers.Holder | None], tuple[Iterator[Any], Listener | None]]

_optimized: weakref.WeakSet[Optimized] = weakref.WeakSet()


def watch(dataset: Optimized, start: Start, added: Callable[[Dataset], None]) -> None:
    """Install the patches. `added` hears of each dataset that the program builds on an optimized one."""
    _optimized.add(dataset)
    _install(start, added)


@functools.cache
def _install(start: Start, added: Callable[[Dataset], None]) -> None:
    patch(OwnedIterator, "_create_iterator", functools.partial(_create_iterator, start))
    patch(dataset_ops.NumpyIterator, "_maybe_initialize_trackable", _track_numpy_iterator)
    patch(Dataset, "__init__", functools.partial(_initialize, added))
    patch(Dataset, "ignore_errors", _on_written_while_tracing)
    # An older TensorFlow has no global shuffle, which asks each stage for elements by their number.
    for name in {"_as_serialized_graph", "snapshot", "global_shuffle"}.intersection(dir(Dataset)):
        patch(Dataset, name, _on_written)
    patch(Dataset, "save", _save)
    patch(Dataset, "_trackable_children", _trackable_children)
    patch(data_service_ops, "_register_dataset", _register_dataset)
    patch(Dataset, "_variant_tensor", _variant_tensor)


def _create_iterator(start: Start, original: Original, iterator: OwnedIterator, dataset: Dataset) -> None:
    # An iterator made inside a tf.function is made again on every call, whatever has changed by then.
    if not (reads_optimized(dataset) and tf.executing_eagerly()):
        original(iterator, dataset)
        return
    plain, listener = start(dataset, callers.holder_of_iterator())
    # The dataset owns the caches and the workers.
    vars(iterator).update(vars(plain), _plain=plain, _source=dataset)
    if listener is not None:
        Switchable.adopt(iterator).listener = listener


def _initialize(
    added: Callable[[Dataset], None], original: Original, dataset: Dataset, *args: Any, **kwargs: Any
) -> None:
    original(dataset, *args, **kwargs)
    is_added_stage = not isinstance(dataset, Built) and rebuilding.note_inputs(dataset)
    if is_added_stage and not callers.is_a_reader_asking():
        added(dataset)


def _variant_tensor(original: Original, dataset: Dataset) -> tf.Tensor:
    # Nothing is known of the stages that will read a dataset that another one holds.
    if reads_optimized(dataset) and callers.is_embedding(sys._getframe(2)):  # past the patch
        with tf.init_scope():
            dataset = as_written(dataset)
    return original(dataset)


def _track_numpy_iterator(original: Original, iterator: Any) -> None:
    if isinstance(iterator._iterator, Switchable):
        iterator._iterator._maybe_initialize_trackable()
    original(iterator)


def _on_written(original: Original, dataset: Dataset, *args: Any, **kwargs: Any) -> Any:
    with tf.init_scope():
        written = as_written(dataset)
    return original(written, *args, **kwargs)


def _on_written_while_tracing(original: Original, dataset: Dataset, *args: Any, **kwargs: Any) -> Any:
    # A stage that is added inside a tf.function cannot be looked at.
    call = original if tf.executing_eagerly() else functools.partial(_on_written, original)
    return call(dataset, *args, **kwargs)


def _save(original: Original, dataset: Dataset, *args: Any, **kwargs: Any) -> Any:
    # With `checkpoint_args`, it saves an iterator.
    resumable = kwargs.get("checkpoint_args") or any(args[3:])
    return original(as_written(dataset) if resumable else dataset, *args, **kwargs)


def _register_dataset(original: Original, service: Any, dataset: Dataset, *args: Any, **kwargs: Any) -> Any:
    return original(service, as_written(dataset), *args, **kwargs)


def _trackable_children(original: Original, dataset: Dataset, *args: Any, **kwargs: Any) -> Any:
    # A function that has captured a faster form of the dataset reads the dataset itself once exported.
    children = original(dataset, *args, **kwargs)
    if (tracker := children.get("_variant_tracker")) is not None:
        for number, fast in enumerate(fast for fast in list(_optimized) if fast._original is dataset):
            alias = dataset_ops._VariantTracker(fast._variant_tensor, tracker._create_resource)
            children[f"_variant_tracker_{number}"] = alias
    return children
