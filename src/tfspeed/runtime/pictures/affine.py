"""Resample pictures with the bits of `scipy.ndimage.affine_transform`, a few thousand pixels at a time.

SciPy works out each pixel's place and weights again for every channel, one pixel after the other. Here they
are worked out once, for whole arrays, with the same float64 operations in the same order.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MODES, ORDERS = ("nearest", "constant", "reflect", "wrap"), (0, 1)
PIXELS_AT_ONCE = 1 << 15  # enough to make a call of NumPy worth its time, and few enough to stay in a cache
_ARRAYS, _MOST_SPARE_BYTES = 7, 8 << 20
_spare: list[np.ndarray] = []
_FARTHEST = 1e6  # of a matrix's entries: every place then fits an integer
_NEARLY_ZERO = 1e-15  # SciPy reflects a place that is less than this before the picture as if it were this


@dataclass(frozen=True)
class Resampling:
    mode: str
    order: int
    filler: float
    # Versions of SciPy differ in these two.
    shifts_first: bool = True
    clamps_places: bool = False


def matrix_of(drawn: Mapping[str, Any], height: int, width: int) -> np.ndarray | None:
    """Return the 2 x 3 matrix that gives the source of each row and column, or None if nothing moves."""
    steps = []
    if drawn["theta"] != 0:
        angle = np.deg2rad(drawn["theta"])
        cos, sin = np.cos(angle), np.sin(angle)
        steps.append((cos, -sin, 0, sin, cos, 0))
    if drawn["tx"] != 0 or drawn["ty"] != 0:
        steps.append((1, 0, drawn["tx"], 0, 1, drawn["ty"]))
    if drawn["shear"] != 0:
        angle = np.deg2rad(drawn["shear"])
        steps.append((1, -np.sin(angle), 0, 0, np.cos(angle), 0))
    if drawn["zx"] != 1 or drawn["zy"] != 1:
        steps.append((drawn["zx"], 0, 0, 0, drawn["zy"], 0))
    if not steps:
        return None
    there, back = _to_the_centre(height, width)
    # Keras multiplies with np.dot too, whose rounding is that of the machine's BLAS.
    whole = functools.reduce(np.dot, [_homogeneous(step) for step in steps])
    return np.asarray(np.dot(np.dot(there, whole), back).take(_AXES_SWAPPED))


_AXES_SWAPPED = np.array([[4, 3, 5], [1, 0, 2]])


def _homogeneous(entries: Sequence[float]) -> np.ndarray:
    return np.array((*entries, 0, 0, 1), np.float64).reshape(3, 3)


@functools.lru_cache(maxsize=16)
def _to_the_centre(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    down, across = height / 2 - 0.5, width / 2 - 0.5
    return _homogeneous((1, 0, down, 0, 1, across)), _homogeneous((1, 0, -down, 0, 1, -across))


def can_resample(planes: np.ndarray, matrix: np.ndarray) -> bool:
    """Return whether `resampled` serves. Past the edge it has other neighbours than SciPy, with no weight."""
    is_usual = planes.dtype in (np.float32, np.float64) and planes.size > 0 and min(planes.shape[1:]) > 1
    return bool(is_usual and abs(matrix).max() < _FARTHEST and np.isfinite(planes).all())


def resampled(pictures: Sequence[np.ndarray], matrices: np.ndarray, how: Resampling) -> np.ndarray:
    """Return the pictures, which have their channels first, each under its matrix."""
    count, (channels, height, width) = len(pictures), pictures[0].shape
    result = np.empty((count, channels, height, width), pictures[0].dtype)
    band = math.ceil(height / math.ceil(count * height * width / PIXELS_AT_ONCE))
    bordered = (channels, count, height + 2, width + 2)
    with _scratch(math.prod(bordered)) as planes, _scratch(_ARRAYS * count * band * width) as room:
        sources = _with_edges_repeated(pictures, planes.reshape(bordered))
        for top in range(0, height, band):
            rows = np.arange(top, min(top + band, height))
            arrays = room[: _ARRAYS * count * len(rows) * width].reshape(_ARRAYS, count, len(rows), width)
            _fill(result[:, :, top : top + band], rows, sources, matrices, how, arrays)
    return result


@contextlib.contextmanager
def _scratch(size: int) -> Iterator[np.ndarray]:
    """Lend room for so many numbers."""
    # tf.data has the C library give freed memory back at once, and new pages cost more than the arithmetic.
    room = np.empty(0)
    with contextlib.suppress(IndexError):
        room = _spare.pop()
    room = room if room.size >= size else np.empty(size)
    yield room[:size]
    if room.nbytes <= _MOST_SPARE_BYTES:
        _spare.append(room)


def _with_edges_repeated(pictures: Sequence[np.ndarray], planes: np.ndarray) -> np.ndarray:
    for number, picture in enumerate(pictures):
        planes[:, number, 1:-1, 1:-1] = picture
    planes[:, :, 0, 1:-1], planes[:, :, -1, 1:-1] = planes[:, :, 1, 1:-1], planes[:, :, -2, 1:-1]
    planes[..., 0], planes[..., -1] = planes[..., 1], planes[..., -2]
    return planes


def _fill(
    target: np.ndarray,
    rows: np.ndarray,
    sources: np.ndarray,
    matrices: np.ndarray,
    how: Resampling,
    arrays: np.ndarray,
) -> None:
    """Write these rows of each picture. Each of `arrays` has room for a number for each of their pixels."""
    down, across, lower, right, cells, columns, corners = arrays
    channels, count, tall, wide = sources.shape
    height, width, corners = tall - 2, wide - 2, corners.view(np.int64)
    _find_places(down, matrices[:, 0], rows, how)
    _find_places(across, matrices[:, 1], rows, how)
    outside = None
    if how.mode == "constant":
        outside = (down < 0) | (down > height - 1) | (across < 0) | (across > width - 1)
    upper, left = _weigh(down, height, how, cells, lower), _weigh(across, width, how, columns, right)
    cells *= wide
    cells += columns
    cells += ((np.arange(count) * tall + 1) * wide + 1.0)[:, None, None]
    corners[...] = cells
    neighbours = ((0, upper, left), (1, upper, right), (wide, lower, left), (wide + 1, lower, right))
    _blend(sources.reshape(channels, -1), corners, neighbours if how.order else (), target, (cells, columns))
    if outside is not None:
        np.copyto(target, np.float64(how.filler), where=outside[:, None])


def _find_places(places: np.ndarray, entries: np.ndarray, rows: np.ndarray, how: Resampling) -> None:
    """Write where along one axis each pixel of these rows comes from, by picture, row and column."""
    by_row, shift = entries[:, :1] * rows, entries[:, 2:]
    by_column = entries[:, 1:2] * np.arange(places.shape[2])
    np.add((by_row + shift if how.shifts_first else by_row)[:, :, None], by_column[:, None, :], out=places)
    if not how.shifts_first:
        places += shift[:, :, None]


def _weigh(
    places: np.ndarray, length: int, how: Resampling, cells: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Write the pixel before each place and the weight of the next. Its own weight replaces the place."""
    if how.mode in _FOLDS:
        outside = np.flatnonzero((places < 0) | (places > length - 1))
        places.put(outside, _FOLDS[how.mode](places.take(outside), length))
    elif how.clamps_places:
        places.clip(0, length - 1, out=places)
    if not how.order:
        places += 0.5
    np.floor(places, out=cells)
    if how.order:
        np.subtract(1.0, np.subtract(places, cells, out=places), out=places)
        np.subtract(1.0, places, out=second)
    cells.clip(-1, length - 1, out=cells)
    return places


def _reflected(places: np.ndarray, length: int) -> np.ndarray:
    period = 2 * length
    low = np.where(places < -period, places + period * np.trunc(-places / period), places)
    high = places - period * np.trunc(places / period)
    before = np.where(low < -length, low + period, np.maximum(-low, _NEARLY_ZERO) - 1)
    return np.where(places < 0, before, np.where(high >= length, period - high - 1, high))


def _wrapped(places: np.ndarray, length: int) -> np.ndarray:
    periods = np.trunc(places / (length - 1)) - (places < 0)
    return np.asarray(places - (length - 1) * periods)


_FOLDS: Mapping[str, Callable[[np.ndarray, int], np.ndarray]] = {"reflect": _reflected, "wrap": _wrapped}


def _blend(
    sources: np.ndarray,
    corners: np.ndarray,
    neighbours: Sequence[tuple[int, np.ndarray, np.ndarray]],
    target: np.ndarray,
    spare: tuple[np.ndarray, np.ndarray],
) -> None:
    """Write the weighted sum of each corner's neighbours, or without any the corner itself, into `target`."""
    total, term = spare
    for channel, source in enumerate(sources):
        if not neighbours:
            source.take(corners, out=total, mode="clip")
        for offset, down, across in neighbours:
            # In its default mode, take writes into a copy first.
            part = source[offset:].take(corners, out=term if offset else total, mode="clip")
            part *= down
            part *= across
            if offset:
                total += part
        np.add(total, 0.0, out=target[:, channel])  # SciPy's sum starts from zero, and so is never -0.
