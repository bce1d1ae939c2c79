"""Keras callbacks that make the early epochs cheaper. The last epoch, and all validation, are as written."""

from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import keras

from tfspeed.refusal import Refusal
from tfspeed.training.recipes import ramps
from tfspeed.training.step.changes import Change, changed, swapped


class _TrainFunction:
    """Stands in for the model's own, on behalf of all the progressive callbacks of one `fit`."""

    def __init__(self, model: keras.Model) -> None:
        self.model, self.written = model, model.train_function
        self.changes: dict[Progressive, Change | None] = {}
        self.announced, self.skipping = False, False
        self._made: tuple[list[Change], Any] = ([], self.written)
        self._logs: Any = None

    def __call__(self, iterator: Iterator[Any]) -> Any:
        # Such a call is `train_on_batch`'s, or that of a later `fit` after ours was interrupted.
        if not self.announced:
            return self.written(iterator)
        self.announced = False
        if not self.skipping:
            try:
                self._logs = self._function()(iterator)
            except Refusal as refusal:
                raise ValueError(
                    f"progressive training is not possible here: {refusal}"
                ) from refusal.__cause__
        return self._logs

    def _function(self) -> Any:
        changes = [change for change in self.changes.values() if change is not None]
        if changes != self._made[0]:
            step = changed(self.model.train_step, changes)
            with swapped(self.model, train_step=lambda batch: step(batch), train_function=None):
                self.model.make_train_function()
                self._made = (changes, self.model.train_function if changes else self.written)
        return self._made[1]


class Progressive(keras.callbacks.Callback):
    def __init__(self, start: float, until: float, may_start_at_zero: bool = False) -> None:
        super().__init__()
        for name, value in (("start", start), ("until", until)):
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value <= 1:
                raise ValueError(f"{name} must be a share from 0 to 1, not {value!r}")
        if start == 0 and not may_start_at_zero:
            raise ValueError("start must be above 0")
        self.start, self.until = start, until

    def _change(self, epoch: int) -> Change | None:
        return None

    def _share(self, epoch: int) -> float:
        return ramps.share_in(epoch, self.params["epochs"], self.start, self.until, ramps.TRACED_STAGES)

    def on_train_begin(self, logs: Any = None) -> None:
        self.on_train_end()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not isinstance(self.model.train_function, _TrainFunction):
            self.model.train_function = _TrainFunction(self.model)
        self._function = self.model.train_function
        self._function.changes[self] = self._change(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._function.announced = True

    def on_train_end(self, logs: Any = None) -> None:
        if isinstance(self.model.train_function, _TrainFunction):
            self.model.train_function = self.model.train_function.written


class ProgressiveResizing(Progressive):
    """Train on smaller images first. The model must not depend on their size, as with global pooling.

    Args:
        start: The first epoch's share of the images' height and width.
        until: The share of the epochs after which they have their full size.
    """

    def __init__(self, *, start: float = 0.5, until: float = ramps.UNTIL) -> None:
        super().__init__(start, until)

    def _change(self, epoch: int) -> Change | None:
        return ramps.Resized(self.model, share) if (share := self._share(epoch)) < 1 else None


class ProgressiveAugmentation(Progressive):
    """Augment few batches at first, and all of them in the end.

    Args:
        augment: A layer or a function, for a batch of inputs. By default, the model's random image layers.
        start: The share of the first epoch's batches that are augmented.
        until: The share of the epochs after which all are.
    """

    def __init__(
        self, augment: Callable[[Any], Any] | None = None, *, start: float = 0.0, until: float = ramps.UNTIL
    ) -> None:
        super().__init__(start, until, may_start_at_zero=True)
        if augment is not None and not callable(augment):
            raise TypeError(f"augment must be a layer or a function, not {augment!r}")
        self.augment = augment

    def _change(self, epoch: int) -> Change | None:
        share = self._share(epoch)
        return (
            None if share == 1 and self.augment is None else ramps.Augmented(self.model, share, self.augment)
        )


class ProgressiveSampling(Progressive):
    """Train on the first part of each early epoch only. The data must be shuffled.

    Args:
        start: The share of the first epoch's batches that are trained on.
        until: The share of the epochs after which all are.
    """

    def __init__(self, *, start: float = 0.5, until: float = ramps.UNTIL) -> None:
        super().__init__(start, until)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not (steps := self.params["steps"]):
            raise ValueError("ProgressiveSampling needs an input of known length, or steps_per_epoch")
        super().on_epoch_begin(epoch)
        self._steps = ramps.steps_in(epoch, self.params["epochs"], steps, self.start, self.until)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_begin(batch)
        self._function.skipping = batch >= self._steps
