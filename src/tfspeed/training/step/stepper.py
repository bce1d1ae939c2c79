"""A train step on one batch: Keras's own, or one that is traced again with changes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import feeds
from tfspeed.internals.data import datasets
from tfspeed.internals.keras import step_traces
from tfspeed.training.step.changes import Change, changed

Progress = tuple[int, Any]  # the steps that were taken, and the last one's logs


def finished(logs: Any) -> Any:
    """The logs with their numbers as NumPy values, for which an accelerator has to finish its work.

    Other tensors stay, since Keras hands those on to the history as they are.
    """

    def waited_for(value: Any) -> Any:
        if not isinstance(value, tf.Tensor):
            return value
        held = value.numpy()
        return held if not value.shape.rank and value.dtype.is_floating else value

    return keras.tree.map_structure(waited_for, logs)


@dataclass(eq=False)
class AsWritten:
    """Keras's own train function. It is also a Pace."""

    train_function: Callable[[Iterator[Any]], Any]
    steps_per_call: int = 1
    dataset: Any = field(default=None, repr=False)  # that Keras has made of the input
    spec: Any = None  # of the script's batches

    @cached_property
    def function(self) -> Any:
        return step_traces.step_function(self.train_function)

    def trace_for(self, batch: Any) -> Any:
        """The trace that took this batch. For one that Keras has not seen, it would be made too early."""
        return self.function.get_concrete_function(plain(batch))

    def begin_epoch(self) -> None:
        pass

    def one(self, batch: Any) -> Any:
        if self.steps_per_call == 1 and step_traces.reads_in_graph(self.train_function):
            return self.train_function(datasets.iterator(feeds.resident([batch], self.spec)))
        return self.train_function(iter([batch]))

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        if room < self.steps_per_call:
            return 1, self.one(next(iterator))
        return self.steps_per_call, self.train_function(iterator)


class Stepper:
    """The model's step with changes, traced once for all batches of the spec."""

    def __init__(
        self, model: keras.Model, spec: Any, changes: Sequence[Change] = (), xla: bool = False
    ) -> None:
        def train_step(batch: Any) -> Any:
            with step_traces.inner_functions_apart():
                return changed(model.train_step, changes)(batch)

        self.spec, self.function = spec, graph_function(train_step, xla or None)

    def trace(self) -> Any:
        """Raises whatever the model does."""
        return self.function.get_concrete_function(plain(self.spec))

    traced = cached_property(trace)

    def trace_for(self, batch: Any) -> Any:
        return self.traced

    def one(self, batch: Any) -> Any:
        return self.traced(plain(batch))


def graph_function(function: Callable[..., Any], jit_compile: bool | None = None) -> Any:
    """As in Keras, so that AutoGraph treats the script's code alike."""
    return tf.function(tf.autograph.experimental.do_not_convert(function), jit_compile=jit_compile)


def plain(batch: Any) -> Any:
    """The batch, or its spec, with None for each missing input. Keras passes those as empty Optionals."""

    def is_missing(part: Any) -> bool:
        is_optional = isinstance(part, tf.experimental.Optional | tf.OptionalSpec)
        return is_optional or not tf.nest.flatten(part, expand_composites=True)

    return tf.nest.map_structure(lambda part: None if is_missing(part) else part, batch)
