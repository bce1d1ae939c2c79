"""Prune weights by magnitude, on the cubic schedule of Zhu and Gupta's "To prune, or not to prune"."""

import warnings
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.inference.surgery.network import layers_named
from tfspeed.internals.keras import keras_models

_UPDATES = 30
_SHARE_OF_THE_FIT = 2 / 3  # the rest is for recovering


class GradualPruning(keras.callbacks.Callback):
    """Sets the smallest weights of each kernel to zero during `fit`, and holds them there.

    The share of zeros rises from `begin_step` to reach `sparsity` at `end_step`, which is by default two
    thirds of the way through the fit. Steps count on through later fits. Layers named in `skip`, frozen
    layers and depthwise kernels are left alone. No layer is wrapped, so there is nothing to strip.
    An EarlyStopping that restores the best weights should start from an epoch after `end_step`.
    """

    def __init__(
        self, sparsity: float, *, begin_step: int = 0, end_step: int | None = None, skip: Iterable[str] = ()
    ) -> None:
        super().__init__()
        if not 0 <= sparsity < 1:
            raise ValueError(f"sparsity is the share of zeros, at least 0 and below 1, not {sparsity}")
        if begin_step < 0 or (end_step is not None and end_step < begin_step):
            raise ValueError(
                f"the steps must be in order: 0 <= begin_step ({begin_step}) <= end_step ({end_step})"
            )
        self.sparsity, self.begin_step, self.end_step = sparsity, begin_step, end_step
        self._skip = (skip,) if isinstance(skip, str) else tuple(skip)
        self._step = self._epoch_start = self._next_update = 0
        self._reached = 0.0
        self._kernels: list[Any] = []
        self._masks: list[Any] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_start = self._step
        if self.end_step is None:
            if not self.params.get("steps"):
                raise ValueError("the length of this fit is not known: give GradualPruning an end_step")
            steps = (self.params["epochs"] - epoch) * self.params["steps"]
            self.end_step = self.begin_step + int(max(steps - self.begin_step, 0) * _SHARE_OF_THE_FIT)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        assert self.end_step is not None
        self._step = self._epoch_start + batch + 1
        if self._step < self.begin_step:
            return
        if not self._kernels:
            self._find_kernels()  # not sooner, since the first step may be what builds the model
        if self._reached < self.sparsity and self._step >= min(self._next_update, self.end_step):
            length = self.end_step - self.begin_step
            left = max(self.end_step - self._step, 0) / max(length, 1)
            self._update_masks(self.sparsity * (1 - left**3))
            self._next_update = self._step + length // _UPDATES
        self._hold()

    def on_train_end(self, logs: Any = None) -> None:
        if self._kernels and getattr(self.model.optimizer, "use_ema", False):
            self._hold()  # it has just replaced the weights
        elif any(np.any(k.numpy()[~m.numpy()]) for k, m in zip(self._kernels, self._masks, strict=True)):
            message = "an earlier epoch's weights have been restored, and they have fewer zeros"
            warnings.warn(f"GradualPruning: {message}", stacklevel=1)
        if self._reached < self.sparsity:
            message = f"the fit ended at a sparsity of {self._reached:.1%}, before step {self.end_step}"
            warnings.warn(f"GradualPruning: {message}", stacklevel=1)

    def _find_kernels(self) -> None:
        self._kernels = kernels = _prunable(self.model, self._skip)
        if not kernels:
            raise ValueError(f"{self.model.name!r} has no trainable kernel left to prune")
        with self.model.distribute_strategy.scope():
            self._masks = masks = [tf.Variable(tf.ones(k.shape, tf.bool), trainable=False) for k in kernels]

        def hold() -> None:
            for kernel, mask in zip(kernels, masks, strict=True):
                # Not a product: that leaves -0.0, which compresses worse.
                kernel.assign(tf.where(mask, kernel.value, tf.zeros((), kernel.dtype)))

        self._hold = tf.function(hold, autograph=False)

    def _update_masks(self, sparsity: float) -> None:
        self._hold()
        for kernel, mask in zip(self._kernels, self._masks, strict=True):
            sizes = np.abs(kernel.numpy()).ravel()
            zeros = min(round(sparsity * sizes.size), sizes.size - 1)
            kept = np.ones(sizes.size, bool)
            kept[np.argpartition(sizes, zeros)[:zeros]] = False
            mask.assign(kept.reshape(kernel.shape))
        self._reached = sparsity


def _prunable(model: Any, skip: Iterable[str]) -> list[Any]:
    skipped = layers_named(model, skip)
    depthwise = keras.layers.DepthwiseConv1D | keras.layers.DepthwiseConv2D
    spared = {
        id(weight)
        for layer in keras_models.all_layers(model)
        if id(layer) in skipped or isinstance(layer, depthwise)
        for weight in layer.weights
    }
    return [weight for weight in model.trainable_weights if is_kernel(weight) and id(weight) not in spared]


def is_kernel(weight: Any) -> bool:
    return weight.name.endswith(("kernel", "embeddings")) and weight.name != "depthwise_kernel"
