"""Reach where JAX compiles and takes gradients, and ask whether its device is still at work."""

import contextlib
import importlib
import operator
import sys
from typing import Any

from tfspeed.internals.frames import module_of, outwards


def compiling() -> type:
    """Return the class of the context in which JAX traces, lowers or compiles a function."""
    return importlib.import_module("jax._src.dispatch").LogElapsedTimeContextManager


def gradient() -> tuple[Any, str]:
    """Return the owner and the name of the function behind `grad` and `vjp`. Under `jit` it runs once."""
    return importlib.import_module("jax._src.interpreters.ad"), "linearize"


def is_tracing() -> bool:
    """Return whether this thread is tracing a function that is to be compiled."""
    return any(
        module_of(frame) == "jax._src.interpreters.partial_eval" for frame in outwards(sys._getframe())
    )


def has_started() -> bool:
    """Return whether JAX has opened its devices. Until then, a question would open them too early."""
    return getattr(sys.modules.get("jax._src.xla_bridge"), "_default_backend", None) is not None


def has_accelerator() -> bool:
    return has_started() and sys.modules["jax"].default_backend() != "cpu"


def is_busy() -> bool:
    """Return whether any array is still being computed."""
    try:
        return not all(map(operator.methodcaller("is_ready"), _arrays()))
    except RuntimeError:
        return True  # Another thread has just donated an array to a step.


def finish() -> None:
    """Wait for all that has been dispatched. An error is left for the script's own use of the array."""
    for array in _arrays():
        with contextlib.suppress(RuntimeError):
            array.block_until_ready()


def _arrays() -> list[Any]:
    return sys.modules["jax"].live_arrays() if has_started() else []
