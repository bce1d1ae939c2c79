"""Train a model for a measurement, and leave it exactly as it was."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.internals import datasets, keras_models

# A function that has run has used up seeded draws, so the block traces its own.
_FUNCTIONS = ("train_function", "test_function", "predict_function")
_SET_BY_FIT = (*_FUNCTIONS, "history", "train_step")


@contextlib.contextmanager
def random_state_kept(of_python: bool = True) -> Iterator[None]:
    """The seeds that TensorFlow hands to new ops and datasets, and Python's and NumPy's streams."""
    streams = [stream for stream in (of_python and random, keras_models.operation_seeds()) if stream]
    states, of_numpy = [stream.getstate() for stream in streams], np.random.get_state()
    try:
        yield
    finally:
        for stream, state in zip(streams, states, strict=True):
            stream.setstate(state)
        if of_python:
            np.random.set_state(of_numpy)


@contextlib.contextmanager
def preserved(model: keras.Model, being_read: Any = None) -> Iterator[Callable[[], None]]:
    """Restores weights, optimizers, metrics, seeds and compiled functions. Gives a function that does the
    same for the variables alone, to start again inside the block.

    A model that the block builds stays built, with its initial weights. An optimizer does not.
    `being_read` is the input of a `fit` that is under way. It reads ahead meanwhile, so the streams that it
    may draw from are not put back: it would give the same batches again.
    """
    no_python = (
        being_read is None
        or keras_models.is_arrays(being_read)
        or (isinstance(being_read, tf.data.Dataset) and datasets.ends_unnoticed(being_read))
    )
    # If the step draws from it, it is noted with the trace.
    global_seeds = keras_models.global_seed_generator() if being_read is None else None
    values: dict[int, tuple[tf.Variable, tf.Tensor]] = {}
    # A signal or a thread may ask a `fit` that is under way to stop.
    names = (*_SET_BY_FIT, "stop_training") if being_read is None else _SET_BY_FIT
    attributes = {name: vars(model)[name] for name in names if name in vars(model)}
    unbuild = [keras_models.way_back(optimizer) for optimizer in optimizers_of(model) if not optimizer.built]
    had_global_seeds = keras_models.global_seed_generator() is not None
    step = model.train_step

    def note(variables: Iterable[Any]) -> None:
        with tf.init_scope():
            for variable in variables:
                # One that is being made inside a trace has no value until the step is traced again.
                if id(variable) not in values and variable.is_initialized():
                    values[id(variable)] = (variable, tf.identity(variable.read_value()))

    def noting_step(*arguments: Any) -> Any:
        if tf.executing_eagerly() and not model.built:
            model(keras.utils.unpack_x_y_sample_weight(*arguments)[0])  # or its first weights would be lost
        note(_variables(model, global_seeds))
        logs = step(*arguments)
        if not tf.executing_eagerly():
            note(keras_models.variables_in_trace())  # also those that the model does not hold
        return logs

    def rewind() -> None:
        for variable, value in values.values():
            variable.assign(value)

    note(_variables(model, global_seeds))
    vars(model).update(dict.fromkeys(_FUNCTIONS), train_step=noting_step)
    try:
        with random_state_kept(no_python):
            yield rewind
    finally:
        model.reset_metrics()
        rewind()
        for restore in unbuild:
            restore()
        if not had_global_seeds:
            keras_models.forget_global_seed_generator()
        for name in names:
            vars(model).pop(name, None)
        vars(model).update(attributes)


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """Also those that a model with its own train step holds under other names, and those inside others."""
    found = {id(held): held for held in held_by(model) if isinstance(held, keras.Optimizer)}
    return list({id(inner): inner for optimizer in found.values() for inner in _nested(optimizer)}.values())


def _nested(optimizer: keras.Optimizer) -> Iterator[keras.Optimizer]:
    yield optimizer
    for inner in (getattr(optimizer, "inner_optimizer", None), *getattr(optimizer, "optimizers", ())):
        if isinstance(inner, keras.Optimizer):
            yield from _nested(inner)


def held_by(model: keras.Model) -> Iterator[Any]:
    for layer in keras_models.all_layers(model):
        for value in list(vars(layer).values()):
            yield value
            if isinstance(value, dict | list | tuple):
                yield from value.values() if isinstance(value, dict) else value


def _variables(model: keras.Model, seeds: Any) -> Iterator[tf.Variable]:
    candidates = [
        *model.variables,
        *model.metrics_variables,
        *(variable for optimizer in optimizers_of(model) for variable in optimizer.variables),
        *held_by(model),
        seeds and seeds.state,
    ]
    for candidate in candidates:
        value = candidate.value if isinstance(candidate, keras.Variable) else candidate
        if isinstance(value, tf.Variable):
            yield value
