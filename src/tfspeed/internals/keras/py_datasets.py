"""Read a PyDataset as Keras does."""

from collections.abc import Iterator
from typing import Any

import keras
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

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
