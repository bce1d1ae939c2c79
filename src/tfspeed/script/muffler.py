"""Keep a script that is being profiled from changing its files. Imports no TensorFlow."""

import functools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from tfspeed.models.savers import Saver, stand_in, writes
from tfspeed.script.chain import as_ours

Original = Callable[..., Any]


class Muffler:
    """Its methods stand in for the functions that write, move and remove files."""

    muffled = False
    _scratch: str | None = None

    def saving(self, saver: Saver, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not self.muffled:
            return original(*args, **kwargs)
        # As ours, so that it may open, move and remove its own files.
        return as_ours(functools.partial(saver.call, self._diverted, original, *args, **kwargs))

    def changing(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        return None if self._applies() else original(*args, **kwargs)

    def opening(self, original: Original, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Temporary files come with an opener, and locks with "x"."""
        if self._applies() and writes(mode) and "x" not in mode and "opener" not in kwargs:
            file = as_ours(self._diverted, file, mode)
        return original(file, mode, *args, **kwargs)

    def discard_writes(self) -> None:
        if self._scratch is not None:
            as_ours(shutil.rmtree, self._scratch, True)

    def _applies(self) -> bool:
        return self.muffled and threading.current_thread() is threading.main_thread()

    def _diverted(self, path: Any, mode: str) -> Any:
        if not isinstance(path, str | bytes | os.PathLike):
            return path  # a descriptor, or a file that is open already
        self._scratch = self._scratch or tempfile.mkdtemp(prefix="tfspeed-")
        return stand_in(self._scratch, path, mode)
