"""Let each worker take its rows from its own copy of the arrays. The chief sends only their numbers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.cluster.transport import batches
from tfspeed.cluster.transport.batches import OwnRows
from tfspeed.cluster.transport.team import Team
from tfspeed.compiler.rewriting.sharding.shard import checksum
from tfspeed.internals.distribute import trainer
from tfspeed.refusal import Refusal
from tfspeed.runtime import memory

# A smaller batch is sent in less time than its arrays take to compare.
LEAST_BATCH_BYTES = 64 << 10


def require_worth_sharing(adapter: Any, workers_on_host: int) -> None:
    """Raise a Refusal unless Keras's adapter has dense arrays, with large rows, of which a copy fits."""
    arrays, size = trainer.arrays_and_batch_size(adapter)
    if arrays is None:
        raise Refusal("not-portable", "Python code makes its batches")
    parts = [part for part in tf.nest.flatten(arrays) if part is not None]
    if not all(type(part) is np.ndarray or isinstance(part, tf.Tensor) for part in parts):
        raise Refusal("not-arrays", "it is not all dense arrays in memory")
    if not all(np.dtype(getattr(part.dtype, "as_numpy_dtype", part.dtype)).kind in "biuf" for part in parts):
        raise Refusal("not-arrays", "it is not all numbers")
    total = sum(np.prod(part.shape, dtype=np.int64) * tf.as_dtype(part.dtype).size for part in parts)
    if total * min(size / len(parts[0]), 1) < LEAST_BATCH_BYTES:
        raise Refusal("light", "its batches are so small that sending them costs next to nothing")
    if total * workers_on_host > memory.available() / 2:
        raise Refusal("memory", "Keras's copy of the arrays, on each worker of a host, may not fit")


@dataclass(eq=False)
class ArrayRows:
    """Stands in for the dataset that Keras makes of arrays."""

    arrays: Any  # as Keras converts them
    numbers: Iterable[tf.Tensor]  # of each batch's rows
    team: Team
    alone: bool | None = None  # as of `PipelineRows`

    @classmethod
    def of(cls, adapter: Any, team: Team) -> "ArrayRows":
        with tf.device("/CPU:0"):
            return cls(
                trainer.as_tensors(adapter), trainer.row_numbers(adapter) if team.is_chief else (), team
            )

    @property
    def identity(self) -> list[Any]:
        parts = [part for part in tf.nest.flatten(self.arrays) if part is not None]
        with tf.device("/CPU:0"):
            return [int(checksum(parts)), [part.shape.as_list() for part in parts]]

    def __iter__(self) -> Iterator[Any]:
        numbers = iter(self.numbers)
        return iter(lambda: self._next(numbers), None)

    def _next(self, numbers: Iterator[tf.Tensor]) -> Any:
        found = next(numbers, None)
        if self.alone is not None:
            return found if found is None or not self.alone else self._gathered(found)
        sent = () if found is None else [found.numpy().astype("<i8").tobytes()]
        if not (blobs := self.team.broadcast("the rows' numbers", None, sent)[1]):
            return None
        rows, rank = np.frombuffer(blobs[0], "<i8"), self.team.task.rank
        bounds = batches.bounds(len(rows), self.team.task.size)
        return OwnRows(self._gathered(rows[bounds[rank] : bounds[rank + 1]]), np.diff(bounds).tolist())

    def _gathered(self, rows: Any) -> Any:
        with tf.device("/CPU:0"):
            rows = tf.convert_to_tensor(rows)
            return tf.nest.map_structure(
                lambda part: part if part is None else tf.gather(part, rows), self.arrays
            )
