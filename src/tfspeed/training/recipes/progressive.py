"""These Keras callbacks make the early epochs cheaper. The last epoch, and all validation, are as written."""

import functools
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any

from tfspeed.adapters import train_function
from tfspeed.adapters.train_function import StepFunction
from tfspeed.refusal import Refusal
from tfspeed.training.callbacks import ProgressiveCallback
from tfspeed.training.recipes import ramps
from tfspeed.training.step.transforms import StepTransform, transformed


class Progressive(ProgressiveCallback):
    """Transforms the train step, or limits the number of steps, by a schedule over the epochs."""

    def __init__(self, start: float, until: float, may_start_at_zero: bool = False) -> None:
        super().__init__()
        for name, value in (("start", start), ("until", until)):
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value <= 1:
                raise ValueError(f"{name} must be a share from 0 to 1, not {value!r}")
        if start == 0 and not may_start_at_zero:
            raise ValueError("start must be above 0")
        self.start, self.until = start, until
        self._made: tuple[object, StepFunction] | None = None  # a train function, after what it was made of
        self._logs: Any = None

    def _transform(self, epoch: int) -> StepTransform | None:
        return None

    def _step_limit(self, epoch: int) -> int:
        return train_function.UNLIMITED

    def _share(self, epoch: int) -> float:
        return ramps.share_in(epoch, self.params["epochs"], self.start, self.until, ramps.TRACED_STAGES)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._in_epoch = self._transform(epoch), self._step_limit(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Each progressive callback adds to what those before it have asked for.
        step, (transform, limit) = train_function.next_step(self.model), self._in_epoch
        if transform is not None:
            step.transforms += (transform,)
            step.function = self._function_with(step.transforms, step.original)
        step.step_limit = min(step.step_limit, limit)
        step.handler = functools.partial(self._take_step, step.function if batch < step.step_limit else None)

    def on_train_end(self, logs: Any = None) -> None:
        self._made = None

    on_train_begin = on_train_end  # which an interrupted fit has not reached

    def _take_step(self, function: StepFunction | None, iterator: Iterator[Any]) -> Any:
        if function is not None:
            self._logs = function(iterator)
        return self._logs

    def _function_with(self, transforms: Sequence[StepTransform], original: StepFunction) -> StepFunction:
        """Return Keras's train function for the transformed step. It is traced once for each stage."""
        if self._made is None or self._made[0] != (transforms, original):
            step = transformed(self.model.train_step, transforms)

            def train_step(batch: Any) -> Any:
                try:
                    return step(batch)
                except Refusal as refusal:
                    message = f"progressive training is not possible here: {refusal}"
                    raise ValueError(message) from refusal.__cause__

            self._made = (transforms, original), train_function.made_with(self.model, train_step)
        return self._made[1]


class ProgressiveResizing(Progressive):
    """Train on smaller images first. The model must not depend on their size, as with global pooling.

    Args:
        start: The first epoch's share of the images' height and width.
        until: The share of the epochs after which they have their full size.
    """

    def __init__(self, *, start: float = 0.5, until: float = ramps.UNTIL) -> None:
        super().__init__(start, until)

    def _transform(self, epoch: int) -> StepTransform | None:
        return ramps.ResizeImages(self.model, share) if (share := self._share(epoch)) < 1 else None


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

    def _transform(self, epoch: int) -> StepTransform | None:
        share = self._share(epoch)
        return (
            None
            if share == 1 and self.augment is None
            else ramps.AugmentSomeBatches(self.model, share, self.augment)
        )


class ProgressiveSampling(Progressive):
    """Train on the first part of each early epoch only. The data must be shuffled.

    Args:
        start: The share of the first epoch's batches that are trained on.
        until: The share of the epochs after which all are.
    """

    def __init__(self, *, start: float = 0.5, until: float = ramps.UNTIL) -> None:
        super().__init__(start, until)

    def _step_limit(self, epoch: int) -> int:
        if not (steps := self.params["steps"]):
            raise ValueError("ProgressiveSampling needs an input of known length, or steps_per_epoch")
        return ramps.steps_in(epoch, self.params["epochs"], steps, self.start, self.until)
