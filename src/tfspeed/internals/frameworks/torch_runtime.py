"""Reach where PyTorch compiles and takes gradients, and wait for its device."""

import importlib
import sys
from typing import Any


def gradient() -> tuple[Any, str]:
    """Return the owner and the name of the function behind `Tensor.backward`."""
    return sys.modules["torch"].autograd, "backward"


def never_compile_tfspeed() -> None:
    """Keep `torch.compile` out of the hooks, which it would otherwise trace as it does the script."""
    importlib.import_module("torch._dynamo.trace_rules").add("tfspeed")


def compiled_losses(model: Any) -> list[Any]:
    """Return what a Keras model has made of the `loss` given to `compile`, if it was given one."""
    return [] if model._compile_loss is None else [model._compile_loss]


def has_accelerator() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def finish() -> None:
    """Wait for all that has been dispatched."""
    if has_accelerator():
        sys.modules["torch"].cuda.synchronize()
