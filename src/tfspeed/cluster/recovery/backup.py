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
from tfspeed.cluster.inputs.choice import InputChooser
from tfspeed.cluster.job import Refused
from tfspeed.cluster.launcher import backup_files
from tfspeed.cluster.recovery.callback_state import CallbackState, file_of, restore_file
from tfspeed.cluster.recovery.identity import EpochSums, Identity, alike, differing, step_digest
from tfspeed.cluster.replicas.callbacks import WRITERS, ReplicaCallback
from tfspeed.cluster.transport import batches
from tfspeed.internals.distribute import trainer
from tfspeed.internals.graph import graphs
from tfspeed.messages import say
from tfspeed.training.step.single_step import without_optionals

# Past epochs' input is read again for this long at most. After that, only their shuffles are moved on.
_MOST_REREADING_SECONDS = 120.0
_SUMMED_EPOCHS = 2
_AGAIN = "again"


@dataclass(frozen=True)
class BackupTarget:
    """Says where the chief keeps a fit's backup."""

    path: Path
    launch: Path  # this launch's own folder, whose name no other launch has
    identity: Identity | None  # only where a later launch may find the backup


class Backup(keras.callbacks.Callback):
    """Writes the backups on the chief, and restores one on every worker when the training begins."""

    def __init__(
        self,
        target: BackupTarget | None,
        replica_callback: ReplicaCallback,
        callbacks: Sequence[Any],
        epochs: list[Any],
        inputs: InputChooser,
        initial_epoch: int,
        start_again: Callable[[], NoReturn],
    ) -> None:
        # Only the chief has a target. `epochs` is empty until Keras makes its iterator over the data.
        super().__init__()
        self._target, self._team, self._replica_callback = target, inputs.team, replica_callback
        self._inputs = inputs
        self._callbacks, self._epochs, self._start_again = callbacks, epochs, start_again
        self._initial_epoch = self._epoch = initial_epoch
        self._identity = target.identity if target else None
        self._states: list[CallbackState | None] = []
        self._settings: dict[str, Any] = {}  # which a restore would silently override
        self._sums: list[EpochSums] = []
        self._step: tuple[Any, str] | None = None
        # A logger empties its file before we learn whether the training carries on.
        self._logs = [
            file_of(each, False) if isinstance(each, keras.callbacks.CSVLogger) else None
            for each in callbacks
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
            None if isinstance(each, WRITERS) and not hasattr(each, "best") else CallbackState(each)
            for each in self._callbacks
        ]
        self._settings["number of epochs"] = self.params["epochs"]
        path = self._target.path if self._target else None
        contents = [path.read_bytes()] if path is not None and path.exists() else []
        if not (contents := list(self._team.broadcast("the backup", None, contents)[1])):
            return
        try:
            with np.load(io.BytesIO(contents.pop())) as stored:
                metadata = json.loads(stored["notes"].tobytes())
                if not self._is_this_training(metadata, stored):
                    return
                self._restore(metadata, stored)
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile, tf.errors.InvalidArgumentError) as error:
            raise Refused(
                f"the backup {path or ''} is damaged or is another model's ({error}). "
                "Delete it to start afresh."
            ) from None
        self.resumed_at = self._epoch
        last = self.params["epochs"]
        trainer.set_initial_epoch(self.model, last if metadata["finished"] else self._epoch)
        self._read_past_epochs(metadata)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        is_summed = self._identity is not None and self._identity.has_unseen_input
        if is_summed and epoch - self._initial_epoch == len(self._sums) < _SUMMED_EPOCHS:
            self._sums.append(EpochSums())
            self._replica_callback.on_train_data = self._sums[-1].add

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._replica_callback.on_train_data = epoch + 1, None
        self._save(finished=bool(self.model.stop_training))

    def on_train_end(self, logs: Any = None) -> None:
        self._save(finished=True)

    def _save(self, finished: bool) -> None:
        target, steps = self._target, self._replica_callback.steps
        if target is None or (traced := steps("train").traced) is None:
            return
        arrays: list[Any] = []
        found = (file_of(each, finished) for each in self._callbacks)
        files = {number: file for number, file in enumerate(found) if file}
        metadata = {
            "epoch": self._epoch,
            "finished": finished,
            "settings": self._settings,
            "callbacks": [state.save(arrays) if state else {} for state in self._states],
            "files": {number: name for number, (name, _) in files.items()},
            "variables": len(traced.variables),
            "rows": steps("train").usual_rows,
            "launch": target.launch.name,
        }
        if self._identity is not None:
            metadata["identity"] = {
                "digests": self._identity.digests,
                "files": self._identity.files,
                "step": self._step_digest(),
                "epochs": [vars(each) for each in self._sums],
            }
        blobs = {
            "notes": json.dumps(metadata).encode(),
            "spec": graphs.encode_spec(traced.spec),
            **{f"file{number}": content for number, (_, content) in files.items()},
            **{f"variable{n}": batches.encode(each.value())[0] for n, each in enumerate(traced.variables)},
        }
        named: dict[str, Any] = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
        try:
            with replacing(target.path) as partial, partial.open("wb") as output:
                np.savez(output, *arrays, **named)
        except OSError as error:
            say(f"trains on with no backup of this fit: {target.path}: {error.strerror}")
            self._target = None

    def _step_digest(self) -> str:
        traced: Any = self._replica_callback.steps("train").traced
        if self._step is None or self._step[0] is not traced:
            self._step = traced, step_digest(traced)
        return self._step[1]

    def _earlier_identity(self, metadata: dict[str, Any]) -> dict[str, Any] | None:
        """Return the backup's identity, if an earlier launch has written it."""
        # Within one launch nothing is compared: a restart may draw anew what cannot be seeded.
        is_ours = self._target is None or metadata.get("launch") == self._target.launch.name
        return None if is_ours or self._identity is None else metadata.get("identity")

    def _is_this_training(self, metadata: dict[str, Any], stored: Any) -> bool:
        earlier, steps = self._earlier_identity(metadata), self._replica_callback.steps("train")
        settings = metadata.get("settings", {}).items()
        change = next((f"the {name}" for name, value in settings if self._settings.get(name) != value), None)
        if earlier is not None and self._identity is not None:
            change = change or self._identity.change_since(earlier)
        if not self._resumes_unless(change):
            return False
        spec = graphs.decode_spec(stored["spec"].tobytes())
        # An earlier fit's trace stays, as Keras's own would.
        if steps.traced is None or graphs.encode_spec(steps.traced.spec) != graphs.encode_spec(spec):
            steps.usual_rows = metadata.get("rows", 0)
            steps.prepare(spec)
        has_changed = earlier and earlier["step"] != self._step_digest()
        return self._resumes_unless("the model's step" if has_changed else None)

    def _resumes_unless(self, change: str | None) -> bool:
        if (change := self._team.broadcast("what has changed", change)[0]) is not None:
            self._set_aside(change)
        return change is None

    def _set_aside(self, change: str) -> None:
        if self._target is not None:
            kept = backup_files.set_aside(self._target.path)
            say(
                f"trains afresh, since {change} has changed. The old backup is {kept} until the job succeeds."
            )

    def _restore(self, metadata: dict[str, Any], stored: Any) -> None:
        traced: Any = self._replica_callback.steps("train").traced
        if metadata["variables"] != len(traced.variables):
            raise ValueError(f"it has {metadata['variables']} variables")
        for number, variable in enumerate(traced.variables):
            variable.assign(tf.io.parse_tensor(stored[f"variable{number}"].tobytes(), variable.dtype))
        for state, saved in zip(self._states, metadata["callbacks"], strict=True):
            if state is not None:
                state.restore(saved, stored)
        for number, (callback, file) in enumerate(zip(self._callbacks, self._logs, strict=True)):
            if self._team.is_chief and (name := metadata.get("files", {}).get(str(number))) is not None:
                file = name, stored[f"file{number}"].tobytes()
            if file is not None:
                with contextlib.suppress(OSError):  # The callback will meet the same error.
                    restore_file(callback, *file)
        self._sums = [EpochSums(**each) for each in metadata.get("identity", {}).get("epochs", ())]
        self._epoch = metadata["epoch"]

    def _read_past_epochs(self, metadata: dict[str, Any]) -> None:
        """Bring the input to where it was, and start again if its first epoch is not the backup's."""
        epochs, deadline = self._epochs[0], time.monotonic() + _MOST_REREADING_SECONDS

        def read(on_batch: Callable[[Any], None] | None = None) -> None:
            with self._inputs.reading_alone(needs_batches=on_batch is not None):
                trainer.read_an_epoch(
                    epochs, lambda: time.monotonic() < deadline, on_batch or (lambda _: None)
                )

        past, change = self._epoch - self._initial_epoch, None
        if self._team.is_chief and self._earlier_identity(metadata) and self._sums and past:
            now, past = EpochSums(), past - 1
            # A callback may have stopped the training within its first epoch.
            most = self._sums[0].batches if metadata["finished"] and not past else None
            read(lambda batch: None if now.batches == most else now.add(without_optionals(batch)))
            change = self._change_in(now) if time.monotonic() < deadline else None
        if (change := self._team.broadcast("the first epoch's data", change)[0]) is not None:
            if change != _AGAIN:
                self._set_aside(change)
            self._start_again()
        if self._team.is_chief:
            say(f"carries on from the backup made after epoch {self._epoch}.")
            if self._identity is not None and "identity" not in metadata:
                say("that backup is an older tfspeed's. Delete it if the data or the script has changed.")
            for _ in range(past):
                read()
            if time.monotonic() > deadline:
                say(
                    "reading the past epochs again took too long, so the input's random draws, "
                    "and its place in endless data, may differ from an unbroken run's."
                )
        position, _ = self._team.broadcast("the place in the data", trainer.position(epochs))
        if not self._team.is_chief:
            trainer.set_position(epochs, position)

    def _change_in(self, now: EpochSums) -> str | None:
        """Name what differs in the first epoch. A sum counts only if two readings agree on it."""
        assert self._target is not None
        assert self._identity is not None
        earlier = self._sums[0].sums
        if len(now.sums) != len(earlier):
            return "the data"
        positions = differing(earlier, now.sums)
        last_reading = self._target.launch / f"{self._target.path.stem}.json"
        if last_reading.exists():
            repeats = alike(now.sums, json.loads(last_reading.read_text()))
        else:
            repeats = alike(earlier, self._sums[1].sums if len(self._sums) > 1 else ())
        if any(repeats[position] for position in positions):
            return "the data"
        if not positions or self._identity.cannot_repeat or last_reading.exists():
            return None
        last_reading.write_text(json.dumps(now.sums))
        say("the first epoch's data is not the backup's. Starts again, to tell chance from a change.")
        return _AGAIN


def _rate(model: keras.Model) -> str | None:
    rate = getattr(model.optimizer, "learning_rate", None)  # a MultiOptimizer has none
    return None if rate is None else f"{float(rate):.4g}"
