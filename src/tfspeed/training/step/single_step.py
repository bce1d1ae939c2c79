"""Take a train step on one batch: as Keras has traced it, or traced again with transforms.

A transform holds only while the step is traced. So the model itself stays as the script made it: for its
validation, its checkpoints and its export.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import inputs
from tfspeed.internals.data import datasets
from tfspeed.internals.keras import output_losses, step_traces

TrainStep = Callable[[Any], Any]  # from a batch to its logs
StepTransform = Callable[[TrainStep, Any], Any]  # takes a step on a batch, in its own way; equal by value
Progress = tuple[int, Any]  # the steps that were taken, and the last one's logs


def transformed(step: TrainStep, transforms: Sequence[StepTransform]) -> TrainStep:
    """Return the step inside the transforms, of which the first is the outermost."""
    for transform in reversed(transforms):
        step = partial(transform, step)
    return step


@dataclass(frozen=True)
class KerasLossWeighting:
    """Transforms the step to weigh a batch of unusual size in each output's logged loss as Keras does."""

    model: Any
    usual_rows: int

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        def weight() -> tf.Tensor:
            first = next(part for part in tf.nest.flatten(batch) if part is not None and part.shape.rank)
            return output_losses.weight_of(tf.cast(tf.shape(first)[0], tf.int32), self.usual_rows)

        with output_losses.weighted(self.model, weight):
            return step(batch)


def synchronized(logs: Any) -> Any:
    """Return the logs with their numbers as NumPy values, for which an accelerator has to finish its work.

    Other tensors stay, since Keras hands those on to the history as they are.
    """

    def waited_for(value: Any) -> Any:
        if not isinstance(value, tf.Tensor):
            return value
        held = value.numpy()
        return held if not value.shape.rank and value.dtype.is_floating else value

    return keras.tree.map_structure(waited_for, logs)


@dataclass(eq=False)
class KerasStep:
    """Takes steps through the train function that Keras has made."""

    train_function: Callable[[Iterator[Any]], Any]
    spec: Any  # of the script's batches
    steps_per_call: int = 1
    transforms: Sequence[StepTransform] = ()  # of progressive callbacks, which the function already holds

    @cached_property
    def function(self) -> Any:
        return step_traces.step_function(self.train_function)

    def trace_for(self, batch: Any) -> Any:
        """Return the trace that took this batch. For an unseen one, Keras would trace too early."""
        return self.function.get_concrete_function(without_optionals(batch))

    @cached_property
    def _reads_in_graph(self) -> bool:
        return self.steps_per_call == 1 and step_traces.reads_in_graph(self.train_function)

    def run(self, batch: Any) -> Any:
        if self._reads_in_graph:
            # A batch from a Python iterator would get another trace, with other seeded draws.
            return self.train_function(datasets.iterator(inputs.resident([batch], self.spec)))
        return self.train_function(iter([batch]))

    def meet_end_of_input(self) -> None:
        """Do what Keras does at the input's end. Before 3.16, that moves its step count and its seeds on."""
        if self._reads_in_graph:
            with contextlib.suppress(tf.errors.OutOfRangeError):
                self.train_function(datasets.iterator(datasets.without_elements(self.spec)))

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        if room < self.steps_per_call:
            return 1, self.run(next(iterator))
        return self.steps_per_call, self.train_function(iterator)


class RetracedStep:
    """Takes the model's step with transforms, traced once for all batches of the spec."""

    def __init__(
        self, model: keras.Model, spec: Any, transforms: Sequence[StepTransform] = (), xla: bool = False
    ) -> None:
        def train_step(batch: Any) -> Any:
            with step_traces.isolating_inner_functions():
                return transformed(model.train_step, transforms)(batch)

        self.spec, self.function = spec, graph_function(train_step, xla or None)

    @cached_property
    def trace(self) -> Any:
        return self.function.get_concrete_function(without_optionals(self.spec))

    def trace_for(self, batch: Any) -> Any:
        return self.trace

    def run(self, batch: Any) -> Any:
        return self.trace(without_optionals(batch))


def graph_function(function: Callable[..., Any], jit_compile: bool | None = None) -> Any:
    """Wrap a function in a tf.function as Keras does, so that AutoGraph treats the script's code alike."""
    return tf.function(tf.autograph.experimental.do_not_convert(function), jit_compile=jit_compile)


def without_optionals(batch: Any) -> Any:
    """Return the batch, or its spec, with None for each missing input. Keras passes empty Optionals."""

    def is_missing(part: Any) -> bool:
        is_optional = isinstance(part, tf.experimental.Optional | tf.OptionalSpec)
        return is_optional or not tf.nest.flatten(part, expand_composites=True)

    return tf.nest.map_structure(lambda part: None if is_missing(part) else part, batch)
