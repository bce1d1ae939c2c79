"""Define transforms of the train step, which hold only while the step is traced.

So the model itself stays as the script made it: for its validation, its checkpoints and its export.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from tfspeed.internals.keras import output_losses

TrainStep = Callable[[Any], Any]  # from a batch to its logs
StepTransform = Callable[[TrainStep, Any], Any]  # takes a step on a batch, in its own way; equal by value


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
