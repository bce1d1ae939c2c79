"""Combine the results of replicas with unequal parts of a batch into the whole batch's result.

Each replica works out the mean loss of its own rows. The batch's loss is the sum of these, each weighted by
the replica's share of the rows, and so is its gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tfspeed.cluster.job import Refused


def _add_up(strategy: tf.distribute.Strategy, *values: Any) -> Any:
    return [strategy.extended.reduce_to(tf.distribute.ReduceOp.SUM, value, value) for value in values]


def _has_rows(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and bool(value.shape.rank) and value.shape[0] is None


@dataclass
class ReplicaShare:
    """Stands for one replica's rows of a batch while its step is traced."""

    number: int
    replicas: int
    start: tf.Tensor
    rows: tf.Tensor
    total: tf.Tensor
    meet: Callable[..., Any]
    share: Any = field(init=False)
    applied: list[Any] = field(default_factory=list)  # the whole batch's gradients
    same_draws: Any = True  # as on one device

    def __post_init__(self) -> None:
        self.share = tf.cast(self.rows / self.total, tf.float32)
        self._graph = tf.compat.v1.get_default_graph()

    def sum(self, values: Sequence[Any]) -> list[Any]:
        """Sum each value over all replicas. Values travel joined, as a message costs more than a copy."""
        if tf.compat.v1.get_default_graph() is not self._graph:
            raise Refused(
                "the step has an optimizer, a batch normalization or a batch-wide loss inside a tf.cond or a "
                "loop, where replicas cannot meet."
            )
        groups: dict[tf.DType, list[int]] = {}
        for position, value in enumerate(values):
            if isinstance(value, tf.Tensor):
                exact = value.dtype.is_floating and value.dtype != tf.float64
                groups.setdefault(tf.float32 if exact else tf.float64, []).append(position)
        sparse = [position for position, value in enumerate(values) if isinstance(value, tf.IndexedSlices)]
        joined = [
            tf.concat([tf.cast(tf.reshape(values[position], [-1]), dtype) for position in group], 0)
            for dtype, group in groups.items()
        ]
        sent = [*joined, *(values[position] for position in sparse)]
        sums, results = self.meet(_add_up, *sent) if sent else [], list(values)
        for group, total in zip(groups.values(), sums, strict=False):
            pieces = tf.split(
                total, tf.stack([tf.size(values[position]) for position in group]), num=len(group)
            )
            for position, piece in zip(group, pieces, strict=True):
                own = values[position]
                results[position] = tf.ensure_shape(
                    tf.reshape(tf.cast(piece, own.dtype), tf.shape(own)), own.shape
                )
        for position, total in zip(sparse, sums[len(groups) :], strict=True):
            results[position] = total
        return results

    def weighted(self, value: Any) -> Any:
        if isinstance(value, tf.IndexedSlices):
            return tf.IndexedSlices(self.weighted(value.values), value.indices, value.dense_shape)
        return value * tf.cast(self.share, value.dtype)

    def gradients(self, gradients: Sequence[Any]) -> list[Any]:
        whole = self.sum([None if gradient is None else self.weighted(gradient) for gradient in gradients])
        self.applied += [gradient for gradient in whole if gradient is not None]
        return whole

    def moments(self, mean: Any, variance: Any, count: Any) -> tuple[Any, Any]:
        """Return the batch's mean and variance."""
        # Combining each replica's own loses less precision than sums of squares would.
        own = tf.stack([mean, variance, tf.cast(count, mean.dtype) + tf.zeros_like(mean)])
        slots = tf.one_hot(self.number, self.replicas, dtype=own.dtype)

        @tf.custom_gradient
        def shared(value: tf.Tensor) -> Any:
            def backward(upstream: tf.Tensor) -> tf.Tensor:
                return self.sum([self.weighted(upstream)])[0] / tf.cast(self.share, upstream.dtype)

            return self.sum([value])[0], backward

        means, variances, counts = tf.unstack(shared(tf.tensordot(slots, own, 0)), axis=1)
        weights = tf.stop_gradient(tf.math.divide_no_nan(counts, tf.reduce_sum(counts, 0)))
        mean = tf.reduce_sum(weights * means, 0)
        return mean, tf.reduce_sum(weights * (variances + tf.square(means - mean)), 0)

    def whole(self, tensors: Sequence[Any]) -> list[Any]:
        """Gather every replica's rows of each tensor. All go on to compute the same from them."""
        positions = [position for position, tensor in enumerate(tensors) if _has_rows(tensor)]
        if not positions or any(isinstance(t, tf.RaggedTensor | tf.SparseTensor) for t in tensors):
            return list(tensors)
        own = [tensors[position] for position in positions]
        lengths = self.sum(
            [tf.one_hot(self.number, self.replicas, dtype=tf.int32) * tf.shape(t)[0] for t in own]
        )
        starts = [tf.reduce_sum(each[: self.number]) for each in lengths]
        padded = [
            tf.pad(t, [[start, tf.reduce_sum(each[self.number + 1 :])], *[[0, 0]] * (t.shape.rank - 1)])
            for t, start, each in zip(own, starts, lengths, strict=True)
        ]
        results = list(tensors)
        for position, part, start, whole in zip(positions, own, starts, self.sum(padded), strict=True):
            results[position] = self._through(part, tf.stop_gradient(whole), start)
        return results

    def _through(self, part: tf.Tensor, whole: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def spliced(part: tf.Tensor, whole: tf.Tensor) -> Any:
            def backward(upstream: tf.Tensor) -> Any:
                own = tf.convert_to_tensor(upstream)[start : start + tf.shape(part)[0]]
                return own / tf.cast(self.share, own.dtype), None

            return tf.identity(whole), backward

        return spliced(part, whole) if part.dtype.is_floating else whole

    def draw(self, shape: tf.Tensor, draw: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """Return this replica's rows of what one device would draw for the batch."""
        wanted = tf.cast(shape[0], tf.int32)
        each, by_row = wanted // self.rows, tf.equal(wanted % self.rows, 0)
        start = tf.where(by_row, each * self.start, wanted * self.number)
        total = tf.where(by_row, each * self.total, wanted * self.replicas)
        if tf.compat.v1.get_default_graph() is self._graph:
            # Several for each row could be laid out in more than one way. They are still independent.
            self.same_draws = tf.logical_and(self.same_draws, tf.equal(wanted, self.rows))
        return draw(tf.concat([[tf.cast(total, shape.dtype)], shape[1:]], 0))[start : start + wanted]
