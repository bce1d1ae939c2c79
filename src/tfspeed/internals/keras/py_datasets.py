"""Read a PyDataset as Keras does, and see the batches that Keras takes from one or from a generator."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

from tfspeed.internals.patches import Original, Undo, patch

_DEFAULTS = {"workers": 1, "use_multiprocessing": False, "max_queue_size": 10}


def has_default_settings(dataset: Any) -> bool:
    """Return whether the script has left the dataset's workers and its queue alone."""
    # Reading the properties would warn, and write to an object whose base was not initialized.
    return all(
        getattr(type(dataset), name) is getattr(keras.utils.PyDataset, name)
        and getattr(dataset, f"_{name}", default) == default
        for name, default in _DEFAULTS.items()
    )


def one_epoch(dataset: Any) -> Iterator[Any]:
    """Yield the batches in order, made by the workers that `fit` would start."""
    adapter = PyDatasetAdapter(dataset)
    try:
        yield from adapter._get_iterator()
    finally:
        if adapter.enqueuer is not None:
            adapter.enqueuer.stop()


def listen_to_batches(loader: Any, listener: Callable[[Any], None], on_keras_2: bool = False) -> Undo:
    """Show the listener each batch that Keras takes from a generator or a PyDataset. None is read for it."""

    def shown(batch: Any) -> Any:
        listener(batch)
        return batch

    def adapt(original: Original, adapter: Any, generator: Any) -> None:
        original(adapter, map(shown, generator) if generator is loader else generator)

    def standardize(original: Original, adapter: Any, batch: Any) -> Any:
        # A dataset that has been given workers is held by the one that Keras reads.
        is_ours = adapter.py_dataset is loader or vars(adapter.py_dataset).get("_dataset") is loader
        return original(adapter, shown(batch) if is_ours else batch)

    def adapt_for_keras_2(original: Original, adapter: Any, x: Any, *args: Any, **kwargs: Any) -> None:
        original(adapter, x, *args, **kwargs)
        if x is loader:
            as_written = adapter._standardize_batch
            adapter._standardize_batch = lambda batch: as_written(shown(batch))

    if on_keras_2:  # Its adapter of a Sequence is a subclass.
        kind = importlib.import_module("tf_keras.src.engine.data_adapter").GeneratorDataAdapter
        return patch(kind, "__init__", adapt_for_keras_2, hidden=True)
    if isinstance(loader, keras.utils.PyDataset):
        return patch(PyDatasetAdapter, "_standardize_batch", standardize, hidden=True)
    return patch(GeneratorDataAdapter, "__init__", adapt, hidden=True)
