"""One version of a model's train step, and the ways of taking many steps with it."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import keras
import tensorflow as tf

from tfspeed.training.changes import Change, changed
from tfspeed.training.rows import Rows, batch_of

Progress = tuple[int, Any]  # the steps that were taken, and the last one's logs


def finished(logs: Any) -> Any:
    """As NumPy values, for which an accelerator has to finish its work."""
    return keras.tree.map_structure(lambda value: value.numpy() if tf.is_tensor(value) else value, logs)


class Stepper:
    """`on_host` are changes that stay outside XLA, which would ignore their seeds and drop their checks."""

    def __init__(
        self,
        model: keras.Model,
        spec: Any,
        changes: Sequence[Change] = (),
        xla: bool = False,
        on_host: Sequence[Change] = (),
    ) -> None:
        def train_step(batch: Any) -> Any:
            return changed(model.train_step, changes)(batch)

        inner = graph_function(train_step, jit_compile=True) if xla else train_step

        def step(batch: Any) -> Any:
            return changed(inner, on_host)(plain(batch))

        self.spec, self._step = spec, graph_function(step)

    def trace(self) -> Any:
        """For every batch of the input. Raises whatever the model does."""
        return self._step.get_concrete_function(self.spec)

    traced = cached_property(trace)

    def one(self, batch: Any) -> Any:
        return self.traced(batch)

    def from_iterator(self, iterator: Iterator[Any], count: int) -> Progress:
        """Fewer than `count` steps where the input ends. It reads no batch that it does not train on."""
        done, logs = self._iterator_loop(iterator, tf.constant(count))
        return int(done), logs

    def from_rows(self, rows: Rows, first: int, count: int) -> Progress:
        bounds = tf.constant([first, first + count], tf.int64)
        return count, self._rows_loop(rows.tensors, rows.order, rows.batch_size, bounds)

    def _no_logs(self) -> Any:
        def zeros(value: Any) -> Any:
            sizes = [size or 0 for size in value.shape] if value.shape.rank else []
            return tf.zeros(sizes, value.dtype)

        return tf.nest.map_structure(zeros, self.traced.structured_outputs)

    def _repeat(self, going: Callable[..., Any], body: Callable[..., Any], *counters: Any) -> Any:
        shapes = tf.nest.map_structure(lambda value: value.shape, self.traced.structured_outputs)
        return tf.while_loop(
            going,
            body,
            (*counters, self._no_logs()),
            shape_invariants=(*(counter.shape for counter in counters), shapes),
            parallel_iterations=1,
        )

    @cached_property
    def _iterator_loop(self) -> Any:
        def loop(iterator: Any, count: tf.Tensor) -> Any:
            def body(done: tf.Tensor, _: tf.Tensor, logs: Any) -> Any:
                batch = iterator.get_next_as_optional()
                more = batch.has_value()
                logs = tf.cond(more, lambda: self.traced(batch.get_value()), lambda: logs)
                return done + tf.cast(more, done.dtype), more, logs

            done, _, logs = self._repeat(
                lambda done, more, _: more & (done < count), body, tf.constant(0), tf.constant(True)
            )
            return done, logs

        return graph_function(loop)

    @cached_property
    def _rows_loop(self) -> Any:
        def loop(tensors: Any, order: tf.Tensor, batch_size: int, bounds: tf.Tensor) -> Any:
            def body(index: tf.Tensor, _: Any) -> Any:
                return index + 1, self.traced(batch_of(tensors, order, batch_size, index))

            return self._repeat(lambda index, _: index < bounds[1], body, bounds[0])[1]

        return graph_function(loop)


def graph_function(function: Callable[..., Any], jit_compile: bool | None = None) -> Any:
    """As in Keras, so that AutoGraph treats the script's code alike."""
    return tf.function(tf.autograph.experimental.do_not_convert(function), jit_compile=jit_compile)


def plain(batch: Any) -> Any:
    """Keras passes a missing input as an empty Optional."""
    return tf.nest.map_structure(
        lambda part: None if isinstance(part, tf.experimental.Optional) else part, batch
    )
