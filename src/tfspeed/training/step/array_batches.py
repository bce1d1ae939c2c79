"""Gather the batches of NumPy inputs inside a train loop, without tf.data.

The arrays are the copies that Keras took as `fit` began, so later edits of the originals count for neither.
Keras's own adapter draws the order, and each epoch is compared with Keras's batches before it is used.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.adapters.inputs import FitInput
from tfspeed.internals.data import datasets
from tfspeed.internals.keras import keras_models
from tfspeed.internals.keras.keras_models import KERAS_BATCH_SIZE
from tfspeed.refusal import Refusal

# Two orders that agree on this many examples are the same order.
_EXAMPLES_TO_COMPARE = 32


def gather_batch(tensors: Any, order: tf.Tensor, batch_size: int, index: Any) -> Any:
    chosen = order[index * batch_size : (index + 1) * batch_size]
    return tf.nest.map_structure(lambda tensor: tf.gather(tensor, chosen), tensors)


@dataclass(eq=False)
class ArrayBatches:
    tensors: Any = field(repr=False)
    batch_size: int
    order: tf.Tensor = field(repr=False)
    _orders: tf.data.Dataset = field(repr=False)
    is_dropped: bool = False  # by all who take steps on them, once Keras's batches have to be used
    _matched: int = 0  # examples of this epoch

    @classmethod
    def of(cls, dataset: tf.data.Dataset, arguments: Mapping[str, Any]) -> "ArrayBatches":
        """Take the arrays from the dataset that Keras has made of these arguments, or raise Refusal."""
        held, spec = keras_models.arrays_in(dataset)
        parts = tf.nest.flatten(spec)
        if not all(isinstance(part, tf.TensorSpec) and part.dtype != tf.string for part in parts):
            raise Refusal("not-dense", "only dense arrays of numbers are gathered")
        tensors = tf.nest.pack_sequence_as(dataset.element_spec, held)
        count = len(tf.nest.flatten(tensors)[0])
        numbers = {"x": np.arange(count), "batch_size": count, "shuffle": arguments.get("shuffle", True)}
        with FitInput(numbers).batches() as orders:
            return cls(tensors, arguments.get("batch_size") or KERAS_BATCH_SIZE, _next_order(orders), orders)

    @property
    def full_batches(self) -> int:
        return len(self.order) // self.batch_size

    @property
    def dataset(self) -> tf.data.Dataset:
        """A new dataset like Keras's, over the same tensors."""
        x, y, weights = keras.utils.unpack_x_y_sample_weight(self.tensors)
        arguments = {"x": x, "y": y, "sample_weight": weights, "batch_size": self.batch_size}
        with FitInput(arguments).batches() as dataset:
            return dataset

    @property
    def is_verified(self) -> bool:
        return self._matched >= _EXAMPLES_TO_COMPARE

    def batch(self, index: int) -> Any:
        return gather_batch(self.tensors, self.order, self.batch_size, index)

    def begin_epoch(self) -> None:
        self._matched = 0

    def matches(self, index: int, given: Any) -> bool:
        """Return whether Keras's batch is ours of this number, in this order or in the next one."""
        if not self._equals(index, given):
            if self._matched:
                return False
            self.order = _next_order(self._orders)
            if not self._equals(index, given):
                return False
        self._matched += self.batch_size
        return True

    def _equals(self, index: int, given: Any) -> bool:
        pairs = zip(tf.nest.flatten(self.batch(index)), tf.nest.flatten(given), strict=True)
        return all(ours.numpy().tobytes() == theirs.numpy().tobytes() for ours, theirs in pairs)


def _next_order(orders: tf.data.Dataset) -> tf.Tensor:
    return tf.nest.flatten(next(datasets.iterator(orders)))[0]
