"""Tell whether the script is inside a loop. `profile` stops it before a second epoch could show that."""

import dis
import sys
from collections.abc import Iterator
from types import FrameType

from tfspeed.internals.frames import outwards


def depth() -> int:
    """Return how many loops of the user's code are under way in this thread."""
    return sum(len(_loop_starts(frame)) for frame in _users_frames())


def is_for_loop_asking() -> bool:
    """Return whether a `for` loop is asking for an element, and so would take the end of the data well."""
    frame = next(_users_frames(), None)
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"


def _users_frames() -> Iterator[FrameType]:
    from tfspeed.internals.user_files import is_users

    return (frame for frame in outwards(sys._getframe()) if is_users(frame.f_code.co_filename))


def _loop_starts(frame: FrameType) -> set[int]:
    jumps = (one for one in dis.get_instructions(frame.f_code) if "JUMP_BACKWARD" in one.opname)
    return {jump.argval for jump in jumps if jump.argval <= frame.f_lasti < jump.offset}
