"""Follow how Keras 2 reads its input, which it does inside the graph of each step."""

import importlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tfspeed.internals.frames import module_of, outwards
from tfspeed.internals.patches import Original

_TRAINING = "tf_keras.src.engine.training"
_FUNCTIONS = ("train_function", "test_function", "predict_function")


class StepCounter:
    """Tells each iterator how many elements Keras's graph has taken, so that it can change over mid-epoch."""

    def __init__(self, seconds_waited: Callable[[], float]) -> None:
        self._seconds_waited = seconds_waited
        self._iterators: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()

    def patches(self) -> Iterator[tuple[Any, str, Any]]:
        handler = importlib.import_module("tf_keras.src.engine.data_adapter").DataHandler
        yield handler, "enumerate_epochs", self._epochs
        yield handler, "steps", self._steps

    def _epochs(self, original: Original, handler: Any) -> Iterator[tuple[int, Any]]:
        from tfspeed.internals.data.switchable import Switchable

        for epoch, iterator in original(handler):
            self._iterators.pop(handler, None)
            if isinstance(iterator, Switchable):
                self._iterators[handler] = weakref.ref(iterator)
            yield epoch, iterator

    def _steps(self, original: Original, handler: Any) -> Iterator[int]:
        from tfspeed.internals.data.switchable import graph_reading

        iterator = self._iterators.pop(handler, lambda: None)()
        for step in original(handler):
            if iterator is None or iterator.in_graph or not _reads_once_a_step(handler._model):
                yield step
                continue
            with graph_reading(iterator) as read:
                before = self._seconds_waited()
                yield step
                read.count, read.waited = handler.step_increment + 1, self._seconds_waited() - before


def _reads_once_a_step(model: Any) -> bool:
    """Return whether the steps are Keras's own graphs. A script's may read any number of batches."""
    held = getattr(model, "__dict__", {})
    written = (getattr(held[name], "python_function", None) for name in _FUNCTIONS if held.get(name))
    return (
        bool(held)
        and not held.get("_autotune_steps_per_execution")
        and not sys.modules["tensorflow"].config.functions_run_eagerly()
        and all(getattr(each, "__globals__", {}).get("__name__") == _TRAINING for each in written)
    )


def stop_evaluating(model: Any) -> None:
    """End the validation of a `fit` after this step, and skip all later ones."""
    model._eval_data_handler._insufficient_data = True


def is_tracing_a_step() -> bool:
    """Return whether this thread is tracing the function of a `fit` or a `predict`, for one device."""
    tf = sys.modules["tensorflow"]
    if not tf.inside_function() or tf.distribute.has_strategy():
        return False
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph.outer_graph, "building_function", False):
        graph = graph.outer_graph
    in_keras = any(module_of(frame) == _TRAINING for frame in outwards(sys._getframe()))
    return in_keras and graph.name in ("train_function", "predict_function")


def unscoped_variable(value: float) -> Any:
    """Return a variable on the CPU of which neither a trace under way nor a creator scope learns."""
    tf = sys.modules["tensorflow"]
    variables = importlib.import_module("tensorflow.python.ops.resource_variable_ops")
    with tf.init_scope(), tf.device("CPU:0"):
        return variables.ResourceVariable(value, trainable=False, dtype=tf.float64)
