"""A script's call of `fit`, `evaluate` or `predict`, and those who take part in it. Imports no TensorFlow."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, Literal

from tfspeed.place import Place
from tfspeed.report.record import Report


@dataclass(frozen=True)
class ModelCall:
    method: Literal["fit", "evaluate", "predict"]
    model: Any = field(repr=False)
    arguments: Mapping[str, Any] = field(repr=False)  # by Keras's names, and only those that were given
    place: Place | None = None
    number: int = 0  # how many calls of this method the script has made before
    caller: FrameType | None = field(default=None, repr=False)

    def with_arguments(self, **arguments: Any) -> "ModelCall":
        return replace(self, arguments={**self.arguments, **arguments})


def epochs_of(arguments: Mapping[str, Any]) -> int:
    """How many a `fit` will run. Its `epochs` is the number of the last."""
    return max(arguments.get("epochs", 1) - arguments.get("initial_epoch", 0), 0)


def is_dataset(value: object) -> bool:
    return "tensorflow" in sys.modules and sys.modules["tensorflow"].data.Dataset in type(value).__mro__


Proceed = Callable[[ModelCall], Any]


class Participant:
    """Takes part in a script's run. The calls that it makes itself, on any model, go straight to Keras."""

    def on_import(self, library: Literal["tensorflow", "keras"]) -> None:
        """The script has just imported it."""

    def around(self, call: ModelCall, proceed: Proceed) -> Any:
        """Gives the call's result. If this fails before it has proceeded, the call goes on without it."""
        return proceed(call)

    def contribute(self, report: Report) -> Report:
        """The script has ended."""
        return report
