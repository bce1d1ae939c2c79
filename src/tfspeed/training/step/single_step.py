"""Take a train step on one batch: as Keras has traced it, or traced again with transforms.

A transform holds only while the step is traced. So the model itself stays as the script made it: for its
validation, its checkpoints and its export.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import inputs, step_effects
from tfspeed.internals.data import datasets
from tfspeed.internals.data.switchable import graph_reading
from tfspeed.internals.keras import output_losses, step_traces
from tfspeed.internals.keras.direct_calls import DirectCalls

TrainStep = Callable[[Any], Any]  # from a batch to its logs
StepTransform = Callable[[TrainStep, Any], Any]  # takes a step on a batch, in its own way; equal by value
Progress = tuple[int, Any]  # the steps that were taken, and the last one's logs
_TIMED_STEPS = 4
_MOST_PYTHON_SECONDS = 0.002  # in a step. A larger difference is the input's doing.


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
            return value.block_until_ready() if hasattr(value, "block_until_ready") else value  # JAX's
        held = value.numpy()
        return held if not value.shape.rank and value.dtype.is_floating else value

    return keras.tree.map_structure(waited_for, logs)


@dataclass(eq=False)
class KerasStep:
    """Takes steps through the train function, or the test function, that Keras has made."""

    train_function: Callable[[Iterator[Any]], Any]
    spec: Any  # of the script's batches
    steps_per_call: int = 1
    transforms: Sequence[StepTransform] = ()  # of progressive callbacks, which the function already holds
    _direct: DirectCalls | None = None
    # This thread's CPU time, which other work does not add to: of some steps as written, then of direct ones.
    _cpu_seconds: list[float] = field(default_factory=list)

    @cached_property
    def function(self) -> Any:
        return step_traces.step_function(self.train_function)

    def trace_for(self, batch: Any) -> Any:
        """Return the trace that took this batch. For an unseen one, Keras would trace too early."""
        return self.function.get_concrete_function(without_optionals(batch))

    @cached_property
    def reads_in_graph(self) -> bool:
        return self.steps_per_call == 1 and step_traces.reads_in_graph(self.train_function)

    def call_directly(self) -> DirectCalls:
        """Take single steps with less Python around Keras's traces from now on."""
        if self.reads_in_graph:
            self._direct = DirectCalls(self._run_as_written, self._inner_trace, by_shape=False)
        else:
            self._direct = DirectCalls(self._run_as_written, self.trace_for, by_shape=True)
        return self._direct

    @property
    def seconds_saved_in_a_step(self) -> float:
        """What a direct step saves, or 0 if none has been timed."""
        as_written, direct = self._cpu_seconds[:_TIMED_STEPS], self._cpu_seconds[_TIMED_STEPS:]
        return min(max(min(as_written) - min(direct), 0), _MOST_PYTHON_SECONDS) if direct else 0.0

    @property
    def python_seconds(self) -> float:
        """What a direct step still spends in this thread, with reading its batch, or 0 if none was timed."""
        return min(min(self._cpu_seconds[_TIMED_STEPS:], default=0.0), _MOST_PYTHON_SECONDS)

    def _inner_trace(self, batch: Any) -> Any:
        """Return the trace that Keras calls inside its own graph, if it does the same outside of that."""
        if (trace := step_traces.only_trace(self.function)) is None:
            return None
        nodes = [node for _, node in step_effects.nodes_of(trace.graph)]
        return (
            trace
            if all(map(step_effects.is_repeatable, nodes)) and not any(step_effects.seeds(nodes))
            else None
        )

    def run(self, batch: Any) -> Any:
        return (self._direct or self._run_as_written)(batch)

    def _run_as_written(self, batch: Any) -> Any:
        if self.reads_in_graph:
            # A batch from a Python iterator would get another trace, with other seeded draws.
            return self.train_function(datasets.iterator(inputs.resident([batch], self.spec)))
        return self.train_function(iter([batch]))

    def meet_end_of_input(self) -> None:
        """Do what Keras does at the input's end. Before 3.16, that moves its step count and its seeds on."""
        if self.reads_in_graph:
            with contextlib.suppress(tf.errors.OutOfRangeError):
                self.train_function(datasets.iterator(datasets.without_elements(self.spec)))

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        is_direct = self._direct is not None and self._direct.is_possible and self.steps_per_call == 1
        if (
            not (is_direct and self._direct and self._direct.count)
            or len(self._cpu_seconds) >= 2 * _TIMED_STEPS
        ):
            return self._advance(iterator, room, is_direct)
        start = time.thread_time()
        progress = self._advance(iterator, room, len(self._cpu_seconds) >= _TIMED_STEPS)
        self._cpu_seconds.append(time.thread_time() - start)
        return progress

    def _advance(self, iterator: Iterator[Any], room: int, is_direct: bool) -> Progress:
        if is_direct or room < self.steps_per_call:
            return 1, self.run(next(iterator))
        if self.steps_per_call == 1 and not self.reads_in_graph:
            return 1, self.train_function(iterator)
        return self.steps_per_call, read_in_graph(self.train_function, self.steps_per_call, iterator)


def read_in_graph(function: Callable[[Any], Any], steps: int, iterator: Iterator[Any]) -> Any:
    """Call a function of Keras's whose graph reads so many batches, and keep the iterator's position known.

    Keras does not tell how many were left for its last group. A position past the end is as good as the end.
    """
    with graph_reading(iterator) as read:
        logs, read.count = function(iterator), steps
    return logs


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

    def bytes_per_example(self, batch: Any) -> int:
        return bytes_per_example(self.trace)


def bytes_per_example(trace: Any) -> int:
    """Return an upper bound on the memory for each example, as if all tensors were held at once."""
    tensors = (tensor for op in trace.graph.get_operations() for tensor in op.outputs)
    batched = (t for t in tensors if t.shape.rank and t.shape[0] is None and t.dtype.is_numeric)
    return sum((tensor.shape[1:].num_elements() or 1) * tensor.dtype.size for tensor in batched)


def graph_function(function: Callable[..., Any], jit_compile: bool | None = None) -> Any:
    """Wrap a function in a tf.function as Keras does, so that AutoGraph treats the script's code alike."""
    return tf.function(tf.autograph.experimental.do_not_convert(function), jit_compile=jit_compile)


def without_optionals(batch: Any) -> Any:
    """Return the batch, or its spec, with None for each missing input. Keras passes empty Optionals."""

    def is_missing(part: Any) -> bool:
        is_optional = isinstance(part, tf.experimental.Optional | tf.OptionalSpec)
        return is_optional or not tf.nest.flatten(part, expand_composites=True)

    return tf.nest.map_structure(lambda part: None if is_missing(part) else part, batch)
