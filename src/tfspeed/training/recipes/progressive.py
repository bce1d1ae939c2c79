"""Make the early epochs cheaper, by transforms of the step that plans and these Keras callbacks apply.

The last epoch, and all validation, are as written.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import keras
import numpy as np

from tfspeed.adapters import train_function
from tfspeed.adapters.state import optimizers_of
from tfspeed.adapters.train_function import StepFunction
from tfspeed.internals.keras import keras_models
from tfspeed.internals.keras.keras_models import overridden
from tfspeed.refusal import Refusal
from tfspeed.training.callbacks import ProgressiveCallback
from tfspeed.training.step import by_framework
from tfspeed.training.step.single_step import StepTransform, TrainStep

UNTIL = 0.67
TRACED_STAGES = 2
_SIDE_MULTIPLE = 4
_GOLDEN = (math.sqrt(5) - 1) / 2


def share_in(epoch: int, epochs: int, start: float, until: float = UNTIL, stages: int | None = None) -> float:
    """Return this epoch's share: from `start` up to 1 after `until` of the epochs, and 1 in the last.

    Where each new value costs a trace, `stages` bounds how many there are below 1.
    """
    rising = min(round(until * epochs), epochs - 1)
    if epoch >= rising:
        return 1.0
    progress = epoch / rising if stages is None else epoch * stages // rising / stages
    return start + (1 - start) * progress


def steps_in(epoch: int, epochs: int, steps: int, start: float, until: float = UNTIL) -> int:
    return math.ceil(steps * share_in(epoch, epochs, start, until))


def _rank(part: Any) -> int | None:
    if not keras.ops.is_tensor(part):
        return None
    return part.shape.rank if hasattr(part.shape, "rank") else len(part.shape)


@dataclass(frozen=True)
class ResizeImages:
    """Transforms the step to train on smaller images. Targets of their size, such as masks, shrink too."""

    model: keras.Model
    scale: float

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
        images = next((part for part in keras.tree.flatten(inputs) if _rank(part) == 4), None)
        if images is None or keras.config.image_data_format() != "channels_last":
            raise Refusal("no-images", "the inputs are not batches of images with their channels last")
        sides = tuple(images.shape[1:3])
        if None in sides:
            raise Refusal("varying-shapes", "the images have no fixed size")
        size = [min(max(round(s * self.scale / _SIDE_MULTIPLE), 1) * _SIDE_MULTIPLE, s) for s in sides]

        def resized(part: Any) -> Any:
            if _rank(part) not in (3, 4) or tuple(part.shape[1:3]) != sides:
                return part
            if _rank(part) == 3:
                return resized(part[..., None])[..., 0]
            method = "bilinear" if keras.backend.is_float_dtype(part.dtype) else "nearest"
            return keras.ops.cast(keras.ops.image.resize(part, size, method), part.dtype)

        if not self.model.built and not keras_models.overrides(self.model, keras.Model, "train_step"):
            self.model(inputs)  # or it would be built, saved and exported for the small images
        smaller = keras.tree.map_structure(resized, batch)
        with contextlib.ExitStack() as stack:
            for layer in keras_models.all_layers(self.model):
                stack.enter_context(overridden(layer, **keras_models.any_input_size(layer)))
            try:
                return step(smaller)
            except (TypeError, ValueError) as error:
                reason = f"the model cannot take images of {size[0]} x {size[1]}, as with a Flatten layer"
                raise Refusal("fixed-size", reason) from error


def augmentations(model: keras.Model) -> list[keras.Layer]:
    """Return the model's random image layers, except those that set the size of the images."""
    layers = filter(keras_models.is_augmentation, keras_models.all_layers(model))
    return [layer for layer in layers if not isinstance(layer, keras.layers.RandomCrop)]


@dataclass(frozen=True)
class AugmentSomeBatches:
    """Transforms the step so that only a share of the batches, evenly spread, are augmented."""

    model: keras.Model
    share: float
    augment: Callable[[Any], Any] | None = None

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        if self.augment is not None:
            if by_framework.is_jax():
                reason = "on JAX the seeds of `augment` would never move; make its layers part of the model"
                raise Refusal("other-backend", reason)
            inputs, *rest = batch if isinstance(batch, tuple) else (batch,)
            options = {"training": True} if isinstance(self.augment, keras.Layer) else {}
            inputs = self._sometimes(self.augment, None)(inputs, **options)
            return step((inputs, *rest) if isinstance(batch, tuple) else inputs)
        if not (layers := augmentations(self.model)):
            raise Refusal("no-augmentation", "the model has no random image layers")
        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(overridden(layer, call=self._sometimes(layer.call, layer)))
            return step(batch)

    def _sometimes(self, call: Callable[..., Any], layer: keras.Layer | None) -> Callable[..., Any]:
        is_turn = self._is_turn() if 0 < self.share < 1 else None

        def sometimes(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if self.share == 0:
                return inputs
            if self.share == 1:
                return call(inputs, *args, **kwargs)

            def augmented() -> Any:
                results = call(inputs, *args, **kwargs)
                return keras.tree.map_structure(
                    lambda new, old: keras.ops.cast(new, old.dtype), results, inputs
                )

            return by_framework.cond(is_turn, augmented, inputs, layer)

        return sometimes

    def _is_turn(self) -> Any:
        # A model with optimizers of its own may never use the one that it was compiled with.
        counts = [each.iterations for each in optimizers_of(self.model)]
        if by_framework.is_jax():
            # It has no float64, and the fraction of a product is lost in float32.
            steps = keras.ops.max(keras.ops.stack([keras.ops.cast(count, "uint32") for count in counts]))
            return steps * np.uint32(_GOLDEN * 2**32) < np.uint32(self.share * 2**32)
        steps = keras.ops.max(keras.ops.stack([keras.ops.cast(count, "float64") for count in counts]))
        return steps * _GOLDEN % 1 < self.share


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

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._trained = model  # On JAX, each look at `self.model` writes the whole state back.

    def _transform(self, epoch: int) -> StepTransform | None:
        return None

    def _step_limit(self, epoch: int) -> int:
        return train_function.UNLIMITED

    def _share(self, epoch: int) -> float:
        return share_in(epoch, self.params["epochs"], self.start, self.until, TRACED_STAGES)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._in_epoch = self._transform(epoch), self._step_limit(epoch)

    def _before_step(self, batch: int) -> None:
        # Each progressive callback adds to what those before it have asked for.
        step, (transform, limit) = train_function.next_step(self._trained), self._in_epoch
        if transform is not None:
            step.transforms += (transform,)
            step.function = self._function_with(step.transforms, step.original)
        step.step_limit = min(step.step_limit, limit)
        step.handler = functools.partial(self._take_step, step.function if batch < step.step_limit else None)

    def on_train_end(self, logs: Any = None) -> None:
        self._made = None

    on_train_begin = on_train_end  # which an interrupted fit has not reached

    def _take_step(self, function: StepFunction | None, *data: Any) -> Any:
        if by_framework.is_jax():
            self._logs, state = (self._logs, data[0]) if function is None else function(*data)
            return self._logs, state
        if function is not None:
            self._logs = function(*data)
        return self._logs

    def _function_with(self, transforms: Sequence[StepTransform], original: StepFunction) -> StepFunction:
        """Return Keras's train function for the transformed step. It is traced once for each stage."""
        if self._made is None or self._made[0] != (transforms, original):
            step = by_framework.train_step_with(self._trained, transforms)

            def train_step(*arguments: Any) -> Any:
                try:
                    return step(*arguments)
                except Refusal as refusal:
                    message = f"progressive training is not possible here: {refusal}"
                    raise ValueError(message) from refusal.__cause__

            self._made = (transforms, original), train_function.made_with(self._trained, train_step)
        return self._made[1]


class ProgressiveResizing(Progressive):
    """Train on smaller images first. The model must not depend on their size, as with global pooling.

    Args:
        start: The first epoch's share of the images' height and width.
        until: The share of the epochs after which they have their full size.
    """

    def __init__(self, *, start: float = 0.5, until: float = UNTIL) -> None:
        super().__init__(start, until)

    def _transform(self, epoch: int) -> StepTransform | None:
        return ResizeImages(self.model, share) if (share := self._share(epoch)) < 1 else None


class ProgressiveAugmentation(Progressive):
    """Augment few batches at first, and all of them in the end.

    Args:
        augment: A layer or a function, for a batch of inputs. By default, the model's random image layers.
        start: The share of the first epoch's batches that are augmented.
        until: The share of the epochs after which all are.
    """

    def __init__(
        self, augment: Callable[[Any], Any] | None = None, *, start: float = 0.0, until: float = UNTIL
    ) -> None:
        super().__init__(start, until, may_start_at_zero=True)
        if augment is not None and not callable(augment):
            raise TypeError(f"augment must be a layer or a function, not {augment!r}")
        self.augment = augment

    def _transform(self, epoch: int) -> StepTransform | None:
        share = self._share(epoch)
        if share == 1 and self.augment is None:
            return None
        return AugmentSomeBatches(self.model, share, self.augment)


class ProgressiveSampling(Progressive):
    """Train on the first part of each early epoch only. The data must be shuffled.

    Args:
        start: The share of the first epoch's batches that are trained on.
        until: The share of the epochs after which all are.
    """

    def __init__(self, *, start: float = 0.5, until: float = UNTIL) -> None:
        super().__init__(start, until)

    def _step_limit(self, epoch: int) -> int:
        if not (steps := self.params["steps"]):
            raise ValueError("ProgressiveSampling needs an input of known length, or steps_per_epoch")
        return steps_in(epoch, self.params["epochs"], steps, self.start, self.until)
