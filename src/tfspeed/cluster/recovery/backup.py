"""Save a `fit` after each epoch, and take it up again where it was, if it is still the same training.

Keras's BackupAndRestore keeps weights only. Carrying on as if nothing had happened also takes the layers'
seeds, the callbacks' counters and files, the history, and the place of every shuffle.
"""

import contextlib
import io
import json
import time
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tfspeed.atomic import replacing
from tfspeed.cluster.job import Refused
from tfspeed.cluster.recovery import backup_files, callback_files
from tfspeed.cluster.recovery.callback_state import CallbackState
from tfspeed.cluster.recovery.epoch_sums import EpochSums, alike, differing
from tfspeed.cluster.recovery.identity import Identity, step_digest
from tfspeed.cluster.replicas.callbacks import WRITERS, InStep
from tfspeed.cluster.transport import batches
from tfspeed.cluster.transport.team import Team
from tfspeed.internals.distribute import distribute_trainer
from tfspeed.internals.graph import graphs
from tfspeed.messages import say
from tfspeed.training.step.stepper import plain

# Past epochs' input is read again for this long at most. After that, only their shuffles are moved on.
_MOST_REREADING_SECONDS = 120.0
_SUMMED_EPOCHS = 2
_AGAIN = "again"


@dataclass(frozen=True)
class Keeping:
    """Where the chief keeps a fit's backup."""

    path: Path
    launch: Path  # the folder of this launch's notes, whose name no other launch has
    identity: Identity | None  # only where a later launch may find the backup


class Backup(keras.callbacks.Callback):
    def __init__(
        self,
        keeping: Keeping | None,
        team: Team,
        in_step: InStep,
        others: Sequence[Any],
        epochs: list[Any],
        first: int,
        start_again: Callable[[], NoReturn],
    ) -> None:
        """Only the chief has a `keeping`. `epochs` will hold Keras's iterator over the training data."""
        super().__init__()
        self._keeping, self._team, self._in_step = keeping, team, in_step
        self._others, self._epochs, self._first, self._start_again = others, epochs, first, start_again
        self._identity = keeping.identity if keeping else None
        self._states: list[CallbackState | None] = []
        self._reached = first
        self._settings: dict[str, Any] = {}  # which a restore would silently override
        self._sums: list[EpochSums] = []
        self._step: tuple[Any, str] | None = None
        # A logger empties its file before we learn whether the training carries on.
        self._logs = [
            callback_files.file_of(other, False) if isinstance(other, keras.callbacks.CSVLogger) else None
            for other in others
        ]
        self.resumed_at: int | None = None

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        # Before the script's own BackupAndRestore brings back later ones.
        if "learning rate" not in self._settings:
            self._settings["learning rate"] = _rate(model)
            if self._identity is not None:
                self._identity.add_weights(model)

    def on_train_begin(self, logs: Any = None) -> None:
        self._states = [
            None if isinstance(other, WRITERS) and not hasattr(other, "best") else CallbackState(other)
            for other in self._others
        ]
        self._settings["number of epochs"] = self.params["epochs"]
        path = self._keeping.path if self._keeping else None
        held = [path.read_bytes()] if path is not None and path.exists() else []
        if not (held := list(self._team.tell("the backup", None, held)[1])):
            return
        try:
            with np.load(io.BytesIO(held.pop())) as stored:
                notes = json.loads(stored["notes"].tobytes())
                if not self._is_this_training(notes, stored):
                    return
                self._restore(notes, stored)
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile, tf.errors.InvalidArgumentError) as error:
            raise Refused(
                f"the backup {path or ''} is damaged or is another model's ({error}). "
                "Delete it to start afresh."
            ) from None
        self.resumed_at = self._reached
        last = self.params["epochs"]
        distribute_trainer.set_initial_epoch(self.model, last if notes["finished"] else self._reached)
        self._read_past_epochs(notes)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        is_summed = self._identity is not None and self._identity.has_unseen_input
        if is_summed and epoch - self._first == len(self._sums) < _SUMMED_EPOCHS:
            self._sums.append(EpochSums())
            self._in_step.on_train_data = self._sums[-1].add

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._reached, self._in_step.on_train_data = epoch + 1, None
        self._save(finished=bool(self.model.stop_training))

    def on_train_end(self, logs: Any = None) -> None:
        self._save(finished=True)

    def _save(self, finished: bool) -> None:
        if (keeping := self._keeping) is None or (traced := self._in_step.steps("train").traced) is None:
            return
        arrays: list[Any] = []
        files = {
            n: file for n, each in enumerate(self._others) if (file := callback_files.file_of(each, finished))
        }
        notes = {
            "epoch": self._reached,
            "finished": finished,
            "settings": self._settings,
            "callbacks": [state.save(arrays) if state else {} for state in self._states],
            "files": {number: name for number, (name, _) in files.items()},
            "variables": len(traced.variables),
            "rows": self._in_step.steps("train").usual_rows,
            "launch": keeping.launch.name,
        }
        if self._identity is not None:
            notes["identity"] = {
                "digests": self._identity.digests,
                "files": self._identity.files,
                "step": self._step_digest(),
                "epochs": [vars(each) for each in self._sums],
            }
        blobs = {
            "notes": json.dumps(notes).encode(),
            "spec": graphs.encode_spec(traced.spec),
            **{f"file{number}": content for number, (_, content) in files.items()},
            **{f"variable{n}": batches.encode(each.value())[0] for n, each in enumerate(traced.variables)},
        }
        named: dict[str, Any] = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
        try:
            with replacing(keeping.path) as partial, partial.open("wb") as output:
                np.savez(output, *arrays, **named)
        except OSError as error:
            say(f"trains on with no backup of this fit: {keeping.path}: {error.strerror}")
            self._keeping = None

    def _step_digest(self) -> str:
        traced = self._in_step.steps("train").traced
        assert traced is not None
        if self._step is None or self._step[0] is not traced:
            self._step = traced, step_digest(traced)
        return self._step[1]

    def _earlier_identity(self, notes: dict[str, Any]) -> dict[str, Any] | None:
        """Within one launch nothing is compared: a restart may draw anew what cannot be seeded."""
        is_ours = self._keeping is None or notes.get("launch") == self._keeping.launch.name
        return None if is_ours or self._identity is None else notes.get("identity")

    def _is_this_training(self, notes: dict[str, Any], stored: Any) -> bool:
        then, steps = self._earlier_identity(notes), self._in_step.steps("train")
        settings = notes.get("settings", {}).items()
        change = next((f"the {name}" for name, value in settings if self._settings.get(name) != value), None)
        if then is not None and self._identity is not None:
            change = change or self._identity.change_since(then)
        if not self._goes_on_after(change):
            return False
        spec = graphs.decode_spec(stored["spec"].tobytes())
        # An earlier fit's trace stays, as Keras's own would.
        if steps.traced is None or graphs.encode_spec(steps.traced.spec) != graphs.encode_spec(spec):
            steps.usual_rows = notes.get("rows", 0)
            steps.prepare(spec)
        return self._goes_on_after(
            "the model's step" if then and then["step"] != self._step_digest() else None
        )

    def _goes_on_after(self, change: str | None) -> bool:
        if (change := self._team.tell("what has changed", change)[0]) is not None:
            self._set_aside(change)
        return change is None

    def _set_aside(self, change: str) -> None:
        if self._keeping is not None:
            kept = backup_files.set_aside(self._keeping.path)
            say(
                f"trains afresh, since {change} has changed. The old backup is {kept} until the job succeeds."
            )

    def _restore(self, notes: dict[str, Any], stored: Any) -> None:
        traced = self._in_step.steps("train").traced
        assert traced is not None
        if notes["variables"] != len(traced.variables):
            raise ValueError(f"it has {notes['variables']} variables")
        for number, variable in enumerate(traced.variables):
            variable.assign(tf.io.parse_tensor(stored[f"variable{number}"].tobytes(), variable.dtype))
        for state, saved in zip(self._states, notes["callbacks"], strict=True):
            if state is not None:
                state.restore(saved, stored)
        for number, (other, file) in enumerate(zip(self._others, self._logs, strict=True)):
            if self._team.is_chief and (name := notes.get("files", {}).get(str(number))) is not None:
                file = name, stored[f"file{number}"].tobytes()
            if file is not None:
                with contextlib.suppress(OSError):  # The callback will meet the same error.
                    callback_files.restore(other, *file)
        self._sums = [EpochSums(**each) for each in notes.get("identity", {}).get("epochs", ())]
        self._reached = notes["epoch"]

    def _read_past_epochs(self, notes: dict[str, Any]) -> None:
        epochs, deadline = self._epochs[0], time.monotonic() + _MOST_REREADING_SECONDS

        def read(on_batch: Callable[[Any], None] = lambda batch: None) -> None:
            distribute_trainer.read_an_epoch(epochs, lambda: time.monotonic() < deadline, on_batch)

        past, change = self._reached - self._first, None
        if self._team.is_chief and self._earlier_identity(notes) and self._sums and past:
            now, past = EpochSums(), past - 1
            # A callback may have stopped the training within its first epoch.
            most = self._sums[0].batches if notes["finished"] and not past else None
            read(lambda batch: None if now.batches == most else now.add(plain(batch)))
            change = self._change_in(now) if time.monotonic() < deadline else None
        if (change := self._team.tell("the first epoch's data", change)[0]) is not None:
            if change != _AGAIN:
                self._set_aside(change)
            self._start_again()
        if self._team.is_chief:
            say(f"carries on from the backup made after epoch {self._reached}.")
            if self._identity is not None and "identity" not in notes:
                say("that backup is an older tfspeed's. Delete it if the data or the script has changed.")
            for _ in range(past):
                read()
            if time.monotonic() > deadline:
                say(
                    "reading the past epochs again took too long, so the input's random draws, "
                    "and its place in endless data, may differ from an unbroken run's."
                )
        position, _ = self._team.tell("the place in the data", distribute_trainer.position(epochs))
        if not self._team.is_chief:
            distribute_trainer.follow(epochs, position)

    def _change_in(self, now: EpochSums) -> str | None:
        """A sum that is not the backup's shows a change only if two readings of one input agree on it."""
        assert self._keeping is not None
        assert self._identity is not None
        then = self._sums[0].sums
        if len(now.sums) != len(then):
            return "the data"
        places = differing(then, now.sums)
        last_reading = self._keeping.launch / f"{self._keeping.path.stem}.json"
        if last_reading.exists():
            repeats = alike(now.sums, json.loads(last_reading.read_text()))
        else:
            repeats = alike(then, self._sums[1].sums if len(self._sums) > 1 else ())
        if any(repeats[place] for place in places):
            return "the data"
        if not places or self._identity.cannot_repeat or last_reading.exists():
            return None
        last_reading.write_text(json.dumps(now.sums))
        say("the first epoch's data is not the backup's. Starts again, to tell chance from a change.")
        return _AGAIN


def _rate(model: keras.Model) -> str | None:
    rate = getattr(model.optimizer, "learning_rate", None)  # a MultiOptimizer has none
    return None if rate is None else f"{float(rate):.4g}"
