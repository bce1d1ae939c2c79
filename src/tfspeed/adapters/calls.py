"""A call of a model's `fit`, `evaluate` or `predict`, as a typed object. Imports no TensorFlow."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal

from tfspeed.place import Place

if TYPE_CHECKING:
    from tfspeed.compiler.ir import Stage

Method = Literal["fit", "evaluate", "predict"]


@dataclass(frozen=True)
class ModelCall:
    method: Method
    model: Any = field(repr=False)
    arguments: Mapping[str, Any] = field(repr=False)  # by Keras's names, and only those that were given
    place: Place | None = None
    number: int = 0  # how many calls of this method the script has made before
    caller: FrameType | None = field(default=None, repr=False)
    ir: "Stage | None" = field(default=None, repr=False)  # of `x`, if a search has looked at that dataset
    _original: Mapping[str, Any] | None = field(default=None, repr=False)
    # What participants have worked out of these very arguments, by the function that did so.
    memo: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def original_arguments(self) -> Mapping[str, Any]:
        """The arguments as the script gave them, before any change."""
        return self.arguments if self._original is None else self._original

    def with_arguments(self, **arguments: Any) -> "ModelCall":
        """Return the call with some arguments changed. Another `x` has no IR."""
        keeps_input = arguments.get("x", self.arguments.get("x")) is self.arguments.get("x")
        merged, ir = {**self.arguments, **arguments}, self.ir if keeps_input else None
        return replace(self, arguments=merged, ir=ir, _original=self.original_arguments)

    def with_input(self, dataset: Any, ir: "Stage | None") -> "ModelCall":
        """Return the call with the dataset that a search has chosen as its `x`."""
        return replace(self.with_arguments(x=dataset), ir=ir)


# Makes the call, or hands it on to whoever is next.
Proceed = Callable[[ModelCall], Any]


def epochs_of(arguments: Mapping[str, Any]) -> int:
    """Return how many epochs a `fit` will run. Its `epochs` argument is the number of the last one."""
    return max(arguments.get("epochs", 1) - arguments.get("initial_epoch", 0), 0)


def has_batch_hooks(callbacks: Any) -> bool:
    """Return whether a callback, or any in a list of them, runs between two batches."""
    if isinstance(listed := getattr(callbacks, "callbacks", callbacks), list | tuple):
        return any(map(has_batch_hooks, listed))
    owners = (callbacks, *(kind for kind in type(callbacks).__mro__ if kind.__name__ != "Callback"))
    names = (name for owner in owners for name in getattr(owner, "__dict__", ()))
    return any(name.endswith(("_batch_begin", "_batch_end")) for name in names)


def is_dataset(value: object) -> bool:
    return "tensorflow" in sys.modules and sys.modules["tensorflow"].data.Dataset in type(value).__mro__
