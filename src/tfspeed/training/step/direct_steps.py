"""Take the steps of `evaluate`, `predict` and a validation with less Python around Keras's own traces."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters import train_function
from tfspeed.adapters.calls import ModelCall, Proceed
from tfspeed.adapters.train_function import Replacement, StepFunction, StepKind
from tfspeed.internals.keras import callback_lists, step_traces
from tfspeed.internals.keras.direct_calls import DirectCalls
from tfspeed.training import callbacks
from tfspeed.training.step.single_step import KerasStep, read_in_graph


class _OneCall(Replacement):
    """Stands in for a function until this thread has called it, so the script's callbacks never see it."""

    def __init__(self, model: Any, kind: StepKind, handler: StepFunction) -> None:
        self._thread = threading.get_ident()
        super().__init__(model, kind, handler)

    def __call__(self, *data: Any) -> Any:
        self.restore()
        return super().__call__(*data) if threading.get_ident() == self._thread else self.original(*data)


def _counting(model: keras.Model, function: StepFunction) -> StepFunction | None:
    """Return Keras's function for the script's own groups of steps, with its reads counted."""
    steps = model.steps_per_execution
    is_usual = train_function.is_made_by_keras(function) and step_traces.has_traces(function)
    if not is_usual or steps == 1:
        return None
    return functools.partial(read_in_graph, function, steps)


class DirectSteps(keras.callbacks.Callback):
    """The last callback of a call, which stands in for the model's test or predict function in each step."""

    def __init__(self, call: ModelCall, is_direct: bool = True) -> None:
        super().__init__()
        self.call, self.is_direct = call, is_direct
        self.direct_calls: list[DirectCalls] = []
        self._test_steps: list[tuple[DirectCalls, KerasStep]] = []
        self._listed: keras.callbacks.CallbackList | None = None
        self._handlers: dict[StepKind, tuple[object, StepFunction | None]] = {}  # with Keras's function
        self._waiting: _OneCall | None = None

    def run(self, proceed: Proceed) -> Any:
        """Make the call through `proceed`, with this among its callbacks."""
        try:
            return proceed(self.call.with_arguments(callbacks=[*callbacks.listed(self.call.arguments), self]))
        finally:
            self._withdraw()
            if self._listed is not None:
                callback_lists.restore(self._listed)
            self._listed = None
            self._handlers.clear()

    @property
    def seconds_saved_in_tests(self) -> float:
        return sum(calls.count * step.seconds_saved_in_a_step for calls, step in self._test_steps)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._look_at_callbacks()

    def on_test_begin(self, logs: Any = None) -> None:
        self._look_at_callbacks()

    def on_predict_begin(self, logs: Any = None) -> None:
        self._look_at_callbacks()

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._stand_in("test", self._test_handler)

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._stand_in("predict", self._predict_handler)

    def _look_at_callbacks(self) -> None:
        if self.is_direct:
            self._listed = self._listed or callback_lists.calling(self)
            if self._listed is not None:
                callback_lists.skip_unread_logs(self._listed)

    def _withdraw(self) -> None:
        if self._waiting is not None:
            self._waiting.restore()
            self._waiting = None

    def _stand_in(self, kind: StepKind, make: Callable[[Any], StepFunction | None]) -> None:
        self._withdraw()
        model = self.call.model
        if not self.is_direct or tf.config.functions_run_eagerly():
            return
        function = getattr(model, f"{kind}_function")
        if model.steps_per_execution != 1:
            if kind == "test" and (counted := _counting(model, function)) is not None:
                self._waiting = _OneCall(model, kind, counted)
            return
        if kind not in self._handlers or self._handlers[kind][0] is not function:
            self._handlers[kind] = function, make(function)
        if (handler := self._handlers[kind][1]) is not None:
            self._waiting = _OneCall(model, kind, handler)

    def _test_handler(self, function: Any) -> StepFunction | None:
        if not (train_function.is_made_by_keras(function) and step_traces.has_traces(function)):
            return None
        step = KerasStep(function, None)
        self.direct_calls.append(calls := step.call_directly())
        self._test_steps.append((calls, step))

        def take_step(iterator: Iterator[Any]) -> Any:
            if step.spec is None:
                step.spec = getattr(iterator, "element_spec", None)
            try:
                return step.advance(iterator, 0, 1)[1]
            except StopIteration:
                step.meet_end_of_input()
                raise

        return take_step

    def _predict_handler(self, function: Any) -> StepFunction | None:
        if not step_traces.is_keras_predict_function(function):
            return None
        calls = DirectCalls(function, function.get_concrete_function, by_shape=True)
        self.direct_calls.append(calls)
        return calls


class OwnGroups(DirectSteps):
    """Counts the batches of a `fit` with `steps_per_execution`, so that a faster pipeline can take over."""

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        step = train_function.next_step(self.call.model)
        if step.handler is None and not tf.config.functions_run_eagerly():
            step.handler = _counting(self.call.model, step.function)

    def run(self, proceed: Proceed) -> Any:
        try:
            return super().run(proceed)
        finally:
            train_function.next_step(self.call.model).cancel()
