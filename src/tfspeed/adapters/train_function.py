"""The only module that replaces a Keras model's `train_function`, or its test or predict function.

`fit` calls `model.train_function(iterator)` for each step. Step tuning, plans and progressive callbacks
take over there one step at a time, through `next_step`. So between steps, and after an error, the model has
Keras's own function. `launch` takes over all calls of a function, through a `Replacement`.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, Literal

from tfspeed.internals.keras.attributes import overridden

StepKind = Literal["train", "test", "predict"]
# Takes its batches from an iterator, and returns the logs. On JAX it also takes and returns the state.
StepFunction = Callable[..., Any]
UNLIMITED = 1 << 30


class Replacement:
    """Stands in for one of a model's functions until `restore` is called."""

    def __init__(self, model: Any, kind: StepKind, handler: StepFunction | None = None) -> None:
        # Keras's `__setattr__` is too slow to be called for each step.
        self._attributes, self._name = vars(model), f"{kind}_function"
        self.original, self.handler = self._attributes[self._name], handler
        self._attributes[self._name] = self

    def __call__(self, *data: Any) -> Any:
        return (self.handler or self.original)(*data)

    @property
    def is_installed(self) -> bool:
        """False once it has been restored, or the script has compiled again or assigned a function."""
        return self._attributes[self._name] is self

    def restore(self) -> None:
        if self.is_installed:
            self._attributes[self._name] = self.original


class NextStep(Replacement):
    """Stands in for the train function for one call. Callbacks fill it in, and the last `handler` is used."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, "train")
        self.preparation: Callable[[], None] | None = None  # runs first, even if the call is a later fit's
        self._reset()

    def _reset(self) -> None:
        self.handler = None
        self.transforms: tuple[Any, ...] = ()  # of `train_step`, for this epoch
        self.function: StepFunction = self.original  # made by Keras, with those transforms
        self.step_limit = UNLIMITED  # the steps of this epoch that are to be taken
        self._history = self._attributes.get("history")

    def _forget_earlier_fit(self) -> None:
        # An error may end a fit before the call. Keras gives each fit a new history.
        if self._history is not self._attributes.get("history"):
            self._reset()

    def __call__(self, *data: Any) -> Any:
        self._forget_earlier_fit()
        preparation, handler, self.preparation = self.preparation, self.handler, None
        self.cancel()
        if preparation is not None:
            preparation()
        return (handler or self.original)(*data)

    def cancel(self) -> None:
        """Put the original function back, as soon as no preparation is waiting."""
        self._reset()
        if self.preparation is None:
            self.restore()


def next_step(model: Any) -> NextStep:
    """Take over the next call of the model's train function, together with whoever has done so already."""
    if not isinstance(pending := model.train_function, NextStep):
        return NextStep(model)
    pending._forget_earlier_fit()
    return pending


def original(model: Any) -> StepFunction | None:
    """Return the train function that the model would have without tfspeed."""
    function = model.train_function
    return function.original if isinstance(function, NextStep) else function


def is_made_by_keras(function: object) -> bool:
    # Not by `__module__`, which `functools.wraps` copies to a script's wrapper.
    return inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith("keras.")


def set_aside(model: Any) -> contextlib.AbstractContextManager[None]:
    """Have Keras make new train, test and predict functions, which last until the block ends."""
    return overridden(model, train_function=None, test_function=None, predict_function=None)


def made_with(model: Any, train_step: Callable[..., Any]) -> StepFunction:
    """Return the train function that Keras makes of another `train_step`. The model keeps its own."""
    with set_aside(model), overridden(model, train_step=train_step):
        model.make_train_function()
        return model.train_function
