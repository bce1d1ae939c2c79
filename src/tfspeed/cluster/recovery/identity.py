"""Hash what a `fit` was given, so that a later launch can tell whether a backup is of the same training."""

import hashlib
import json
import uuid
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.adapters.calls import ModelCall, is_dataset
from tfspeed.adapters.step_effects import nodes_of
from tfspeed.cluster.recovery import user_code
from tfspeed.cluster.recovery.data_digest import DataDigest, node_digest
from tfspeed.cluster.replicas.tracing import TracedStep
from tfspeed.cluster.transport import batches
from tfspeed.messages import say
from tfspeed.training.callbacks import listed

# As a share of the sum of the magnitudes. A rewritten pipeline may round its floats differently.
_ROUNDING, _EXACT = 1e-5, 1e-11
_SUMS_A_PART = 3

Sum = Sequence[float]  # its value, and by how much another reading may differ
_DATA = ("x", "y", "sample_weight", "class_weight", "validation_data")
_NO_SETTINGS = (*_DATA, "callbacks", "verbose")
_STOP_OR_SET_RATE = (keras.callbacks.EarlyStopping, keras.callbacks.ReduceLROnPlateau)


@dataclass
class Identity:
    digests: dict[str, str]  # by the words for what has changed
    files: dict[str, str] = field(default_factory=dict)
    has_unseen_input: bool = False  # a pipeline or a loader may read more than we have found
    cannot_repeat: bool = False  # its pipeline draws without a seed, and calls no Python

    @classmethod
    def of(cls, call: ModelCall, backup_folder: str, plan: str | None) -> "Identity":
        """Hash a call of `fit`, before anything has read its data."""
        training, x = DataDigest(backup_folder), call.arguments.get("x")
        cannot_repeat = has_unseen_input = False
        try:
            training.add(x)
            cannot_repeat = training.draws and not training.calls_python
            has_unseen_input = is_dataset(x) or training.calls_python
            training.add([call.arguments.get(name) for name in _DATA[1:]])
        except (OSError, RuntimeError, TypeError, ValueError, tf.errors.OpError) as error:
            say(f"a later launch will train this fit afresh, since its data cannot be looked at: {error!r}")
            training.add(uuid.uuid4().int)
        settings = {name: value for name, value in call.arguments.items() if name not in _NO_SETTINGS}
        digests = {
            "the script": user_code.digest(call.caller),
            "the data": training.hexdigest(),
            "an argument of fit": _digest([json.dumps(settings, sort_keys=True, default=str)]),
            "a callback": _digest(map(_settings_of, listed(call.arguments))),
            "the plan": _digest([Path(plan).read_bytes()] if plan else []),
        }
        return cls(digests, training.named, has_unseen_input, cannot_repeat)

    def add_weights(self, model: keras.Model) -> None:
        """Hash the first weights of a built model. They are drawn from the job's seed, or loaded."""
        self.digests.setdefault("the model", _digest(np.asarray(w.numpy()) for w in model.weights))

    def change_since(self, stored: Mapping[str, Any]) -> str | None:
        """Name the first thing that differs from a stored identity."""
        for name, digest in self.digests.items():
            if stored["digests"].get(name, digest) != digest:
                return name
        changed = (name for name, digest in self.files.items() if stored["files"].get(name, digest) != digest)
        return next(changed, None)


def step_digest(traced: TracedStep) -> str:
    """Hash the ops and constants of a step, among them the loss and the optimizer's settings."""
    return _digest(sorted({node_digest(node) for _, node in nodes_of(traced.graph)}))


def _settings_of(callback: Any) -> object:
    """Return the settings of a callback that stops the training or sets its rate, or else None."""
    # A script's own callback may hold a time or a name that differs in every run.
    found: Iterable[Any] = vars(callback).values() if isinstance(callback, _STOP_OR_SET_RATE) else ()
    schedule = callback.schedule if isinstance(callback, keras.callbacks.LearningRateScheduler) else None
    if user_code.is_function(schedule):
        named = map(schedule.__globals__.get, user_code.names_in(schedule.__code__))
        found = [*user_code.cells_of(schedule), *named]
    return [value for value in found if isinstance(value, int | float | str)] or None


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype != object:
            digest.update(repr(part.shape).encode() + part.tobytes())
        elif part is not None:
            digest.update(repr(part).encode())
    return digest.hexdigest()


@dataclass
class EpochSums:
    """Turns each row of each part of a batch into a number, and keeps three sums for each part.

    They are the plain sum, that of the products with the first part's, and one weighted by position. They
    change with the data, and not with rounding.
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
