"""Train a model for a measurement, and leave it exactly as it was."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.adapters import step_effects, train_function
from tfspeed.internals.keras import jax_trainer, keras_models, step_traces
from tfspeed.runtime import device_memory


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Restore Python's and NumPy's streams, and TensorFlow's source of op seeds, after the block."""
    streams = [stream for stream in (random, keras_models.operation_seeds()) if stream]
    states, of_numpy = [stream.getstate() for stream in streams], np.random.get_state()
    try:
        yield
    finally:
        for stream, state in zip(streams, states, strict=True):
            stream.setstate(state)
        np.random.set_state(of_numpy)


class Snapshot:
    """Keeps the values that variables had when they were first noted, and can put them back."""

    def __init__(self) -> None:
        self._values: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}

    def note(self, variables: Iterable[tf.Variable]) -> None:
        with tf.init_scope():
            parts = (part for variable in variables for part in getattr(variable, "values", [variable]))
            self._note([(part.handle, part.dtype) for part in parts])

    def note_written(self, graph: tf.Graph) -> None:
        """Note each variable that the graph writes, whoever holds it."""
        self._note(list(step_traces.written_variables(graph)))

    def _note(self, handles: Iterable[tuple[tf.Tensor, tf.DType]]) -> None:
        with tf.init_scope():
            for handle, dtype in handles:
                # One that is being made inside a trace has no value until the step is traced again.
                if id(handle) not in self._values and tf.raw_ops.VarIsInitializedOp(resource=handle):
                    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
                    self._values[id(handle)] = handle, device_memory.kept(self, value)

    def holds(self, variable: tf.Variable) -> bool:
        return id(variable.handle) in self._values

    def rewind(self) -> None:
        # A variable may have two handles, and its earliest value counts.
        for handle, value in reversed(self._values.values()):
            tf.raw_ops.AssignVariableOp(resource=handle, value=device_memory.alias_of(value))


class _JaxSnapshot(Snapshot):
    """Keeps the values on the host, since a step on JAX overwrites the arrays that it is given."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._on_host: dict[int, tuple[keras.Variable, np.ndarray]] = {}

    def note(self, variables: Iterable[keras.Variable]) -> None:
        for variable in variables:
            if id(variable) not in self._on_host:
                self._on_host[id(variable)] = variable, np.array(variable.value)

    def rewind(self) -> None:
        jax_trainer.sync(self._model)
        for variable, value in self._on_host.values():
            variable.assign(value.copy())


@contextlib.contextmanager
def preserved(model: keras.Model, borrowed: bool = True) -> Iterator[Snapshot]:
    """Restore variables, optimizers, metrics, seeds, attributes and compiled functions after the block.

    A model that the block builds stays built, with its initial weights. An optimizer does not.
    A step that would leave more behind raises Refusal before it runs. A model that is not `borrowed` from a
    program that goes on may change anything in its process.
    """
    if borrowed and (model.run_eagerly or tf.config.functions_run_eagerly()):
        step_effects.require_only_keras(model)
    jax_trainer.sync(model)
    global_seeds = keras_models.global_seed_generator()
    restorers = [keras_models.snapshot_attributes(each) for each in optimizers_of(model) if not each.built]
    is_jax = keras.backend.backend() == "jax"
    with (
        attributes_kept(model),
        random_state_kept(),
        train_function.set_aside(model),  # The block must not use up the seeded draws of the script's traces.
        keras_models.overridden(model, history=None, stop_training=False),
        _noting_on_jax(model, global_seeds) if is_jax else _noting(model, global_seeds, borrowed) as snapshot,
    ):
        try:
            yield snapshot
        finally:
            jax_trainer.sync(model)
            model.reset_metrics()
            snapshot.rewind()
            for restore in restorers:
                restore()
            if global_seeds is None:
                keras_models.forget_global_seed_generator()


@contextlib.contextmanager
def _noting_on_jax(model: keras.Model, global_seeds: Any) -> Iterator[Snapshot]:
    snapshot = _JaxSnapshot(model)

    def note() -> None:
        snapshot.note(each for each in _candidates(model, global_seeds) if isinstance(each, keras.Variable))

    note()
    with jax_trainer.after_building(model, note):
        yield snapshot


@contextlib.contextmanager
def _noting(model: keras.Model, global_seeds: Any, borrowed: bool) -> Iterator[Snapshot]:
    snapshot = Snapshot()

    def noting(step: Callable[..., Any]) -> Callable[..., Any]:
        def noting_step(*arguments: Any) -> Any:
            if tf.executing_eagerly() and not model.built:
                model(keras.utils.unpack_x_y_sample_weight(*arguments)[0])  # or its first weights are lost
            snapshot.note(_variables(model, global_seeds))
            if tf.executing_eagerly():
                return step(*arguments)
            with step_traces.isolating_inner_functions():
                logs = step(*arguments)
            graph = tf.compat.v1.get_default_graph()
            snapshot.note_written(graph)
            step_effects.require_harmless(step_effects.nodes_of(graph), borrowed)
            return logs

        return noting_step

    snapshot.note(_variables(model, global_seeds))
    steps = {name: noting(getattr(model, name)) for name in ("train_step", "test_step")}
    with keras_models.overridden(model, **steps):
        yield snapshot


@contextlib.contextmanager
def attributes_kept(model: keras.Model) -> Iterator[None]:
    """Undo what tracing a step does to the attributes of the script's own layers and metrics."""
    restorers = list(map(_python_state, (*keras_models.all_layers(model), *keras_models.all_metrics(model))))
    try:
        yield
    finally:
        # A signal or a thread may ask a `fit` that is under way to stop.
        stopping = {name: value for name, value in vars(model).items() if name == "stop_training"}
        for restore in restorers:
            restore()
        vars(model).update(stopping)


def _python_state(holder: Any) -> Callable[[], None]:
    """Return a function that restores the attributes of a layer or metric of the script's own class.

    One that has been built meanwhile keeps them, since they belong with its new weights.
    """
    if type(holder).__module__.startswith("keras."):
        return lambda: None
    parts, restore = keras_models.parts_of(holder), keras_models.snapshot_attributes(holder)
    return lambda: restore() if keras_models.parts_of(holder) == parts else None


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """Return all the model's optimizers, also those under other names and those inside others."""
    found = {id(held): held for held in _held_by(model) if isinstance(held, keras.Optimizer)}
    return list({id(inner): inner for optimizer in found.values() for inner in _nested(optimizer)}.values())


def _nested(optimizer: keras.Optimizer) -> Iterator[keras.Optimizer]:
    yield optimizer
    for inner in (getattr(optimizer, "inner_optimizer", None), *getattr(optimizer, "optimizers", ())):
        if isinstance(inner, keras.Optimizer):
            yield from _nested(inner)


def _held_by(model: keras.Model) -> Iterator[Any]:
    for layer in keras_models.all_layers(model):
        for value in list(vars(layer).values()):
            yield value
            if isinstance(value, dict | list | tuple):
                yield from value.values() if isinstance(value, dict) else value


def _candidates(model: keras.Model, seeds: Any) -> list[Any]:
    return [
        *model.variables,
        *model.metrics_variables,
        *(variable for optimizer in optimizers_of(model) for variable in optimizer.variables),
        *_held_by(model),
        seeds and seeds.state,
    ]


def _variables(model: keras.Model, seeds: Any) -> Iterator[tf.Variable]:
    for candidate in _candidates(model, seeds):
        value = candidate.value if isinstance(candidate, keras.Variable) else candidate
        if isinstance(value, tf.Variable):
            yield value
