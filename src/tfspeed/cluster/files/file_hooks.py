"""The patches of the functions that write, move and remove files. Imports no TensorFlow."""

import builtins
import inspect
import io
import os
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tfspeed.cluster.files.folders import spelled_out
from tfspeed.files.savers import SAVERS, Saver
from tfspeed.internals.patches import patch

Original = Callable[..., Any]


class FileHooks(ABC):
    """The chief and the other workers hook the same functions, so that they see the same changes."""

    def __init__(self) -> None:
        self.on = True
        self._temporary: set[str] = set()
        self._process = os.getpid()

    def install(self) -> None:
        sys.addaudithook(self._audit)
        for module in (builtins, io):
            patch(module, "open", self._open)
        _patch_paths(os, "mkdir", 1, self._make_folder)
        for name in ("rename", "replace"):
            _patch_paths(os, name, 2, self._move)
        for owner, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
            _patch_paths(owner, name, 1, self._remove)

    def install_for(self, library: str) -> None:
        module = sys.modules[library]
        for saver in SAVERS:
            if saver.library == library:
                patch(saver.owner(module), saver.name, partial(self._save, saver))
        if library == "tensorflow":
            patch(module.train.CheckpointManager, "save", self._save_checkpoint)
            _patch_paths(module.io.gfile, "copy", 2, self._copy)
            _patch_paths(module.io.gfile, "rename", 2, self._move)
            for name in ("remove", "rmtree"):
                _patch_paths(module.io.gfile, name, 1, self._remove)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
            self._temporary.add(spelled_out(arguments[0]))

    def _shared_name(self, path: Any) -> str | None:
        """Spell the path out, unless no other worker can mean the same file by it."""
        if not self.on or not isinstance(path, str | bytes | os.PathLike) or os.getpid() != self._process:
            return None
        place = Path(name := spelled_out(path))
        is_device = place.parts[1:2] in (("dev",), ("proc",)) and place.parts[2:3] != ("shm",)
        if is_device or any(str(folder) in self._temporary for folder in (place, *place.parents)):
            return None
        return name

    @abstractmethod
    def _open(self, original: Original, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def _save(self, saver: Saver, original: Original, /, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def _save_checkpoint(self, original: Original, manager: Any, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def _make_folder(self, proceed: Callable[[], None], path: Any) -> None: ...

    @abstractmethod
    def _copy(self, proceed: Callable[[], None], source: Any, target: Any) -> None: ...

    @abstractmethod
    def _move(self, proceed: Callable[[], None], source: Any, target: Any) -> None: ...

    @abstractmethod
    def _remove(self, proceed: Callable[[], None], path: Any) -> None: ...


def _patch_paths(owner: Any, name: str, count: int, hook: Callable[..., None]) -> None:
    """The hook gets the call to make, and the function's first `count` arguments, which are paths."""
    keywords = list(inspect.signature(getattr(owner, name)).parameters)[:count]

    def call(original: Original, *args: Any, **kwargs: Any) -> None:
        paths = [*args[:count], *(kwargs.get(keyword) for keyword in keywords[len(args) :])]
        # rmtree names a folder's contents by its descriptor.
        if any(key.endswith("dir_fd") and value is not None for key, value in kwargs.items()):
            return original(*args, **kwargs)
        return hook(partial(original, *args, **kwargs), *paths)

    patch(owner, name, call)
