"""Notice whether a stretch of work uses TensorFlow at all, and whether it trains."""

import weakref
from collections.abc import Callable
from typing import Any

from tfspeed.adapters.calls import ModelCall, Proceed
from tfspeed.internals.graph import gradients
from tfspeed.session.participant import CompiledCall, DatasetRead, Participant

# A function that was traced earlier shows no gradient when it is called, so its graph has to tell.
_trains: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class Activity(Participant):
    ACTIVITY = "noticing what is trained"
    CONSEQUENCE = "A report may not be shown."

    def __init__(
        self, on_use: Callable[[], object] = tuple, on_training: Callable[[], object] = tuple
    ) -> None:
        """Each of the two functions is called once, the first time."""
        self._on_use, self._on_training = on_use, on_training
        self.used = self.trained = False

    def around_model_call(self, call: ModelCall, proceed: Proceed) -> Any:
        self._note(trains=call.method == "fit")
        return proceed(call)

    def around_iterator(self, read: DatasetRead, proceed: Callable[[DatasetRead], Any]) -> Any:
        self._note(trains=False)
        return proceed(read)

    def around_gradient(self, sources: Any, proceed: Callable[[Any], Any]) -> Any:
        from tfspeed.diagnosis.findings.calls import are_weights

        if not self.trained and are_weights(sources):
            self._note(trains=True)
        return proceed(sources)

    def around_compiled_call(self, call: CompiledCall, proceed: Callable[[CompiledCall], Any]) -> Any:
        if not self.trained and call.function.experimental_get_tracing_count():
            if call.function not in _trains:
                _trains[call.function] = gradients.trains(call.function)
            self._note(_trains[call.function])
        return proceed(call)

    def _note(self, trains: bool) -> None:
        if not self.used:
            self.used = True
            self._on_use()
        if trains and not self.trained:
            self.trained = True
            self._on_training()
