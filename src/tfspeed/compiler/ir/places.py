"""Find the user's own line behind an op or a function."""

from collections.abc import Iterable
from types import CodeType
from typing import Any

from tfspeed.compiler.ir.ops import Op
from tfspeed.internals.user_files import is_users
from tfspeed.place import Place


def place_of_op(op: Op) -> Place | None:
    return place_in_stack(op.traceback or ())


def place_in_stack(frames: Iterable[Any]) -> Place | None:
    """Return the innermost of the user's lines among `frames`, which come outermost first."""
    for frame in reversed(list(frames)):
        if is_users(frame.filename):
            return Place(frame.filename, frame.lineno)
    return None


def place_of_function(code: CodeType | None, ops: Iterable[Op]) -> Place | None:
    if code is not None and is_users(code.co_filename):
        return Place(code.co_filename, code.co_firstlineno)
    return next(filter(None, map(place_of_op, ops)), None)
