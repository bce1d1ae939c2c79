"""Save a `fit` after each epoch, and take it up again where it was.

Keras's BackupAndRestore keeps weights only. Carrying on as if nothing had happened also takes the layers'
seeds, the callbacks' counters, the history, and the place of every shuffle.
"""

import contextlib
import io
import json
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.atomic import replacing
from tfspeed.cluster import batches
from tfspeed.cluster.callbacks import WRITERS, InStep
from tfspeed.cluster.job import Refused
from tfspeed.cluster.team import Team
from tfspeed.internals import distribute_trainer, graphs
from tfspeed.messages import say

# Past epochs' input is read again for this long at most. After that, only their shuffles are moved on.
_MOST_REREADING_SECONDS = 120.0


class Backup(keras.callbacks.Callback):
    def __init__(
        self,
        path: Path | None,
        team: Team,
        in_step: InStep,
        others: Sequence[Any],
        epochs: list[Any],
        first: int,
    ) -> None:
        """Only the chief has a `path`. `epochs` will hold Keras's iterator over the training data."""
        super().__init__()
        self._path, self._team, self._in_step, self._epochs, self._first = path, team, in_step, epochs, first
        self._others = [
            None if isinstance(other, WRITERS) and not hasattr(other, "best") else other for other in others
        ]
        self._at_start: list[dict[str, Any]] = []
        self._reached = first
        self._settings: dict[str, Any] = {}  # which a restore would silently override
        self.resumed_at: int | None = None
        if path is not None and path.exists():
            for logger in (other for other in others if isinstance(other, keras.callbacks.CSVLogger)):
                logger.append = True

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        # Before the script's own BackupAndRestore brings back a later one.
        self._settings.setdefault("learning rate", _rate(model))

    def on_train_begin(self, logs: Any = None) -> None:
        self._at_start = [dict(vars(other)) if other else {} for other in self._others]
        self._settings["number of epochs"] = self.params["epochs"]
        held = [self._path.read_bytes()] if self._path is not None and self._path.exists() else []
        if not (held := list(self._team.tell("the backup", None, held)[1])):
            return
        try:
            with np.load(io.BytesIO(held.pop())) as stored:
                finished = self._restore(stored)
        except (KeyError, ValueError, zipfile.BadZipFile, tf.errors.InvalidArgumentError) as error:
            raise Refused(
                f"the backup {self._path or ''} is damaged or is another model's ({error}). "
                "Delete it to start afresh."
            ) from None
        self.resumed_at = self._reached
        distribute_trainer.set_initial_epoch(self.model, self.params["epochs"] if finished else self._reached)
        self._read_past_epochs()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._reached = epoch + 1
        self._save(finished=bool(self.model.stop_training))

    def on_train_end(self, logs: Any = None) -> None:
        self._save(finished=True)

    def _save(self, finished: bool) -> None:
        if self._path is None or (traced := self._in_step.steps("train").traced) is None:
            return
        arrays: list[Any] = []
        states = [
            _state(other, at_start, arrays)
            for other, at_start in zip(self._others, self._at_start, strict=True)
        ]
        notes = {
            "epoch": self._reached,
            "finished": finished,
            "settings": self._settings,
            "callbacks": states,
            "variables": len(traced.variables),
            "rows": self._in_step.steps("train").usual_rows,
        }
        blobs = {
            "notes": json.dumps(notes).encode(),
            "spec": graphs.encode_spec(traced.spec),
            **{
                f"variable{n}": batches.encode(variable.value())[0]
                for n, variable in enumerate(traced.variables)
            },
        }
        named: dict[str, Any] = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
        try:
            with replacing(self._path) as partial, partial.open("wb") as file:
                np.savez(file, *arrays, **named)
        except OSError as error:
            say(f"trains on with no backup of this fit: {self._path}: {error.strerror}")
            self._path = None

    def _restore(self, stored: Any) -> bool:
        notes, steps = json.loads(stored["notes"].tobytes()), self._in_step.steps("train")
        for name, then in notes.get("settings", {}).items():
            if (now := self._settings.get(name)) != then:
                raise Refused(
                    f"the backup {self._path or ''} is of a training whose {name} was {then}, not {now}. "
                    "Delete it to start afresh."
                )
        steps.usual_rows = notes.get("rows", 0)
        steps.prepare(graphs.decode_spec(stored["spec"].tobytes()))
        assert steps.traced is not None
        if notes["variables"] != len(steps.traced.variables):
            raise ValueError(f"it has {notes['variables']} variables")
        for number, variable in enumerate(steps.traced.variables):
            variable.assign(tf.io.parse_tensor(stored[f"variable{number}"].tobytes(), variable.dtype))
        for other, state in zip(self._others, notes["callbacks"], strict=True):
            if "min_delta" in state:
                distribute_trainer.settle_direction(other)
            for name, encoded in state.items() if other else ():
                value, held = _decoded(encoded, stored), vars(other).get(name)
                # The script may hold the same list or dict under a name of its own.
                if isinstance(held, list) and isinstance(value, list):
                    held[:] = value
                elif isinstance(held, dict) and isinstance(value, dict):
                    held.update(value)
                else:
                    vars(other)[name] = value
        self._reached = notes["epoch"]
        return notes["finished"]

    def _read_past_epochs(self) -> None:
        epochs, deadline = self._epochs[0], time.monotonic() + _MOST_REREADING_SECONDS
        if self._team.is_chief:
            say(f"carries on from the backup made after epoch {self._reached}.")
            for _ in range(self._first, self._reached):
                distribute_trainer.read_an_epoch(epochs, lambda: time.monotonic() < deadline)
            if time.monotonic() > deadline:
                say(
                    "reading the past epochs again took too long, so the input's random draws, "
                    "and its place in endless data, may differ from an unbroken run's."
                )
        position, _ = self._team.tell("the place in the data", distribute_trainer.position(epochs))
        if not self._team.is_chief:
            distribute_trainer.follow(epochs, position)


def _rate(model: keras.Model) -> str | None:
    rate = getattr(model.optimizer, "learning_rate", None)  # a MultiOptimizer has none
    return None if rate is None else f"{float(rate):.4g}"


def _state(callback: Any, at_start: dict[str, Any], arrays: list[Any]) -> dict[str, Any]:
    """Its numbers, strings and arrays, and lists and dicts of them, where they can have changed."""
    state = {}
    for name, value in vars(callback).items() if callback else ():
        if name not in distribute_trainer.SET_ON_CALLBACKS and (
            isinstance(value, list | dict) or value is not at_start.get(name)
        ):
            own = list(arrays)
            with contextlib.suppress(TypeError):
                state[name], arrays[:] = _encoded(value, own), own
    return state


def _encoded(value: Any, arrays: list[Any]) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return {"tuple" if isinstance(value, tuple) else "list": [_encoded(item, arrays) for item in value]}
    if isinstance(value, dict):
        return {"dict": [_encoded(item, arrays) for item in value.items()]}
    raise TypeError(type(value))


def _decoded(encoded: Any, stored: Any) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    [(kind, content)] = encoded.items()
    if kind == "array":
        return stored[f"arr_{content}"][()]
    return {"list": list, "tuple": tuple, "dict": dict}[kind](_decoded(item, stored) for item in content)
