"""Tell what a script's callbacks and its model allow to be changed."""

import contextlib
import copy
import dis
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import train_function
from tfspeed.adapters.state import optimizers_of
from tfspeed.internals.keras import jax_trainer, keras_models
from tfspeed.internals.keras.keras_models import overrides
from tfspeed.refusal import Refusal

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_SCHEDULERS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
# They steer the training or its validation, and write nothing.
_STEERING = (
    *_SCHEDULERS,
    keras.callbacks.EarlyStopping,
    keras.callbacks.SwapEMAWeights,
    keras.callbacks.TerminateOnNaN,
)
_SAVERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore)
_LIBRARIES = ("keras.", "tensorflow.")
_WRITERS = ("assign", "set_value", "setattr")
_NAMES_OF_RATES = {"learning_rate", "lr"}


class ProgressiveCallback(keras.callbacks.Callback):
    """The base of the callbacks that make the early epochs cheaper. Their steps may be taken in groups."""

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._before_step(batch)

    def _before_step(self, batch: int) -> None:
        raise NotImplementedError


def listed(arguments: Mapping[str, Any]) -> list[keras.callbacks.Callback]:
    given = arguments.get("callbacks")
    if isinstance(given, keras.callbacks.CallbackList):
        return list(given.callbacks)
    return keras.tree.flatten(given) if given else []


def require_usual_fit(model: keras.Model, arguments: Mapping[str, Any]) -> None:
    """Raise Refusal unless tfspeed can take over the steps of this `fit`."""
    if (backend := keras.backend.backend()) not in ("tensorflow", "jax"):
        raise Refusal("other-backend", f"Keras is running on {backend}, where its steps are left as written")
    if not model.compiled:
        raise Refusal("not-compiled", "the model has not been compiled")
    if backend == "jax":
        _require_usual_on_jax(model)
    elif keras_models.has_strategy(model):
        raise Refusal("distributed", "the model trains under a tf.distribute strategy")
    if runs_eagerly(model):
        raise Refusal("eager", "the script runs its steps eagerly")
    if overrides(model, keras.Model, "make_train_function") or has_own_train_function(model):
        raise Refusal("own-function", "the script makes its own train function")
    if isinstance(arguments.get("callbacks"), keras.callbacks.CallbackList):
        raise Refusal("own-callback-list", "the script passes a CallbackList of its own")


def _require_usual_on_jax(model: keras.Model) -> None:
    if keras.distribution.distribution() is not None:
        raise Refusal("distributed", "the model trains under a Keras distribution")
    if not jax_trainer.is_plain():
        raise Refusal("other-backend", "Keras is set to NNX, or to explicit 64-bit types")
    if model.steps_per_execution != 1:
        raise own_grouping(model)


def runs_eagerly(model: keras.Model) -> bool:
    if keras.backend.backend() == "jax":
        return not jax_trainer.is_compiled(model)
    return bool(model.run_eagerly or tf.config.functions_run_eagerly())


def has_usual_steps(model: keras.Model, arguments: Mapping[str, Any]) -> bool:
    """Return whether tfspeed can take over the steps of this `evaluate` or `predict`."""
    return (
        isinstance(model, keras.Model)
        and keras.backend.backend() == "tensorflow"
        and not keras_models.has_strategy(model)
        and not isinstance(arguments.get("callbacks"), keras.callbacks.CallbackList)
    )


def has_own_train_function(model: keras.Model) -> bool:
    """Return whether the script has assigned a train function."""
    function = train_function.original(model)
    return function is not None and not train_function.is_made_by_keras(function)


def has_progressive(arguments: Mapping[str, Any]) -> bool:
    return any(isinstance(callback, ProgressiveCallback) for callback in listed(arguments))


def own_grouping(model: keras.Model) -> Refusal:
    return Refusal("own-setting", f"the script sets steps_per_execution={model.steps_per_execution} itself")


def why_not_grouped(model: keras.Model, arguments: Mapping[str, Any]) -> Refusal | None:
    """Return the reason, if any, why each call of the train function must take the steps that it does now."""
    if model.steps_per_execution != 1:
        return own_grouping(model)
    if watcher := next(filter(_watches_batches, listed(arguments)), None):
        return Refusal("batch-callback", f"the callback {type(watcher).__name__} acts on single batches")
    return None


def _watches_batches(callback: keras.callbacks.Callback) -> bool:
    for kind in (keras.callbacks.ProgbarLogger, keras.callbacks.TensorBoard, ProgressiveCallback, *_SAVERS):
        if isinstance(callback, kind) and not any(overrides(callback, kind, hook) for hook in _BATCH_HOOKS):
            if kind is keras.callbacks.TensorBoard:
                return keras_models.watches_batches(callback)
            return getattr(callback, "save_freq", "epoch") != "epoch"
    return any(overrides(callback, keras.callbacks.Callback, hook) for hook in _BATCH_HOOKS)


def no_single_rate(model: keras.Model) -> Refusal | None:
    """Return a refusal if the rate of `model.optimizer` is not that of the whole training."""
    optimizer = model.optimizer
    wrapped = {id(optimizer), id(getattr(optimizer, "inner_optimizer", None))}
    if not hasattr(optimizer, "learning_rate") or any(id(o) not in wrapped for o in optimizers_of(model)):
        return Refusal("own-schedule", "the model has optimizers of its own, and no single learning rate")
    return None


def own_schedule(model: keras.Model, arguments: Mapping[str, Any]) -> Refusal | None:
    """Return a refusal if the script controls the learning rate itself."""
    if refusal := no_single_rate(model):
        return refusal
    if not keras_models.has_fixed_rate(model.optimizer):
        return Refusal("own-schedule", "the optimizer has a schedule of its own")
    if setter := next(filter(_sets_a_rate, listed(arguments)), None):
        return Refusal("own-schedule", f"the callback {type(setter).__name__} may set the learning rate")
    return None


def unrepeatable_schedule(arguments: Mapping[str, Any]) -> Refusal | None:
    """Return a refusal if the rate depends on a callback that trials do not run, as it could write."""
    if setter := next((c for c in listed(arguments) if type(c) not in _STEERING and _sets_a_rate(c)), None):
        reason = f"the callback {type(setter).__name__} may set the learning rate, and trials do not run it"
        return Refusal("own-schedule", reason)
    return None


def _sets_a_rate(callback: keras.callbacks.Callback) -> bool:
    """Return whether the callback's code may write a learning rate, and not just read it."""
    if isinstance(callback, _SCHEDULERS):
        return True
    steps = [step for function in _reachable(callback) for step in _instructions(function.__code__)]
    words = {step.argval for step in steps if isinstance(step.argval, str)}
    stores = any(step.opname == "STORE_ATTR" and step.argval in _NAMES_OF_RATES for step in steps)
    return stores or bool(words & _NAMES_OF_RATES and any(word.startswith(_WRITERS) for word in words))


def _reachable(callback: keras.callbacks.Callback) -> set[FunctionType]:
    """Return the callback's methods, and the functions that they name."""
    holders = [vars(callback), *map(vars, type(callback).__mro__)]
    waiting, found = [value for holder in holders for value in holder.values()], set[FunctionType]()
    while waiting:
        function = waiting.pop()
        function = function.func if isinstance(function, functools.partial) else function
        function = function.__func__ if inspect.ismethod(function) else function
        if not isinstance(function, FunctionType) or str(function.__module__).startswith(_LIBRARIES):
            continue
        if function in found:
            continue
        found.add(function)
        names = (step.argval for step in _instructions(function.__code__) if step.opname == "LOAD_GLOBAL")
        waiting += [*map(function.__globals__.get, names), *(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty one
                waiting.append(cell.cell_contents)
    return found


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def copies_for_trial(arguments: Mapping[str, Any]) -> list[keras.callbacks.Callback]:
    """Return copies of Keras's own callbacks that steer the training. A subclass could write."""
    copies = [copy.copy(callback) for callback in listed(arguments) if type(callback) in _STEERING]
    for callback in copies:
        callback.verbose = 0
    return copies
