"""Make one call of `fit`, `evaluate` or `predict` on all replicas."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from tfspeed.adapters.calls import ModelCall, Proceed
from tfspeed.adapters.train_function import StepKind
from tfspeed.cluster.job import Refused
from tfspeed.cluster.launcher import backup_files
from tfspeed.cluster.recovery.backup import Backup, BackupTarget
from tfspeed.cluster.replicas import callbacks, recipe, timing
from tfspeed.cluster.replicas.steps import ReplicatedStep
from tfspeed.cluster.transport import data_service
from tfspeed.cluster.worker.calls import CallState
from tfspeed.internals.distribute import distribute_step, distribute_trainer
from tfspeed.internals.keras.keras_models import KERAS_BATCH_SIZE
from tfspeed.report.parts.launch import CallRecord
from tfspeed.training.callbacks import has_own_train_function, has_progressive, listed
from tfspeed.training.plan.settings import Plan

_KINDS: dict[str, StepKind] = {"fit": "train", "evaluate": "test", "predict": "predict"}


def runs_on_each_worker(call: ModelCall) -> bool:
    """Return whether each worker should make this call by itself, in place of sharing it out."""
    # A prediction for one batch, as in a loop that generates text, is quicker that way.
    if call.method != "predict":
        return call.method == "evaluate" and _why_not_split(call) is not None
    shapes: list[Any] = [getattr(part, "shape", ()) for part in keras.tree.flatten(call.arguments.get("x"))]
    most = call.arguments.get("batch_size") or KERAS_BATCH_SIZE
    return all(len(shape) and shape[0] <= most for shape in shapes) or _why_not_split(call) is not None


def _why_not_split(call: ModelCall) -> str | None:
    if (fault := distribute_step.incompatibility()) is not None:
        return f"launch does not know the insides of Keras {keras.__version__}: {fault}."
    if call.model.run_eagerly:
        return "a model compiled with run_eagerly=True cannot be split among replicas."
    if distribute_trainer.makes_its_own_function(call.model, _KINDS[call.method]):
        return "the model makes its own train function, which launch cannot split among replicas."
    if call.method == "fit" and (has_own_train_function(call.model) or has_progressive(call.arguments)):
        return "the script or a progressive callback replaces the train function, which launch cannot split."
    return None


def split(call: ModelCall, proceed: Proceed, calls: CallState) -> Any:
    if (reason := _why_not_split(call)) is not None:
        raise Refused(reason)
    worker, team, replicas = calls.worker, calls.worker.team, calls.worker.replicas
    replicas.anything_may_have_changed()
    replica_callback = callbacks.ReplicaCallback(call.model, replicas, worker.config.job.allow)
    scripts, backup, epochs = listed(call.arguments), None, list[Any]()
    with contextlib.ExitStack() as stack:
        if call.method == "fit":
            planned = _planned(call, calls, stack)
            call, replica_callback.transforms, scripts = (
                planned.call,
                planned.transforms,
                [*planned.callbacks, *scripts],
            )
            if worker.config.job.timing:
                call, scripts = timing.for_timing(call, replica_callback, team, Path(worker.config.folder))
            else:
                scripts += [] if _has_history(scripts) else [keras.callbacks.History()]
                skipped = call.arguments.get("initial_epoch", 0)
                backup = Backup(
                    _keeping(call, calls),
                    team,
                    replica_callback,
                    scripts,
                    epochs,
                    skipped,
                    worker.start_again,
                )
                first = distribute_trainer.initial_epoch(call.model)
                stack.callback(distribute_trainer.set_initial_epoch, call.model, first)
        own = [*callbacks.for_worker(scripts, team), replica_callback, *([backup] if backup else [])]
        call = call.with_arguments(callbacks=own, **({} if team.is_chief else {"verbose": 0}))
        stack.enter_context(distribute_step.watching_assignments(replicas.changed))
        stack.enter_context(
            distribute_trainer.sharing_epoch_length(
                team.is_chief,
                lambda length: team.broadcast("the length", length)[0],
                lambda: calls.mode == "split",
                epochs,
            )
        )
        try:
            return proceed(call)
        finally:
            replica_callback.restore()
            worker.has_trained |= replica_callback.counts["train"].steps > 0
            worker.is_out_of_step |= bool(team.links) and any(
                steps.broken for steps in replica_callback.used.values()
            )
            _record(calls.records, call, replica_callback.used.get(_KINDS[call.method]), backup)


def _keeping(call: ModelCall, calls: CallState) -> BackupTarget | None:
    if (config := calls.worker.config).backup is None or not calls.worker.team.is_chief:
        return None
    return BackupTarget(
        backup_files.fit_file(config.backup, call.number), Path(config.folder), calls.identity
    )


def _planned(call: ModelCall, calls: CallState, stack: contextlib.ExitStack) -> recipe.PlannedCall:
    worker, job, decisions = calls.worker, calls.worker.config.job, []
    if worker.team.is_chief and (job.input_workers or job.dispatcher):
        call, decision = stack.enter_context(data_service.on_service_if_faster(call, job))
        decisions.append(decision)
    plan = calls.plan if call.number == 0 else Plan()
    replicas = worker.replicas.count if "recipe" in job.allow else 1
    planned = stack.enter_context(recipe.apply_plan(call, plan, replicas, worker.team))
    place: dict[str, Any] = {"file": call.place.file, "line": call.place.line} if call.place else {}
    for decision in (*decisions, *planned.decisions):
        calls.decisions[decision.rewrite, call.place] = replace(decision, **place)
    return planned


def _has_history(scripts: Sequence[Any]) -> bool:
    return any(isinstance(callback, keras.callbacks.History) for callback in scripts)


def _record(
    records: list[CallRecord], call: ModelCall, steps: ReplicatedStep | None, backup: Backup | None
) -> None:
    """Add the call's counts to the record for its line of the script, however often that runs."""
    if steps is None:
        return
    file, line = (call.place.file, call.place.line) if call.place else (None, None)
    same = (
        n for n, old in enumerate(records) if (old.method, old.file, old.line) == (call.method, file, line)
    )
    if (number := next(same, len(records))) == len(records):
        records.append(CallRecord(call.method, file, line))
    old, counts = records[number], steps.counts
    records[number] = replace(
        old,
        steps=old.steps + counts.steps,
        examples=old.examples + counts.examples,
        unsplit_steps=old.unsplit_steps + counts.whole_steps,
        input_seconds=old.input_seconds + counts.input_seconds,
        step_seconds=old.step_seconds + counts.step_seconds,
        check=steps.check,
        resumed_at_epoch=backup.resumed_at if backup else None,
    )
