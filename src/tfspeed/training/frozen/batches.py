"""Name the examples of a batch by their contents, also where their large parts have not been made yet."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import keras
import numpy as np

_NAME_BYTES = 16
_SMALL_BATCH_BYTES = 32 << 10  # Below this, a call of TensorFlow takes longer than a slower hash.


@dataclass(frozen=True)
class Absent:
    """Stands in a batch for a part that is made only if it is needed."""

    shape: tuple[int, ...]
    dtype: Any
    position: int  # among the flat parts of the dataset's element


class LightBatch(Protocol):
    @property
    def value(self) -> Any:
        """The batch, nested as the script's is, with `Absent` for some parts."""

    def names(self, position: int) -> list[bytes]:
        """Return a name for each row of an absent part, which is another if its contents are."""

    def make(self, rows: Sequence[int]) -> Mapping[int, Any]:
        """Return these rows of the absent parts, by position."""


class LightSource(Protocol):
    seconds: float  # that it saves for each example that need not be made

    def batches(self) -> Iterator[LightBatch]:
        """Start an iterator, with the same effect on the script's shuffles as one over its dataset."""


def completed(batch: LightBatch) -> Any:
    """Return the batch that the script's own dataset would have given."""
    absent = next(part for part in keras.tree.flatten(batch.value) if isinstance(part, Absent))
    made = batch.make(range(absent.shape[0]))
    convert = keras.ops.convert_to_tensor if keras.backend.backend() == "tensorflow" else np.asarray
    return keras.tree.map_structure(
        lambda part: convert(made[part.position]) if isinstance(part, Absent) else part, batch.value
    )


class LightIterator:
    """Takes the place of Keras's iterator. Whoever does not ask for `light` batches gets whole ones."""

    def __init__(self, start: Callable[[], Iterator[LightBatch]], starts_at_once: bool) -> None:
        self._start, self._batches = start, start() if starts_at_once else None

    def light(self) -> LightBatch:
        if self._batches is None:
            self._batches = self._start()
        return next(self._batches)

    def __iter__(self) -> "LightIterator":
        return self

    def __next__(self) -> Any:
        return completed(self.light())


def digest(*parts: Any) -> bytes:
    """Return 128 bits that tell these buffers from any others."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(len(part).to_bytes(8, "little"))
        hashed.update(part)
    return hashed.digest()[:_NAME_BYTES]


def bytes_in(array: Any) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def hashed_bytes_a_second() -> float:
    return 5e9 if keras.backend.backend() == "tensorflow" else 1e9


def row_names(array: Any) -> list[bytes]:
    """Return a name of 128 bits at most for the contents of each row."""
    array = np.asarray(array)
    if array.dtype == object:
        return [digest(*row) for row in array.reshape(len(array), -1)]
    rows = bytes_in(array).reshape(len(array), -1)
    if rows.shape[1] <= _NAME_BYTES:
        return [row.tobytes() for row in rows]
    # The choice depends on the size of a row alone, so that a row has one name in any batch.
    if (
        keras.backend.backend() != "tensorflow"
        or 32 * rows.shape[1] < _SMALL_BATCH_BYTES
        or rows.shape[1] % 2
    ):
        return [digest(row) for row in rows]
    tf = sys.modules["tensorflow"]
    with tf.device("/CPU:0"):
        halves = tf.fingerprint(rows.reshape(2 * len(rows), -1)).numpy()
    return [row.tobytes() for row in halves.reshape(len(rows), -1)]


def rows_in(parts: Sequence[Any]) -> int:
    """Return the number of examples in the flat parts of a batch, and at least 1."""
    return max(next((part.shape[0] for part in parts if len(getattr(part, "shape", ()))), 1) or 1, 1)
