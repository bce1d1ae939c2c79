"""Take the steps of `fit`, `evaluate` and `predict` on JAX with less Python. Imports no TensorFlow.

Keras calls its own compiled step, on the same batches. What goes is its `device_put` of each batch, which a
CPU does not need, its tracking of each state, and its conversion of logs that nobody reads.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import keras

from tfspeed.adapters import train_function
from tfspeed.adapters.calls import ModelCall, Proceed
from tfspeed.adapters.train_function import StepKind
from tfspeed.experiment import job_clock
from tfspeed.internals.keras import callback_lists, jax_trainer
from tfspeed.internals.keras.attributes import overrides

_END = object()


class DirectJaxSteps(keras.callbacks.Callback):
    """A callback that acts only as a call or an epoch begins."""

    def __init__(self, call: ModelCall) -> None:
        super().__init__()
        self.call = call
        self.count = 0  # of the batches that went straight to a step
        self._undo = contextlib.ExitStack()
        self._readers: list[Any] = []
        self._listed: keras.callbacks.CallbackList | None = None

    def run(self, proceed: Proceed) -> Any:
        """Make the call through `proceed`, with this among its callbacks where Keras lists those itself."""
        given = self.call.arguments.get("callbacks")
        if isinstance(given, keras.callbacks.CallbackList) or not jax_trainer.is_plain():
            return proceed(self.call)
        with self._undo, jax_trainer.state_untracked(self.call.model):
            self._undo.callback(self._let_go)
            listed = keras.tree.flatten(given) if given else []
            return proceed(self.call.with_arguments(callbacks=[*listed, self]))

    def on_train_begin(self, logs: Any = None) -> None:
        self._read_on_host("train")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._skip_unread_logs()

    def on_test_begin(self, logs: Any = None) -> None:
        self._read_on_host("test")
        self._skip_unread_logs()

    def on_predict_begin(self, logs: Any = None) -> None:
        self._read_on_host("predict")
        self._skip_unread_logs()

    def _skip_unread_logs(self) -> None:
        self._listed = self._listed or callback_lists.calling(self)
        if self._listed is None:
            return
        # Converting the logs waits for the step, before which no batch may be written into.
        if all(map(jax_trainer.makes_new_batches, self._readers)):
            callback_lists.skip_unread_logs(self._listed)
        else:
            callback_lists.restore(self._listed)

    def _let_go(self) -> None:
        """Break the cycles in which the call's input would wait for Python's collector."""
        if self._listed is not None:
            callback_lists.restore(self._listed)
        self._listed = None
        self._readers.clear()

    def _read_on_host(self, kind: StepKind) -> None:
        reader = jax_trainer.calling_reader()
        if reader is None or any(reader is other for other in self._readers):
            return
        self._readers.append(reader)
        # Keras sends a batch to an accelerator while the step before it runs.
        if jax_trainer.makes_new_batches(reader) and jax.default_backend() == "cpu":
            is_wanted = functools.partial(self._is_read_by_keras, kind)
            self._undo.enter_context(jax_trainer.reading_on_host(reader, is_wanted, self._timed))

    def _is_read_by_keras(self, kind: StepKind) -> bool:
        """Return whether batches go straight into a compiled step, which takes NumPy's arrays for JAX's."""
        model = self.call.model
        function = train_function.original(model) if kind == "train" else getattr(model, f"{kind}_function")
        return (
            jax_trainer.is_compiled(model)
            and model.steps_per_execution == 1
            and train_function.is_made_by_keras(function)
            and not overrides(model, keras.Model, f"make_{kind}_function")
        )

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        read = functools.partial(next, iter(batches), _END)
        for clock in job_clock.running:
            read = functools.partial(clock.charger(job_clock.INPUT), read)
        while (batch := read()) is not _END:
            self.count += 1
            yield batch
