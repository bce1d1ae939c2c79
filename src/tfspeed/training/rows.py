"""NumPy inputs held as tensors, so that a train loop gathers its batches without tf.data.

Keras's own adapter converts the arrays and draws the order, and each epoch is compared with the batches that
Keras would have given before it is used.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.experiment.engine import Rejected
from tfspeed.internals import datasets, keras_models
from tfspeed.internals.keras_models import KERAS_BATCH_SIZE
from tfspeed.pipeline import memory

# Two orders that agree on this many examples are the same order.
_EXAMPLES_TO_COMPARE = 32
# While they are converted, the arrays are held twice more.
_COPIES = 2


def batch_of(tensors: Any, order: tf.Tensor, batch_size: int, index: Any) -> Any:
    chosen = order[index * batch_size : (index + 1) * batch_size]
    return tf.nest.map_structure(lambda tensor: tf.gather(tensor, chosen), tensors)


def against_rows(arguments: Mapping[str, Any], room: int | None) -> tuple[str, str] | None:
    """A code and a reason, where arrays must stay with Keras."""
    arrays = [a for a in keras.tree.flatten([arguments.get(name) for name in ("x", "y")]) if a is not None]
    if keras_models.steps_per_epoch(arguments) or arguments.get("shuffle") == "batch":
        return "own-order", "with steps_per_epoch, a limit on it or shuffle='batch', Keras's order is its own"
    if _COPIES * sum(4 * math.prod(size or 1 for size in array.shape) for array in arrays) > memory.unclaimed(
        room
    ):
        return "no-memory", "another copy of the arrays does not fit the memory budget"
    return None


@dataclass(eq=False)
class Rows:
    tensors: Any = field(repr=False)
    batch_size: int
    order: tf.Tensor = field(repr=False)
    _orders: tf.data.Dataset = field(repr=False)
    _agreed: int = 0  # examples of this epoch

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Rows":
        everything = int(keras.tree.flatten(arguments["x"])[0].shape[0])
        with keras_models.adapted({**arguments, "batch_size": everything, "shuffle": False}) as whole:
            specs = tf.nest.flatten(whole.element_spec)
            if not all(isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string for spec in specs):
                raise Rejected("not-dense", "only dense arrays of numbers are gathered")
            tensors = next(datasets.iterator(whole))
        count = len(tf.nest.flatten(tensors)[0])
        numbers = {"x": np.arange(count), "batch_size": count, "shuffle": arguments.get("shuffle", True)}
        with keras_models.adapted(numbers) as orders:
            return cls(tensors, arguments.get("batch_size") or KERAS_BATCH_SIZE, _next_order(orders), orders)

    @property
    def batches(self) -> int:
        return -(-len(self.order) // self.batch_size)

    @property
    def trusted(self) -> bool:
        return self._agreed >= _EXAMPLES_TO_COMPARE

    def batch(self, index: int) -> Any:
        return batch_of(self.tensors, self.order, self.batch_size, index)

    def begin_epoch(self) -> None:
        self._agreed = 0

    def agrees(self, index: int, given: Any) -> bool:
        """Whether the batch that Keras has given is ours of this number, in this order or the next one."""
        if not self._equals(index, given):
            if self._agreed:
                return False
            self.order = _next_order(self._orders)
            if not self._equals(index, given):
                return False
        self._agreed += self.batch_size
        return True

    def _equals(self, index: int, given: Any) -> bool:
        pairs = zip(tf.nest.flatten(self.batch(index)), tf.nest.flatten(given), strict=True)
        return all(ours.numpy().tobytes() == theirs.numpy().tobytes() for ours, theirs in pairs)


def _next_order(orders: tf.data.Dataset) -> tf.Tensor:
    return tf.nest.flatten(next(datasets.iterator(orders)))[0]
