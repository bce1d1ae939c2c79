"""Transform the train step for progressive training, by a share that grows from one epoch to the next."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tfspeed.adapters.state import optimizers_of
from tfspeed.internals.keras import keras_models
from tfspeed.internals.keras import training as internals
from tfspeed.internals.keras.keras_models import overridden
from tfspeed.refusal import Refusal
from tfspeed.training.step.transforms import TrainStep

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


def _is_images(part: Any) -> bool:
    return tf.is_tensor(part) and part.shape.rank == 4


@dataclass(frozen=True)
class ResizeImages:
    """Transforms the step to train on smaller images. Targets of their size, such as masks, shrink too."""

    model: keras.Model
    scale: float

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
        images = next(filter(_is_images, keras.tree.flatten(inputs)), None)
        if images is None or keras.config.image_data_format() != "channels_last":
            raise Refusal("no-images", "the inputs are not batches of images with their channels last")
        sides = images.shape[1:3]
        if not sides.is_fully_defined():
            raise Refusal("varying-shapes", "the images have no fixed size")
        size = [min(max(round(s * self.scale / _SIDE_MULTIPLE), 1) * _SIDE_MULTIPLE, s) for s in sides]

        def resized(part: Any) -> Any:
            if not tf.is_tensor(part) or part.shape.rank not in (3, 4) or part.shape[1:3] != sides:
                return part
            if part.shape.rank == 3:
                return resized(part[..., None])[..., 0]
            method = "bilinear" if part.dtype.is_floating else "nearest"
            return tf.cast(tf.image.resize(part, size, method), part.dtype)

        if not self.model.built and not keras_models.overrides(self.model, keras.Model, "train_step"):
            self.model(inputs)  # or it would be built, saved and exported for the small images
        smaller = keras.tree.map_structure(resized, batch)
        with contextlib.ExitStack() as stack:
            for layer in keras_models.all_layers(self.model):
                stack.enter_context(overridden(layer, **internals.any_input_size(layer)))
            try:
                return step(smaller)
            except ValueError as error:
                reason = f"the model cannot take images of {size[0]} x {size[1]}, as after Flatten it cannot"
                raise Refusal("fixed-size", reason) from error


def augmentations(model: keras.Model) -> list[keras.Layer]:
    """Return the model's random image layers, except those that set the size of the images."""
    layers = filter(internals.is_augmentation, keras_models.all_layers(model))
    return [layer for layer in layers if not isinstance(layer, keras.layers.RandomCrop)]


@dataclass(frozen=True)
class AugmentSomeBatches:
    """Transforms the step so that only a share of the batches, evenly spread, are augmented."""

    model: keras.Model
    share: float
    augment: Callable[[Any], Any] | None = None

    def __call__(self, step: TrainStep, batch: Any) -> Any:
        if self.augment is not None:
            inputs, *rest = batch if isinstance(batch, tuple) else (batch,)
            inputs = self._sometimes(self._augmented)(inputs)
            return step((inputs, *rest) if isinstance(batch, tuple) else inputs)
        if not (layers := augmentations(self.model)):
            raise Refusal("no-augmentation", "the model has no random image layers")
        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(overridden(layer, call=self._sometimes(layer.call)))
            return step(batch)

    def _augmented(self, inputs: Any) -> Any:
        assert self.augment is not None
        return (
            self.augment(inputs, training=True)
            if isinstance(self.augment, keras.Layer)
            else self.augment(inputs)
        )

    def _sometimes(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def sometimes(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if self.share == 0:
                return inputs
            if self.share == 1:
                return call(inputs, *args, **kwargs)

            def augmented() -> Any:
                results = call(inputs, *args, **kwargs)
                return tf.nest.map_structure(lambda new, old: tf.cast(new, old.dtype), results, inputs)

            # A model with optimizers of its own may never use the one that it was compiled with.
            steps = [tf.cast(each.iterations, tf.float64) for each in optimizers_of(self.model)]
            turn = tf.reduce_max(steps) * _GOLDEN % 1
            return tf.cond(turn < self.share, augmented, lambda: inputs)

        return sometimes
