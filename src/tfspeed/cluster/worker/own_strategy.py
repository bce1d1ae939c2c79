"""Handle a script that brings its own strategy, and warn of training that does not go through `fit`."""

import copy
import os
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters.calls import ModelCall, is_dataset
from tfspeed.cluster.files.follower import FollowerFiles
from tfspeed.cluster.job import Refused
from tfspeed.cluster.replicas.callbacks import ORBAX, WRITERS, own_writers
from tfspeed.cluster.worker.process import Worker
from tfspeed.cluster.worker.shared_plan import with_shared_plan
from tfspeed.internals.distribute import startup, trainer
from tfspeed.internals.patches import patch
from tfspeed.messages import say
from tfspeed.training.callbacks import listed


def install(worker: Worker, in_a_call: Callable[[], bool]) -> None:
    trainer.patch_for_own_strategy()
    has_one_replica = not worker.team.links and (worker.config.job.devices or 1) == 1
    warned = has_one_replica or not worker.team.is_chief

    def apply_gradients(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal warned
        if not warned and not in_a_call() and not tf.distribute.has_strategy():
            warned = True
            say(
                "the script trains outside `fit`, which launch does not split. Every worker does "
                "all of that work. Use `fit`, or give the loop a tf.distribute strategy of its own."
            )
        return original(*args, **kwargs)

    def make_datasets_unseeded(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, worker.seeds.paused = worker.seeds.paused, True
        try:
            return original(*args, **kwargs)
        finally:
            worker.seeds.paused = before

    patch(keras.optimizers.Optimizer, "apply_gradients", apply_gradients)
    patch(tf.distribute.Strategy, "distribute_datasets_from_function", make_datasets_unseeded)


def replicas_of_own_strategy(call: ModelCall, worker: Worker) -> int | None:
    """Return how many replicas the script's own strategy has, or None if it has no strategy."""
    startup.ensure_started()
    strategy = call.model.distribute_strategy
    if strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy():
        return None
    if worker.team.links and not worker.has_own_strategy and call.method == "fit":
        raise Refused(
            f"the script's own {type(strategy).__name__} does not reach other workers, so each would train a "
            "model of its own. Launch it without --workers, or let launch choose the strategy."
        )
    return int(strategy.num_replicas_in_sync)


def for_own_strategy(call: ModelCall, worker: Worker) -> ModelCall:
    """Return the call with one plan for each pipeline, and with callbacks that write on the chief only."""
    team = worker.team
    if team.is_chief:
        team.broadcast("the chief's plan")
    own = own_writers(given := listed(call.arguments), team)
    if isinstance(files := worker.files, FollowerFiles):
        kept = (each if each in own else for_follower(each, files.scratch, team.task.rank) for each in given)
        call = call.with_arguments(callbacks=[each for each in kept if each is not None], verbose=0)
    names = [name for name in ("x", "validation_data") if is_dataset(call.arguments.get(name))]
    return call.with_arguments(**{name: with_shared_plan(call.arguments[name], team) for name in names})


def for_follower(callback: Any, scratch: str, rank: int) -> Any:
    """Return a callback's version for a worker that is not the chief, or None if it need not run there."""
    # Those that save must still run: reading a distributed metric takes every worker.
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        callback = copy.copy(callback)
        callback.filepath = os.path.join(scratch, os.path.basename(callback.filepath))
        return callback
    if isinstance(callback, ORBAX):
        return trainer.without_saving(callback)
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        folder = f"{os.fspath(callback.backup_dir).rstrip('/')}-worker{rank}"
        options = ("save_freq", "double_checkpoint", "delete_checkpoint")
        return keras.callbacks.BackupAndRestore(
            folder, **{name: getattr(callback, name) for name in options if hasattr(callback, name)}
        )
    return None if isinstance(callback, WRITERS) else callback
