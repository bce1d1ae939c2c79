"""Make up for the trace of Keras's own step that a planned `fit` has skipped.

A trace holds the `trainable` of its time, so in Keras a change counts only after `compile`. Traced first in a
later `fit`, the step would take the change up at once, or fail on weights that its optimizer does not know.
The trace takes time, so it is made only where there has been a change.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tfspeed.experiment.engine import rejecting_failures
from tfspeed.internals.keras import keras_models
from tfspeed.internals.keras import training as internals
from tfspeed.messages import say
from tfspeed.refusal import Refusal
from tfspeed.training.step.stepper import graph_function

_MARK = "tfspeed_makes_up_a_trace"
_CHANGED = "`trainable` has changed since the planned fit, and Keras needs `compile` to take that up."


@dataclass(frozen=True, eq=False)
class SkippedTrace:
    function: Callable[[Iterator[Any]], Any]  # Keras's own
    spec: Any  # of the script's batches
    trainable: Sequence[tuple[Any, bool]]  # for each layer and each weight

    @classmethod
    def of(cls, model: keras.Model, function: Callable[[Iterator[Any]], Any], spec: Any) -> "SkippedTrace":
        parts = (*keras_models.all_layers(model), *model.weights)
        return cls(function, spec, [(part, part.trainable) for part in parts])

    def leave_with(self, model: keras.Model) -> None:
        """For the next step of any kind, unless the model is compiled before it. An earlier one stays."""
        if model.train_function is not self.function or hasattr(self.function, _MARK):
            return
        waiting = [self]

        @functools.wraps(self.function)
        def train_function(iterator: Iterator[Any]) -> Any:
            if waiting:
                waiting.pop()._make_up()
            return self.function(iterator)

        setattr(train_function, _MARK, True)
        model.train_function = train_function

    def _make_up(self) -> None:
        if changed := [(part, then) for part, then in self.trainable if part.trainable != then]:
            say(_CHANGED)
            with contextlib.suppress(Refusal), rejecting_failures(), internals.with_trainable(changed):
                graph_function(lambda batch: self.function(iter([batch]))).get_concrete_function(self.spec)


def of_any_size(spec: Any) -> Any:
    def loosened(part: Any) -> Any:
        is_dense = isinstance(part, tf.TensorSpec) and part.shape.rank
        return tf.TensorSpec([None, *part.shape[1:]], part.dtype) if is_dense else part

    return tf.nest.map_structure(loosened, spec)
