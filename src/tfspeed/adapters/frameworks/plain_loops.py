"""The adapter of hand-written loops in JAX and PyTorch, whose step is the body of a loop over a dataset.

No hook sees a call of a jitted function. So a loop trains if a gradient was taken or traced between two of
its elements, and so does every later loop at the same place in the script.
"""

import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, ClassVar

from tfspeed.internals.frames import outwards
from tfspeed.internals.frameworks import jax_runtime, torch_runtime

_RUNTIMES: dict[str, Any] = {"jax": jax_runtime, "torch": torch_runtime}
_MOST_INPUTS_OF_A_STEP = 4


def gradient_functions(library: str) -> Iterator[tuple[Any, str]]:
    """Yield the owner and the name of each function of the library that takes a gradient."""
    if library in _RUNTIMES:
        yield _RUNTIMES[library].gradient()
    elif library == "torch._dynamo":
        torch_runtime.never_compile_tfspeed()


def finish_steps() -> None:
    """Wait for the steps that were dispatched and are still running."""
    for runtime in _RUNTIMES.values():
        runtime.finish()


def has_accelerator() -> bool:
    return any(runtime.has_accelerator() for runtime in _RUNTIMES.values())


@dataclass
class _Loop:
    site: object
    requests: int = 0
    trains: bool = False
    # The counts of all loops' requests, and of the gradients, at its latest request.
    at_request: int = 0
    at_gradient: int = 0


class TrainingLoops:
    """Tells which iterators feed such a loop."""

    # A function stays compiled from one session to the next, as in a notebook.
    _has_traced: ClassVar[bool] = False

    def __init__(self, peek_requests: int) -> None:
        self.is_following = False
        self._peek_requests = peek_requests
        self._loops: weakref.WeakKeyDictionary[Any, _Loop] = weakref.WeakKeyDictionary()
        self._sites: set[object] = set()  # of the loops that are known to train
        self._requests = self._gradients = 0

    def note_iterator(self, iterator: Any, caller: FrameType) -> None:
        if not sys.modules.keys().isdisjoint(_RUNTIMES):
            self.is_following = True
            self._loops[iterator] = _Loop(tuple((frame.f_code, frame.f_lineno) for frame in outwards(caller)))

    def note_gradient(self, library: str) -> None:
        self._gradients += 1
        TrainingLoops._has_traced |= library == "jax"

    def note_request(self, iterator: Any) -> bool:
        """Note that an element is asked for, and return whether it is for a training step."""
        if (loop := self._loops.get(iterator)) is None:
            return False
        self._requests += 1
        if not loop.trains:
            is_in_turn = loop.requests and self._requests - loop.at_request <= _MOST_INPUTS_OF_A_STEP
            if is_in_turn and loop.at_gradient != self._gradients:
                self._sites.add(loop.site)
            loop.trains = loop.site in self._sites
            loop.requests, loop.at_request, loop.at_gradient = (
                loop.requests + 1,
                self._requests,
                self._gradients,
            )
        # A step that was compiled before its loop shows nothing, so then any long loop may be the one.
        return loop.trains or (self._has_traced and not self._sites and loop.requests > self._peek_requests)
