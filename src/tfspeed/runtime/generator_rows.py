"""Take rows from a user's generator with the same calls as TensorFlow, in a small part of its time.

TensorFlow spends about 0.1 ms on checking and converting each row. Plain rows are converted here. Any other
is left to TensorFlow's own code, which also raises the error for a wrong one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.internals.data.generators import GeneratorState

# Converting one of these runs no code of the user's, unless a list holds other things.
_PLAIN = frozenset({np.ndarray, np.memmap, int, float, bool, list, tuple, *np.sctypeDict.values()})
_NO_ROW = object()


class _Cursor:
    """Takes the place of the generator's iterator, and holds what a chunk has met and could not take."""

    def __init__(self, rows: Iterator[Any]) -> None:
        self.rows, self.count, self.has_ended = rows, 0, False
        self.odd_row: Any = _NO_ROW
        self.error: BaseException | None = None

    def __iter__(self) -> "_Cursor":
        return self

    def __next__(self) -> Any:
        if self.has_ended:
            self.has_ended = False
            raise StopIteration
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None
        row, self.odd_row = self.odd_row, _NO_ROW
        return next(self.rows) if row is _NO_ROW else row


class RowReader:
    """Gives the elements of one `from_generator`, singly or in chunks."""

    def __init__(self, state: GeneratorState, specs: Sequence[tf.TensorSpec]) -> None:
        self._state, self._flatten = state, state.flattening()
        self._types = [np.dtype(spec.dtype.as_numpy_dtype) for spec in specs]
        self._shapes = [None if spec.shape.rank is None else tuple(spec.shape) for spec in specs]

    def one(self, number: np.ndarray) -> list[np.ndarray]:
        row = next(self._state.iterator(int(number)))
        if (parts := self._plain_parts(row)) is None:
            return self._state.converted(row)
        return [np.asarray(part, kind, order="C") for part, kind in zip(parts, self._types, strict=True)]

    def chunk(self, size: int, lead: int, number: np.ndarray) -> list[np.ndarray]:
        """Return rows, stacked. A chunk ends where `lead` and a multiple of `size` have been read."""
        if type(cursor := self._state.iterator(int(number))) is not _Cursor:
            self._state.replace_iterator(int(number), cursor := _Cursor(cursor))
        wanted = (lead - cursor.count) % size or size
        row = next(cursor)
        cursor.count += 1
        if (parts := self._plain_parts(row)) is None:
            return [part[np.newaxis] for part in self._state.converted(row)]
        columns = [
            np.empty((wanted, *(shape or ())), kind)
            for shape, kind in zip(self._shapes, self._types, strict=True)
        ]
        filled = 0
        while parts is not None:
            for column, part in zip(columns, parts, strict=True):
                column[filled] = part
            if (filled := filled + 1) == wanted:
                break
            parts = self._following(cursor)
        cursor.count += filled - 1
        return [column[:filled] for column in columns]

    def _following(self, cursor: _Cursor) -> list[Any] | None:
        """Return the next row's parts, or leave what came in its place to the next chunk."""
        try:
            row = next(cursor.rows)
        except StopIteration:
            cursor.has_ended = True
        except BaseException as error:  # noqa: BLE001  It is raised once the rows before it are out.
            cursor.error = error
        else:
            if (parts := self._plain_parts(row)) is not None:
                return parts
            cursor.odd_row = row
        return None

    def _plain_parts(self, row: Any) -> list[Any] | None:
        """Return arrays that have the declared shapes and need only a cast, and bytes for strings."""
        found: list[Any] = []
        try:
            for part, kind, shape in zip(self._flatten(row), self._types, self._shapes, strict=True):
                if kind.kind == "O":
                    if shape != () or type(part) not in (bytes, str, np.bytes_, np.str_):
                        return None
                    # NumPy's own `item` would drop the zeros at a string's end.
                    found.append(part.encode() if isinstance(part, str) else bytes(part))
                    continue
                if type(part) not in _PLAIN or (array := np.asarray(part)).dtype.kind not in "biuf":
                    return None
                if kind.kind not in "biuf" or (array.shape != shape and not _fits(array.shape, shape)):
                    return None
                found.append(array)
        except (TypeError, ValueError):
            return None
        return found


def _fits(sizes: tuple[int, ...], shape: tuple[int | None, ...] | None) -> bool:
    return shape is None or (
        len(sizes) == len(shape) and all(n in (m, None) for m, n in zip(sizes, shape, strict=True))
    )
