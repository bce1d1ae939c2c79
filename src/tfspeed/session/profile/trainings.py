"""Tell a script's trainings apart by their lines, so that `profile` can measure a later one."""

import dis
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from tfspeed.internals.frames import lines_of_call, outwards
from tfspeed.internals.user_files import is_users


def _script_frames() -> list[FrameType]:
    """Return the frames of the main script, innermost first."""
    names = vars(sys.modules["__main__"])
    of_main = (frame for frame in outwards(sys._getframe()) if frame.f_globals is names)
    return [frame for frame in of_main if is_users(frame.f_code.co_filename)]


def has_reached(line: int) -> bool:
    """Return whether the code that holds this line of the script is under way, at that line or after it."""
    return any(
        lines_of_call(frame).stop > line and any(own == line for *_, own in frame.f_code.co_lines())
        for frame in _script_frames()
    )


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _with_inner(inner)


def later_lines() -> list[int]:
    """Return the script's other lines that call `fit`, or a function in which it is training now."""
    if not (frames := _script_frames()):
        return []
    under_way = {line for frame in frames for line in lines_of_call(frame)}
    helpers = {frame.f_code.co_name for frame in frames}
    found = set()
    for code in _with_inner(frames[-1].f_code):
        now = max((frame.f_lineno for frame in frames if frame.f_code is code), default=0)
        for one in dis.get_instructions(code):
            is_fit = one.opname in ("LOAD_ATTR", "LOAD_METHOD") and one.argval == "fit"
            is_helper = one.opname in ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF") and one.argval in helpers
            line = (one.positions and one.positions.lineno) or 0
            if (is_fit or is_helper) and line > now and line not in under_way:
                found.add(line)
    return sorted(found)
