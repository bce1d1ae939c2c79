"""Keep TensorFlow from reserving a GPU's memory where it only feeds another framework."""

import os
import sys
from collections.abc import Callable

_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"


def leave_to_others() -> Callable[[], object]:
    """If JAX or PyTorch is loaded, have TensorFlow take only what it uses. Return what undoes that.

    TensorFlow reads the variable when it first opens a GPU. Unlike `set_memory_growth`, it starts no driver
    and cannot clash with the script's own settings. Hiding the GPUs would move a model of TensorFlow's, which
    the script may have as well, to the CPU.
    """
    if _GROWTH in os.environ or sys.modules.keys().isdisjoint(("jax", "torch")):
        return lambda: None
    os.environ[_GROWTH] = "true"
    return lambda: os.environ.pop(_GROWTH, None)
