"""Keep tfspeed's own failures from becoming the user's: the part that broke is dropped, with one warning."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType

_logger = logging.getLogger("tfspeed")
_NOTE = "This is a failure of tfspeed itself. TFSPEED_RAISE=1 has let it through."


def raises_failures() -> bool:
    """Return whether failures are raised, as tests and bug reports want, in place of a warning."""
    return os.environ.get("TFSPEED_RAISE") == "1"


@dataclass
class Guard:
    """A context in which an error ends only the block, and is logged the first time."""

    activity: str  # finishes "tfspeed failed while ..."
    consequence: str  # a sentence that says what is now left undone
    on_failure: Callable[[Exception], object] = id  # hears of each error first, and may raise another
    failed: bool = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        self.on_failure(error)
        if raises_failures():
            if not is_own_failure(error):
                error.add_note(_NOTE)
            return False
        if not self.failed:
            _logger.warning(
                "tfspeed failed while %s (%s). %s Set TFSPEED_RAISE=1 to get the traceback.",
                *(self.activity, described(error), self.consequence),
            )
        _logger.debug("The traceback of that failure:", exc_info=error)
        self.failed = True
        return True


def is_own_failure(error: BaseException) -> bool:
    """Return whether a guard has let the error through, so that tfspeed's frames matter in its traceback."""
    return _NOTE in getattr(error, "__notes__", ())


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
