"""Record where the script made each dataset. TensorFlow keeps that only for the ops inside a function."""

import collections
import itertools
import sys
import weakref
from collections.abc import Sequence

from tfspeed.internals.frames import outwards

Frame = collections.namedtuple("Frame", "filename lineno")
_MOST_FRAMES = 40
_stacks: weakref.WeakKeyDictionary[object, list[Frame]] = weakref.WeakKeyDictionary()


def remember(dataset: object) -> None:
    frames = itertools.islice(outwards(sys._getframe()), _MOST_FRAMES)
    _stacks[dataset] = [Frame(frame.f_code.co_filename, frame.f_lineno) for frame in frames][::-1]


def stack_of(dataset: object) -> Sequence[Frame]:
    """Return the frames, outermost first. There are none unless the dataset was made in a session."""
    return () if dataset is None else _stacks.get(dataset, ())
