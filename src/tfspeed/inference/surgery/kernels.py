"""Describe where the channels lie in the weights of Keras's convolution and dense layers."""

from dataclasses import dataclass
from typing import Any

from keras import layers


@dataclass(frozen=True)
class Kernel:
    name: str  # of the weight that makes the output channels
    reads: int  # its axis of input channels
    writes: tuple[int, ...]  # its axes of output channels
    width: str | None  # the config's key for the number of output channels


_PLAIN = Kernel("kernel", -2, (-1,), "filters")
_TRANSPOSED = Kernel("kernel", -1, (-2,), "filters")
_SEPARABLE = Kernel("pointwise_kernel", -2, (-1,), "filters")
DEPTHWISE = Kernel("kernel", -2, (-2, -1), None)

_KERNELS = {
    layers.Dense: Kernel("kernel", -2, (-1,), "units"),
    **dict.fromkeys((layers.Conv1D, layers.Conv2D, layers.Conv3D), _PLAIN),
    **dict.fromkeys((layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose), _TRANSPOSED),
    **dict.fromkeys((layers.SeparableConv1D, layers.SeparableConv2D), _SEPARABLE),
    **dict.fromkeys((layers.DepthwiseConv1D, layers.DepthwiseConv2D), DEPTHWISE),
}


def kernel_of(layer: Any) -> Kernel | None:
    """Return the layout of a plain convolution or dense layer's kernel, and None for any other layer."""
    # A subclass, LoRA or Keras's own quantization may compute anything.
    if getattr(layer, "lora_enabled", False) or getattr(layer, "quantization_mode", None):
        return None
    return _KERNELS.get(type(layer))


def channels_last(layer: Any) -> bool:
    return getattr(layer, "data_format", "channels_last") == "channels_last"
