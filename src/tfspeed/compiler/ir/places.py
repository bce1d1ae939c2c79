"""The user's own line behind an op or a function."""

import functools
import os
from collections.abc import Iterable
from types import CodeType
from typing import Any

import keras
import tensorflow as tf

from tfspeed import place
from tfspeed.compiler.ir.ops import Op
from tfspeed.internals.frames import INSTALLED, is_autographs
from tfspeed.place import Place

_OURS = os.path.dirname(place.__file__)


@functools.cache
def is_users(file: str) -> bool:
    libraries = (os.path.dirname(tf.__file__), os.path.dirname(keras.__file__))
    if file.startswith(tuple(folder + os.sep for folder in libraries)) or is_autographs(file):
        return False
    if file.startswith(_OURS + os.sep):
        return False
    return not file.startswith((*INSTALLED, "<frozen"))


def place_of_op(op: Op) -> Place | None:
    return place_in_stack(op.traceback or ())


def place_in_stack(frames: Iterable[Any]) -> Place | None:
    """`frames` come outermost first."""
    for frame in reversed(list(frames)):
        if is_users(frame.filename):
            return Place(frame.filename, frame.lineno)
    return None


def place_of_function(code: CodeType | None, ops: Iterable[Op]) -> Place | None:
    if code is not None and is_users(code.co_filename):
        return Place(code.co_filename, code.co_firstlineno)
    return next(filter(None, map(place_of_op, ops)), None)
