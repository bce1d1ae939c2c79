"""Take over the steps of one `fit`. `InFitTuner` and `PlannedFit` build on this.

Keras's own `steps_per_execution` rounds an epoch up to whole groups, and skips the callbacks in between.
Here Keras still calls once for each step. The first call of a group takes all its steps, never beyond the
epoch's end, and the others return its logs.
"""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tfspeed.adapters import train_function
from tfspeed.adapters.calls import ModelCall, Proceed
from tfspeed.adapters.train_function import UNLIMITED, NextStep
from tfspeed.experiment.decisions import declined
from tfspeed.internals.keras import jax_trainer, step_traces
from tfspeed.internals.keras.keras_models import KerasEpochs
from tfspeed.refusal import Refusal
from tfspeed.report.entries import Decision
from tfspeed.training import callbacks
from tfspeed.training.step import by_framework
from tfspeed.training.step.direct_steps import DirectSteps
from tfspeed.training.step.feed.groups import Feed
from tfspeed.training.step.single_step import Progress


class StepDriver(DirectSteps, abc.ABC):
    """The last callback of a `fit`, which has `advance` take the steps in place of Keras's train function."""

    keras_step: Any  # what Keras would run in this epoch: a `KerasStep`, or its like on JAX
    keras_epochs: KerasEpochs

    def __init__(
        self, call: ModelCall, on_declined: Callable[[Decision], None] | None, is_direct: bool = True
    ) -> None:
        self.is_jax = by_framework.is_jax()  # whose direct steps have a callback of their own
        super().__init__(call, is_direct and not self.is_jax)
        self._on_declined = on_declined
        self._new_epoch: int | None = None
        self._function: object = None  # that of `keras_step`
        self._is_driving = False
        self._taken = self._ahead = 0  # the epoch's steps so far, and those that Keras has yet to ask for
        self._limit = UNLIMITED
        self._logs: Any = None
        self.feed: Feed | None = None  # from which all steps are taken, once there is one

    @abc.abstractmethod
    def begin_epoch(self, epoch: int, is_new_step: bool) -> int | None:
        """Prepare an epoch, and return how many of its steps to take, if not all.

        `keras_step` is new in the first epoch, after a callback has compiled, and in each progressive stage.
        """

    @abc.abstractmethod
    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        """Take at most `room` steps, from step `index` of the epoch on. It may raise StopIteration."""

    def on_end_of_input(self) -> None:
        self.keras_step.meet_end_of_input()

    def fit(self, proceed: Proceed) -> Any:
        """Make the call through `proceed`, with this driver among its callbacks."""
        try:
            return self.run(proceed)
        finally:
            train_function.next_step(self.call.model).cancel()
            if self.feed is not None:
                self.feed.close()
            self.feed = None
            # It holds the input's arrays and its next iterator, which must not wait for Python's collector.
            with contextlib.suppress(AttributeError):
                del self.keras_epochs

    @contextlib.contextmanager
    def declining(self, name: str) -> Iterator[None]:
        """Report a Refusal in the block as this setting's, and go on. Without `on_declined`, raise it."""
        try:
            yield
        except Refusal as refusal:
            if self._on_declined is None:
                raise
            self._on_declined(declined(name, refusal, self.call.place))

    def on_train_begin(self, logs: Any = None) -> None:
        self.keras_epochs = KerasEpochs()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._new_epoch = epoch
        if self.feed is not None:
            self.feed.before_iterator()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        step = train_function.next_step(self.call.model)
        if (epoch := self._new_epoch) is not None:
            self._new_epoch = None
            self._start_epoch(epoch, step)
        if self._is_driving and step.function is self._function:
            step.handler = self._take_steps_on_jax if self.is_jax else self._take_steps

    def _start_epoch(self, epoch: int, step: NextStep) -> None:
        # A callback may have wrapped the train function, or switched to eager execution.
        model = self.call.model
        self._is_driving = train_function.is_made_by_keras(step.function) and not (
            callbacks.runs_eagerly(model) or (self.is_jax and model.steps_per_execution != 1)
        )
        # A function that was made for eager steps stays so when the script sets `run_eagerly` back.
        self._is_driving = self._is_driving and (self.is_jax or step_traces.has_traces(step.function))
        if not self._is_driving:
            return
        if is_new := step.function is not self._function:
            spec = None if self.is_jax else self.keras_epochs.dataset.element_spec
            self.keras_step = by_framework.keras_step(model, step.function, spec, step.transforms)
            if self.is_direct and model.steps_per_execution == 1:
                self.direct_calls.append(self.keras_step.call_directly())
        self._function, self._taken, self._ahead = step.function, 0, 0
        if self.feed is not None:
            self.feed.begin_epoch()
        self._limit = min(self.begin_epoch(epoch, is_new) or UNLIMITED, step.step_limit)

    def _take_steps_on_jax(self, state: jax_trainer.State, iterator: Iterator[Any]) -> tuple[Any, Any]:
        jax_trainer.hold(model := self.call.model, state)
        return self._take_steps(iterator), jax_trainer.state_of(model)

    def _take_steps(self, iterator: Iterator[Any]) -> Any:
        """Answer one call of the train function."""
        wanted = self.keras_step.steps_per_call
        while self._ahead < wanted and self._taken < self._limit:
            room = self.steps_left(self._taken) if wanted == 1 else wanted - self._ahead
            try:
                done, logs = self.advance(iterator, self._taken, room)
            except StopIteration:
                done = 0
            if not done and not self._ahead:
                self.on_end_of_input()
                raise StopIteration
            if not done:
                break
            self._taken, self._ahead, self._logs = self._taken + done, self._ahead + done, logs
        self._ahead = max(self._ahead - wanted, 0)
        return self._logs

    def steps_left(self, taken: int) -> int:
        """Return how many steps may be taken without asking Keras, which is waiting for step `taken`."""
        if self.call.model.stop_training:
            return 1  # Keras looks only after a step
        return max(min(self.keras_epochs.steps_left(taken) or UNLIMITED, self._limit - taken), 1)
