"""Choose which of the script's callbacks run on a worker, and add the one that keeps the workers in step."""

import collections
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters.train_function import Replacement, StepKind
from tfspeed.cluster.files.folders import FolderIdentity, folder_at, full_name
from tfspeed.cluster.replicas.devices import Replicas
from tfspeed.cluster.replicas.steps import ReplicatedStep, StepCounts
from tfspeed.cluster.replicas.xla import XlaUse
from tfspeed.cluster.transport.team import Team
from tfspeed.internals.distribute import trainer
from tfspeed.internals.keras import step_traces
from tfspeed.training.step.single_step import StepTransform

# It is new in Keras 3.14.
ORBAX = (keras.callbacks.OrbaxCheckpoint,) if hasattr(keras.callbacks, "OrbaxCheckpoint") else ()
WRITERS = (
    *ORBAX,
    keras.callbacks.BackupAndRestore,
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)
_TARGETS = (
    (ORBAX, "directory"),
    (keras.callbacks.CSVLogger, "filename"),
    (keras.callbacks.ModelCheckpoint, "filepath"),
    (keras.callbacks.TensorBoard, "log_dir"),
)
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


class ReplicaCallback(keras.callbacks.Callback):
    """Replaces the model's step functions with replicated ones, and stops a worker when the chief stops."""

    def __init__(self, model: Any, replicas: Replicas, allowed: Collection[str]) -> None:
        super().__init__()
        self.set_model(model)
        self._replicas, self._team, self._allowed = replicas, replicas.team, allowed
        self._replacements: dict[StepKind, Replacement] = {}
        self._predictions_ended = False
        self.transforms: Sequence[StepTransform] = ()  # of the train step, in this call only
        self.xla: bool | None = None  # likewise; by default as the script has compiled the model
        self.on_train_data: Callable[[Any], None] | None = None
        self.used: dict[StepKind, ReplicatedStep] = {}
        self.counts: dict[StepKind, StepCounts] = collections.defaultdict(StepCounts)

    def steps(self, kind: StepKind) -> ReplicatedStep:
        """Return the replicated step of this kind, and put it in place of Keras's function."""
        if kind not in self._replacements or not self._replacements[kind].is_installed:
            getattr(self.model, f"make_{kind}_function")()
            replacement = self._replacements[kind] = Replacement(self.model, kind)
            transforms = self.transforms if kind == "train" else ()
            is_written = bool(self.model.jit_compile)
            is_on = self.xla if kind == "train" and self.xla is not None else is_written
            xla = XlaUse(is_on, is_written) if is_on or is_written else None
            steps = ReplicatedStep(self.model, kind, self._replicas, self._allowed, transforms, xla)
            if not transforms and is_on == is_written:
                # Its traces last as long as Keras's own function, so `compile` starts afresh.
                steps = step_traces.side_table(replacement.original, ReplicatedStep, steps)
            steps.counts, self.used[kind] = self.counts[kind], steps
            replacement.handler = self._predict if kind == "predict" else steps.on_iterator
        return self.used[kind]

    def restore(self, *kinds: StepKind) -> None:
        for kind in self._replacements.keys() & (kinds or self._replacements):
            self._replacements.pop(kind).restore()

    def _stop_with_chief(self, kind: StepKind) -> None:
        flag = _STOP_FLAGS[kind]
        setattr(self.model, flag, self._team.broadcast(flag, bool(getattr(self.model, flag, False)))[0])

    def on_train_begin(self, logs: Any = None) -> None:
        # The script's own BackupAndRestore runs on the chief.
        first, _ = self._team.broadcast("the first epoch", trainer.initial_epoch(self.model))
        trainer.set_initial_epoch(self.model, first)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.steps("train").on_data = self.on_train_data

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._stop_with_chief("train")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._stop_with_chief("train")
        self.steps("train").refuse_drift()

    def on_train_end(self, logs: Any = None) -> None:
        self.steps("train").equalize()

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.steps("test")

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._stop_with_chief("test")

    def on_test_end(self, logs: Any = None) -> None:
        self.restore("test")

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.steps("predict")

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        self._stop_with_chief("predict")

    def on_predict_end(self, logs: Any = None) -> None:
        # Only the chief's Keras can have noticed the end of data of unknown length.
        if not self._predictions_ended:
            self._team.broadcast("predictions", 0)

    def _predict(self, data: Sequence[Any]) -> Any:
        count, _ = self._team.broadcast("predictions", len(data))
        if not count:
            self._predictions_ended = True
            raise StopIteration
        outputs = [output for batch in data[:count] for output in self.used["predict"].on_batch(batch)]
        if count == 1:
            return outputs[0]
        return tf.nest.map_structure(lambda *each: trainer.join(list(each)), *outputs)


def _target(callback: Any) -> str | None:
    """Return the file or folder that one of Keras's writers leaves behind."""
    for kind, attribute in _TARGETS:
        if isinstance(callback, kind):
            return full_name(str(getattr(callback, attribute)))
    return None


def own_writers(callbacks: Sequence[Any], team: Team) -> list[Any]:
    """Pick Keras's writers whose files the chief does not write for this worker.

    They have another name than the chief's, or lie on another host's own disk.
    """
    targets = [(each, target) for each in callbacks if (target := _target(each))]
    chiefs, _ = team.broadcast("the writers", {target: _nearest_folder(target) for _, target in targets})

    def is_own(callback: Any, target: str) -> bool:
        if target not in chiefs:
            return True
        if "://" in target or team.task.local_rank or isinstance(callback, keras.callbacks.TensorBoard):
            return False
        path, folder = chiefs[target]
        return (here := folder_at(path)) is None or not here.is_same_as(FolderIdentity(*folder))

    return [each for each, target in targets if is_own(each, target)]


def _nearest_folder(target: str) -> tuple[str, FolderIdentity] | None:
    parents = map(str, Path(target).parents)
    return next(((path, found) for path in parents if (found := folder_at(path))), None)


def for_worker(callbacks: Sequence[Any], team: Team) -> list[Any]:
    """Return the callbacks that this worker runs."""
    # The script's own callbacks run everywhere, as the script may read what they have noted.
    own = own_writers(callbacks, team)
    return [each for each in callbacks if team.is_chief or each in own or not isinstance(each, WRITERS)]
