"""A change of the train step holds only while the step is traced.

So the model itself stays as the script made it: for its validation, its checkpoints and its export.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from tfspeed.internals.keras import output_losses

TrainStep = Callable[[Any], Any]  # from a batch to its logs
Change = Callable[[TrainStep, Any], Any]  # takes a step on a batch, in its own way; equal by value


def changed(step: TrainStep, changes: Sequence[Change]) -> TrainStep:
    """The first change is the outermost."""
    for change in reversed(changes):
        step = partial(change, step)
    return step


@dataclass(frozen=True)
class LoggedAsByKeras:
    """A Change: a batch of another size counts as much in each output's logged loss as it does for Keras."""

    model: Any
    usual_rows: int

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        def weight() -> tf.Tensor:
            first = next(part for part in tf.nest.flatten(batch) if part is not None and part.shape.rank)
            return output_losses.weight_of(tf.cast(tf.shape(first)[0], tf.int32), self.usual_rows)

        with output_losses.weighted(self.model, weight):
            return step(batch)


@contextlib.contextmanager
def swapped(owner: object, **attributes: Any) -> Iterator[None]:
    """Not by setattr, with which Keras would track the values, and later save them."""
    held = vars(owner)
    before = {name: held[name] for name in attributes if name in held}
    held.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del held[name]
        held.update(before)
