"""Reach the object through which a call of Keras's reads its data, on any backend. Imports no TensorFlow."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

from tfspeed.internals.keras.attributes import overridden


class KerasReader:
    """Finds the reader of the `fit` or `evaluate` whose callbacks are now being told of its start."""

    def __init__(self) -> None:
        frames = (f for f, _ in traceback.walk_stack(None) if f.f_code.co_name in ("fit", "evaluate"))
        of_keras = (frame for frame in frames if frame.f_globals["__name__"].startswith("keras.src.backend."))
        self.reader = next(of_keras).f_locals["epoch_iterator"]
        self._adapter = self.reader.data_adapter

    @property
    def spec(self) -> Any:
        """The spec of the batches, if they come through tf.data."""
        return getattr(getattr(self.reader, "_distributed_dataset", self.dataset), "element_spec", None)

    @property
    def dataset(self) -> Any:
        """The script's dataset with the stages that Keras has added, or None for another kind of input."""
        return self._adapter._dataset if type(self._adapter) is TFDatasetAdapter else None

    @property
    def dataset_of_arrays(self) -> Any:
        """The dataset in which Keras on TensorFlow gathers the batches of arrays, or None."""
        is_usual = type(self._adapter) is ArrayDataAdapter
        return getattr(self.reader, "_distributed_dataset", None) if is_usual else None

    @property
    def rows_of_arrays(self) -> int | None:
        """The examples in the first batch, if the input is arrays."""
        adapter = self._adapter
        return (
            min(adapter._batch_size, adapter._num_samples) if isinstance(adapter, ArrayDataAdapter) else None
        )

    @property
    def batches(self) -> int | None:
        """The number of batches in all the data, or else in an epoch, if either is known."""
        return self.reader._num_batches or self.reader.steps_per_epoch

    @property
    def continued_iterator(self) -> Any:
        """The iterator with which the next epoch will go on, if it does not start a new one."""
        return self.reader._current_iterator if self.reader.steps_per_epoch else None

    @property
    def epochs_in_the_data(self) -> float | None:
        """For how many epochs the data lasts, or None if that is not known."""
        steps, batches = self.reader.steps_per_epoch, self.reader._num_batches
        return batches and batches / steps if steps else 1

    def reading(self, start: Callable[[], Iterator[Any] | None]) -> contextlib.AbstractContextManager[None]:
        """Have each new iterator come from `start`, unless that returns None."""
        as_written = self.reader._get_iterator
        return overridden(self.reader, _get_iterator=lambda: start() or as_written())


def rows_to_gather(dataset: Any) -> Any:
    """Return the dataset of the indices by which Keras's dataset gathers from arrays."""
    while len(inputs := dataset._inputs()) == 1:
        [dataset] = inputs
    return inputs[0]
