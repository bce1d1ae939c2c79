"""What a script's callbacks and its model allow."""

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

from tfspeed.adapters.state import optimizers_of
from tfspeed.internals.keras import training as internals
from tfspeed.internals.keras.keras_models import overrides
from tfspeed.refusal import Refusal
from tfspeed.training.recipes.progressive import Progressive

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


def listed(arguments: Mapping[str, Any]) -> list[keras.callbacks.Callback]:
    given = arguments.get("callbacks")
    if isinstance(given, keras.callbacks.CallbackList):
        return list(given.callbacks)
    return keras.tree.flatten(given) if given else []


def require_usual_fit(model: keras.Model, arguments: Mapping[str, Any]) -> None:
    """Raises Refusal where the train function cannot be stood in for."""
    if keras.backend.backend() != "tensorflow":
        raise Refusal("other-backend", f"Keras is running on {keras.backend.backend()}")
    if not internals.is_supported():
        raise Refusal("old-keras", "tuning the step needs Keras 3.7 or later")
    if not model.compiled:
        raise Refusal("not-compiled", "the model has not been compiled")
    if internals.has_strategy(model):
        raise Refusal("distributed", "the model trains under a tf.distribute strategy")
    if model.run_eagerly or tf.config.functions_run_eagerly():
        raise Refusal("eager", "the script runs its steps eagerly")
    if overrides(model, keras.Model, "make_train_function") or replaces_train_function(model, arguments):
        raise Refusal("own-function", "the script makes its own train function")
    if isinstance(arguments.get("callbacks"), keras.callbacks.CallbackList):
        raise Refusal("own-callback-list", "the script passes a CallbackList of its own")


def replaces_train_function(model: keras.Model, arguments: Mapping[str, Any]) -> bool:
    """By assigning another, or through a progressive callback."""
    function = model.train_function if internals.is_supported() else None
    assigned = function is not None and not internals.is_made_by_keras(function)
    return assigned or any(isinstance(callback, Progressive) for callback in listed(arguments))


def require_single_steps(model: keras.Model) -> None:
    """Raises Refusal. Watching a step alone takes another trace, in which seeded draws would start anew."""
    if model.steps_per_execution != 1:
        raise Refusal("own-setting", _own_grouping(model))


def _own_grouping(model: keras.Model) -> str:
    return f"the script sets steps_per_execution={model.steps_per_execution} itself"


def against_grouping(model: keras.Model, arguments: Mapping[str, Any]) -> tuple[str, str] | None:
    """A code and a reason, where steps must return to Python one by one."""
    if model.steps_per_execution != 1:
        return "own-setting", _own_grouping(model)
    if watcher := next(filter(_watches_batches, listed(arguments)), None):
        return "batch-callback", f"the callback {type(watcher).__name__} acts on single batches"
    return None


def _watches_batches(callback: keras.callbacks.Callback) -> bool:
    for kind in (keras.callbacks.ProgbarLogger, keras.callbacks.TensorBoard, *_SAVERS):
        if isinstance(callback, kind) and not any(overrides(callback, kind, hook) for hook in _BATCH_HOOKS):
            if kind is keras.callbacks.TensorBoard:
                return internals.watches_batches(callback)
            return getattr(callback, "save_freq", "epoch") != "epoch"
    return any(overrides(callback, keras.callbacks.Callback, hook) for hook in _BATCH_HOOKS)


def no_single_rate(model: keras.Model) -> str | None:
    """Why the rate of `model.optimizer` would not be that of the training."""
    optimizer = model.optimizer
    wrapped = {id(optimizer), id(getattr(optimizer, "inner_optimizer", None))}
    if not hasattr(optimizer, "learning_rate") or any(id(o) not in wrapped for o in optimizers_of(model)):
        return "the model has optimizers of its own, and no single learning rate"
    return None


def own_schedule(model: keras.Model, arguments: Mapping[str, Any]) -> str | None:
    """Why the learning rate is not ours to set."""
    if reason := no_single_rate(model):
        return reason
    if not internals.has_fixed_rate(model.optimizer):
        return "the optimizer has a schedule of its own"
    if setter := next(filter(_sets_a_rate, listed(arguments)), None):
        return f"the callback {type(setter).__name__} may set the learning rate"
    return None


def unrepeatable_schedule(arguments: Mapping[str, Any]) -> str | None:
    """Why a trial, which runs no callback that could write, would not train as the script does."""
    if setter := next((c for c in listed(arguments) if type(c) not in _STEERING and _sets_a_rate(c)), None):
        return f"the callback {type(setter).__name__} may set the learning rate, and trials do not run it"
    return None


def _sets_a_rate(callback: keras.callbacks.Callback) -> bool:
    """One that only reads the rate, to log it, does not."""
    if isinstance(callback, _SCHEDULERS):
        return True
    steps = [step for function in _reachable(callback) for step in _instructions(function.__code__)]
    words = {step.argval for step in steps if isinstance(step.argval, str)}
    stores = any(step.opname == "STORE_ATTR" and step.argval in _NAMES_OF_RATES for step in steps)
    return stores or bool(words & _NAMES_OF_RATES and any(word.startswith(_WRITERS) for word in words))


def _reachable(callback: keras.callbacks.Callback) -> set[FunctionType]:
    """Its methods, and the functions that they name."""
    holders = [vars(callback), *map(vars, type(callback).__mro__)]
    waiting, found = [value for holder in holders for value in holder.values()], set[FunctionType]()
    while waiting:
        function = waiting.pop()
        function = function.func if isinstance(function, functools.partial) else function
        function = function.__func__ if inspect.ismethod(function) else function
        if (
            not inspect.isfunction(function)
            or function in found
            or str(function.__module__).startswith(_LIBRARIES)
        ):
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


def for_a_trial(arguments: Mapping[str, Any]) -> list[keras.callbacks.Callback]:
    """Copies of Keras's own that steer the training. A subclass could write."""
    copies = [copy.copy(callback) for callback in listed(arguments) if type(callback) in _STEERING]
    for callback in copies:
        callback.verbose = 0
    return copies
