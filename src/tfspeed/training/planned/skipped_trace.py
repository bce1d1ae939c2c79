"""Make up for the trace of Keras's own step that a planned `fit` has skipped.

A trace holds the `trainable` of its time, so in Keras a change counts only after `compile`. Traced first in a
later `fit`, the step would take the change up at once, or fail on weights that its optimizer does not know.
The trace takes time, so it is made only where there has been a change.
"""

import contextlib
from typing import Any

import keras

from tfspeed.adapters import train_function
from tfspeed.experiment.engine import rejecting_failures
from tfspeed.internals.keras import keras_models
from tfspeed.internals.keras import training as internals
from tfspeed.messages import say
from tfspeed.refusal import Refusal
from tfspeed.training.step.single_step import graph_function

_CHANGED = "`trainable` has changed since the planned fit, and Keras needs `compile` to take that up."


class SkippedTrace:
    """Remembers what was trainable when Keras would have traced `function` for batches of this spec."""

    def __init__(self, model: keras.Model, function: train_function.StepFunction, spec: Any) -> None:
        self.function, self._spec = function, spec
        parts = (*keras_models.all_layers(model), *model.weights)
        self._trainable = [(part, part.trainable) for part in parts]

    def schedule(self, model: keras.Model) -> None:
        """Make up for the trace before the model's next step of any kind, unless it is compiled first."""
        if train_function.original(model) is self.function:
            step = train_function.next_step(model)
            step.preparation = step.preparation or self._make_up

    def _make_up(self) -> None:
        if changed := [(part, then) for part, then in self._trainable if part.trainable != then]:
            say(_CHANGED)
            with contextlib.suppress(Refusal), rejecting_failures(), internals.with_trainable(changed):
                graph_function(lambda batch: self.function(iter([batch]))).get_concrete_function(self._spec)
