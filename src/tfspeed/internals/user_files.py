"""Tell the user's source files from those of Python, of libraries and of tfspeed."""

import functools
import os

import keras
import tensorflow as tf

from tfspeed import place
from tfspeed.internals.frames import INSTALLED, is_autographs

_PACKAGES = [os.path.dirname(str(module.__file__)) + os.sep for module in (tf, keras, place)]
_NOT_THEIRS = (*INSTALLED, "<frozen", *_PACKAGES)


@functools.cache
def is_users(file: str) -> bool:
    return not (file.startswith(_NOT_THEIRS) or is_autographs(file))
