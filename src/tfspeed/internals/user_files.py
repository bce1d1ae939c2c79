"""Tell the user's source files from those of Python, of libraries and of tfspeed."""

import functools
import os
import sys

from tfspeed import place
from tfspeed.internals.frames import INSTALLED, is_autographs

# These may lie outside Python's own folders. A file of one is asked about only once it is being imported.
_LIBRARIES = ("tensorflow", "keras", "tf_keras", "tensorflow_datasets", "jax", "flax", "torch")


@functools.cache
def is_users(file: str) -> bool:
    files = (getattr(module, "__file__", None) for module in (place, *map(sys.modules.get, _LIBRARIES)))
    folders = (os.path.dirname(first) + os.sep for first in files if first)
    return not (file.startswith((*INSTALLED, "<frozen", *folders)) or is_autographs(file))
