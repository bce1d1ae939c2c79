"""Patch the places where TensorFlow takes hold of a dataset's graph, to choose which form it gets.

A program may add stages to an optimized dataset, and so get datasets of TensorFlow's own classes. A
rewritten graph is also of no use outside the process: it refers to this process's caches, and another run may
choose other rewrites. So wherever one would leave, the pipeline as written does.
"""

import enum
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.data.experimental.ops import data_service_ops, distribute
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.distribute import input_util

from tfspeed.internals import callers
from tfspeed.internals.data import rebuilding
from tfspeed.internals.data.datasets import Built, Dataset, Optimized
from tfspeed.internals.data.rebuilding import as_written, reads_optimized
from tfspeed.internals.data.side_tables import SideTable
from tfspeed.internals.data.switchable import Listener, Switchable
from tfspeed.internals.frames import module_of
from tfspeed.internals.patches import patch


class Reader(enum.Enum):
    """Names the readers that make their iterators inside TensorFlow's runtime."""

    GRAPH = enum.auto()
    TO_THE_END = enum.auto()  # an op such as `reduce`, called eagerly
    STRATEGY = enum.auto()
    REPLICAS = enum.auto()  # a strategy that splits each batch
    WORKERS = enum.auto()  # one that also looks through the graph for files to share out


Choose = Callable[[Dataset, Reader], Dataset]
Original = Callable[..., Any]
# Gives an iterator over some form of a dataset, and whoever may later put another form in its place.
Start = Callable[[Dataset, callers.Holder | None], tuple[Iterator[Any], Listener | None]]

_optimized: weakref.WeakSet[Optimized] = weakref.WeakSet()
# The other forms that graphs have got in a dataset's place.
_captured: SideTable[dict[int, Dataset]] = SideTable()


def watch(dataset: Optimized, start: Start, added: Callable[[Dataset], None], choose: Choose) -> None:
    """Install the patches. `added` hears of each dataset that the program builds on an optimized one."""
    _optimized.add(dataset)
    _install(start, added, choose)


@functools.cache
def _install(start: Start, added: Callable[[Dataset], None], choose: Choose) -> None:
    patch(OwnedIterator, "_create_iterator", functools.partial(_create_iterator, start))
    patch(dataset_ops.NumpyIterator, "_maybe_initialize_trackable", _track_numpy_iterator)
    patch(Dataset, "__init__", functools.partial(_initialize, added))
    patch(Dataset, "ignore_errors", _on_written_while_tracing)
    # An older TensorFlow has no global shuffle, which asks each stage for elements by their number.
    for name in {"_as_serialized_graph", "snapshot", "global_shuffle"}.intersection(dir(Dataset)):
        patch(Dataset, name, _on_written)
    for name in ("reduce", "get_single_element", "save"):
        patch(Dataset, name, functools.partial(_read_to_the_end, choose))
    patch(Dataset, "save", _save)
    patch(Dataset, "_trackable_children", _trackable_children)
    patch(data_service_ops, "_register_dataset", _register_dataset)
    patch(Dataset, "_variant_tensor", functools.partial(_variant_tensor, choose))
    patch(input_util, "get_distributed_dataset", functools.partial(_distribute, choose))
    patch(input_util, "get_distributed_datasets_from_function", functools.partial(_distribute_each, choose))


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


def _variant_tensor(choose: Choose, original: Original, dataset: Dataset) -> tf.Tensor:
    if not reads_optimized(dataset):
        return original(dataset)
    caller, form = sys._getframe(2), dataset  # past the patch
    # Nothing is known of the stages that will read a dataset that another one holds.
    if callers.is_embedding(caller):
        with tf.init_scope():
            form = as_written(dataset)
    elif caller.f_code.co_qualname == "DatasetSpec._to_components":  # It is a tf.function's argument.
        form = _chosen(choose, dataset, Reader.GRAPH)
    elif not tf.executing_eagerly() and _may_read(caller):
        form = _chosen(choose, dataset, Reader.GRAPH)
        if form is not dataset:
            _captured.set(dataset, {**(_captured.get(dataset) or {}), id(form): form})
    return original(form)


def _may_read(caller: FrameType) -> bool:
    """Return whether the code that takes a dataset's handle in a graph may put it into that graph."""
    return not (
        module_of(caller).startswith("tfspeed.") or caller.f_code.co_name == "_trace_variant_creation"
    )


def _chosen(choose: Choose, dataset: Any, reader: Reader) -> Any:
    if not reads_optimized(dataset):
        return dataset
    with tf.init_scope():
        return choose(dataset, reader) if tf.executing_eagerly() else dataset


def _read_to_the_end(choose: Choose, original: Original, dataset: Dataset, *args: Any, **kwargs: Any) -> Any:
    form = _chosen(choose, dataset, Reader.TO_THE_END) if tf.executing_eagerly() else dataset
    return original(form, *args, **kwargs)


def _distribute(
    choose: Choose, original: Original, dataset: Any, workers: Any, strategy: Any, *args: Any, **kwargs: Any
) -> Any:
    reader = Reader.REPLICAS if strategy.num_replicas_in_sync > 1 else Reader.STRATEGY
    reader = Reader.WORKERS if strategy.extended._in_multi_worker_mode() else reader
    return original(_chosen(choose, dataset, reader), workers, strategy, *args, **kwargs)


def batch_size_to_split(dataset: Dataset) -> int:
    """Return the size of a batch as a strategy reads it from the graph, or -1."""
    return int(distribute.compute_batch_size(dataset))


def _distribute_each(choose: Choose, original: Original, make: Any, *args: Any, **kwargs: Any) -> Any:
    return original(lambda context: _chosen(choose, make(context), Reader.STRATEGY), *args, **kwargs)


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
        faster = (fast for fast in list(_optimized) if fast._original is dataset)
        for number, fast in enumerate((*faster, *(_captured.get(dataset) or {}).values())):
            alias = dataset_ops._VariantTracker(fast._variant_tensor, tracker._create_resource)
            children[f"_variant_tracker_{number}"] = alias
    return children
