"""Wrap a PyDataset for Keras, once workers have measured faster."""

from collections.abc import Callable
from typing import Any

import keras

from tfspeed.runtime import memory
from tfspeed.runtime.loaders.workers import Workers


class WithWorkers(keras.utils.PyDataset):
    """Gives the user's dataset other settings, while their object keeps its own."""

    def __init__(self, dataset: Any, read: Callable[[int], Any], workers: int, queued: int) -> None:
        super().__init__(workers=workers, use_multiprocessing=False, max_queue_size=queued)
        self._dataset, self._read = dataset, read

    def __len__(self) -> int:
        return int(self._dataset.num_batches)

    def __getitem__(self, index: int) -> Any:
        return self._read(index)

    def on_epoch_end(self) -> None:
        self._dataset.on_epoch_end()
        if isinstance(self._read, Workers):
            self._read.refresh()

    def close(self) -> None:
        if isinstance(self._read, Workers):
            self._read.stop()
        memory.claim(self, 0)
