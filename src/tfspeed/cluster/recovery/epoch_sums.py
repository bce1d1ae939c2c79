"""Checksums over an epoch's rows, which change with the data and not with rounding."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tfspeed.cluster.transport import batches

# As a share of the sum of the magnitudes. A rewritten pipeline may round its floats differently.
_ROUNDING, _EXACT = 1e-5, 1e-11
_SUMS_A_PART = 3

Sum = Sequence[float]  # its value, and by how much another reading may differ


@dataclass
class EpochSums:
    """Turns each row of each part of a batch into a number, and keeps three sums for each part.

    They are the plain sum, that of the products with the first part's, and one weighted by position.
    """

    sums: list[list[float]] = field(default_factory=list)
    batches: int = 0

    def add(self, batch: Any) -> None:
        parts = [_numbers(part) for part in tf.nest.flatten(batch) if part is not None]
        self.batches += 1
        self.sums += [[0.0, 0.0] for _ in range(_SUMS_A_PART * len(parts) - len(self.sums))]
        for position, (values, tolerance) in enumerate(parts):
            first, first_tolerance = parts[0] if len(parts[0][0]) == len(values) else (values, tolerance)
            weights = 1.5 + np.cos((np.arange(len(values)) + 1.0) ** 2 * self.batches)
            added = (
                (values, tolerance),
                (values * first, tolerance * abs(first) + first_tolerance * abs(values)),
                (values * weights, tolerance * weights),
            )
            for total, terms in zip(self.sums[_SUMS_A_PART * position :], added, strict=False):
                total[:] = [old + float(new.sum()) for old, new in zip(total, terms, strict=True)]


def differing(first: Sequence[Sum], second: Sequence[Sum]) -> list[int]:
    """List the positions of the sums that differ. There are none for the same rows in another order."""
    positions = [position for position, is_same in enumerate(alike(first, second)) if not is_same]
    return positions if any((position + 1) % _SUMS_A_PART for position in positions) else []


def alike(first: Sequence[Sum], second: Sequence[Sum]) -> list[bool]:
    """Return for each of the first sums whether the second has it too."""
    if len(first) != len(second):
        return [False] * len(first)
    return [abs(one[0] - other[0]) <= one[1] + other[1] for one, other in zip(first, second, strict=True)]


def _numbers(part: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return a number for each row, and by how much rounding may move it."""
    if not isinstance(part, tf.Tensor) or not part.shape.rank or not part.shape.num_elements():
        values = np.array([zlib.crc32(b"".join(batches.encode(part))) / 2**32])
    elif part.dtype.is_floating:
        rows = np.nan_to_num(np.asarray(part, np.float32).reshape(part.shape[0], -1), posinf=9, neginf=-9)
        weights = 1.5 + np.cos(np.arange(rows.shape[1], dtype=np.float32)) / 2
        values, sizes = (np.einsum("ij,j", each, weights, dtype=np.float64) for each in (rows, abs(rows)))
        return values, sizes * _ROUNDING
    else:
        values = tf.fingerprint(part).numpy().view(np.uint64)[:, 0] / 2.0**64
    return values, values * _EXACT
