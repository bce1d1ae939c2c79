"""Keep a script's changes to remote files, such as `gs://bucket/run`, in a local folder."""

import contextlib
import glob
import os
import re
import shutil
import sys
from pathlib import Path

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9.]*)://")


def is_remote(path: str) -> bool:
    return _SCHEME.match(path) is not None


class RemoteFiles:
    """Maps remote paths to local copies. Its own calls of `tf.io.gfile` must not be intercepted."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._removed: set[str] = set()

    def to_read(self, path: str) -> str:
        local = self._local(path)
        # A checkpoint is named by the start of its files' names.
        is_here = os.path.exists(local) or os.path.exists(f"{local}.index")
        return local if is_here or self._is_removed(path) else path

    def to_write(self, path: str, keeps_content: bool = True) -> str:
        local, gfile = self.to_fill(path, 0), sys.modules["tensorflow"].io.gfile
        if keeps_content and self.to_read(path) == path and gfile.exists(path):
            gfile.copy(path, local)
        return local

    def to_fill(self, path: str, depth: int) -> str:
        os.makedirs(os.path.dirname(local := self._local(path)), exist_ok=True)
        return local

    def remove(self, path: str) -> None:
        self._removed.add(self._local(path))
        with contextlib.suppress(FileNotFoundError):
            (shutil.rmtree if os.path.isdir(self._local(path)) else os.remove)(self._local(path))

    def list_folder(self, folder: str) -> list[str]:
        tf, local = sys.modules["tensorflow"], self._local(folder)
        try:
            there = tf.io.gfile.listdir(local if self._is_removed(folder) else folder)
        except tf.errors.NotFoundError:
            if not os.path.isdir(local):
                raise
            there = []
        left = {name.rstrip("/"): name for name in there if not self._is_removed(f"{folder}/{name}")}
        return [*left.values(), *(set(os.listdir(local)) - set(left) if os.path.isdir(local) else ())]

    def match(self, pattern: str) -> list[str]:
        tf, there = sys.modules["tensorflow"], []
        with contextlib.suppress(tf.errors.NotFoundError):
            there = [path for path in tf.io.gfile.glob(pattern) if not self._is_removed(path)]
        here = (path.removeprefix(f"{self._folder}/") for path in glob.glob(self._local(pattern)))
        return sorted({*there, *(path.replace("/", "://", 1) for path in here)})

    def _local(self, path: str) -> str:
        return self._folder + os.path.normpath("/" + path.replace("://", "/", 1))

    def _is_removed(self, path: str) -> bool:
        local = Path(self._local(path))
        return not self._removed.isdisjoint(map(str, (local, *local.parents)))
