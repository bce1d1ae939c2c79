"""Keep a worker from writing over the chief's files. Imports no TensorFlow.

Before a worker writes anything, it lets the chief get ahead. What then exists is the chief's, and the write
goes to a scratch file. What does not exist is the worker's own: a temporary file, a name with its rank in it,
or a download on another host. So `model.save(path)` and then `load_model(path)` work on every worker.
"""

import builtins
import fcntl
import glob
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tfspeed.internals.patches import patch
from tfspeed.models.savers import SAVERS, stand_in, writes


@dataclass
class Writes:
    wait_for_chief: Callable[[], object]
    scratch: str
    on: bool = True
    _own: set[str] = field(default_factory=set)
    _process: int = field(default_factory=os.getpid)

    def install(self) -> None:
        self._own.add(os.path.abspath(self.scratch))
        sys.addaudithook(self._note_temporary)
        for module in (builtins, io):
            patch(module, "open", self._open)
        patch(os, "mkdir", self._make_folder)
        for name in ("rename", "replace"):
            patch(os, name, self._move)
        for owner, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
            patch(owner, name, self._remove)
        # A lock taken first would keep the chief from getting ahead.
        for name in ("flock", "lockf"):
            patch(fcntl, name, self._after_the_chief)

    def install_for(self, library: str) -> None:
        module = sys.modules[library]
        for saver in SAVERS:
            if saver.library == library:
                divert = partial(self._diverted, saver.keyword == "file_prefix")
                patch(saver.owner(module), saver.name, partial(saver.call, divert))
        if library == "tensorflow":
            patch(module.train.CheckpointManager, "save", self._save_checkpoint)

    def _note_temporary(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
            self._own.add(_absolute(arguments[0]))

    def _is_own(self, path: Any) -> bool:
        if not self.on or not isinstance(path, str | bytes | os.PathLike) or os.getpid() != self._process:
            return True
        place = Path(_absolute(path))
        is_device = place.parts[1:2] in (("dev",), ("proc",)) and place.parts[2:3] != ("shm",)
        return is_device or any(str(folder) in self._own for folder in (place, *place.parents))

    def _wait(self) -> None:
        if self.on and threading.current_thread() is threading.main_thread() and os.getpid() == self._process:
            self.wait_for_chief()

    def _may_write(self, path: Any, is_prefix: bool = False) -> bool:
        if self._is_own(path):
            return True
        self._wait()
        name = os.fsdecode(path)
        if "://" in name or os.path.lexists(name) or (is_prefix and glob.glob(glob.escape(name) + "*.index")):
            return False
        self._own.add(_absolute(path))
        return True

    def _open(
        self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        if writes(mode) and "opener" not in kwargs:
            file = self._diverted(False, file, mode)
        return original(file, mode, *args, **kwargs)

    def _diverted(self, is_prefix: bool, path: Any, mode: str) -> Any:
        return path if self._may_write(path, is_prefix) else stand_in(self.scratch, path, mode)

    def _save_checkpoint(self, original: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
        if self._may_write(manager.directory):
            return original(manager, *args, **kwargs)
        return sys.modules["tensorflow"].train.latest_checkpoint(manager.directory)

    def _make_folder(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_own(path) or (not os.path.isdir(path) and self._may_write(path)):
            original(path, *args, **kwargs)

    def _move(self, original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
        if kwargs or (self._is_own(src) and self._may_write(dst)):
            original(src, dst, **kwargs)
        elif self._is_own(src):
            (shutil.rmtree if os.path.isdir(src) else os.remove)(src)
        else:
            self._wait()
        self._forget(src)

    def _remove(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        # rmtree names a folder's contents by its descriptor.
        if kwargs.get("dir_fd") is not None or self._is_own(path):
            original(path, *args, **kwargs)
            self._forget(path)

    def _forget(self, path: Any) -> None:
        """The next file of this name may be the chief's."""
        self._own.discard(_absolute(path))

    def _after_the_chief(self, original: Callable[..., Any], *args: Any) -> Any:
        self._wait()
        return original(*args)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))
