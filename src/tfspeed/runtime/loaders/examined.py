"""Describe a Python call that is under examination or has passed it, and how probes may make it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tfspeed.internals.graph import python_calls
from tfspeed.place import Place
from tfspeed.runtime.loaders.examination import Examination
from tfspeed.runtime.loaders.gate import Gate


@dataclass(frozen=True, eq=False)
class ExaminedLoader:
    token: bytes  # by which TensorFlow finds the function
    code: Any  # what the user passed to TensorFlow
    place: Place | None
    read_epoch: Callable[..., Iterator[Any]] | None  # only a generator has it
    examination: Examination
    gate: Gate
    # The tokens that probes call instead. In comparing, equal inputs get equal draws.
    for_timing: bytes = b""
    for_comparing: bytes = b""

    @property
    def draws(self) -> bool:
        return self.examination.draws

    @property
    def is_generator(self) -> bool:
        return self.read_epoch is not None

    def probed_as(
        self, token: bytes, timing: Callable[..., Any], comparing: Callable[..., Any]
    ) -> "ExaminedLoader":
        """Return a copy whose probes call these functions, in the way in which `token`'s is called."""
        first, second = (
            python_calls.register_beside(token, self.gate.through(f)) for f in (timing, comparing)
        )
        return replace(self, for_timing=first, for_comparing=second)
