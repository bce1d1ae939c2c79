"""Record where the script made each dataset. TensorFlow keeps that only for the ops inside a function."""

import collections
import itertools
import linecache
import sys
import weakref
from collections.abc import Sequence

from tfspeed.internals.frames import lines_of_call, outwards
from tfspeed.internals.user_files import is_users
from tfspeed.place import Place

Frame = collections.namedtuple("Frame", "filename lineno name")
_MOST_FRAMES = 40
_stacks: weakref.WeakKeyDictionary[object, list[Frame]] = weakref.WeakKeyDictionary()


def remember(dataset: object) -> None:
    frames = itertools.islice(outwards(sys._getframe()), _MOST_FRAMES)
    _stacks[dataset] = [
        Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for frame in frames
    ][::-1]


def stack_of(dataset: object) -> Sequence[Frame]:
    """Return the frames, outermost first. There are none unless the dataset was made in a session."""
    return () if dataset is None else _stacks.get(dataset, ())


def library_call(dataset: object) -> str:
    """Return the name of the function that the script called to make the dataset, such as list_files."""
    stack = stack_of(dataset)
    last = max((number for number, frame in enumerate(stack) if is_users(frame.filename)), default=len(stack))
    names = (frame.name for frame in stack[last + 1 :])
    return next((name for name in names if name not in ("wrapper", "new_func", "error_handler")), "")


def line_asking_for(word: str, dataset: object) -> Place | None:
    """Return the innermost line, of those that made the dataset, that has this word in quotes."""
    return line_quoting(word, stack_of(dataset))


def line_quoting(word: str, stack: Sequence[Frame]) -> Place | None:
    for frame in reversed(stack):
        line = linecache.getline(frame.filename, frame.lineno) if is_users(frame.filename) else ""
        if f'"{word}"' in line.replace("'", '"'):
            return Place(frame.filename, frame.lineno)
    return None


def line_passing(keyword: str, otherwise: Place | None) -> Place | None:
    """Return the call under way that spells out this argument, which a helper may only have handed on."""
    for frame in outwards(sys._getframe()):
        file = frame.f_code.co_filename
        if is_users(file) and any(keyword in linecache.getline(file, line) for line in lines_of_call(frame)):
            return Place(file, frame.f_lineno)
    return otherwise
