"""The functions that write without Python's `open`, or to several files. Imports no TensorFlow."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any


@dataclass(frozen=True)
class Saver:
    library: str
    within: str  # the module or class that has it
    name: str
    position: int  # of the path among its arguments
    keyword: str
    has_mode: bool = False  # after the path

    def owner(self, library: Any) -> Any:
        return attrgetter(self.within)(library)

    def call(
        self, divert: Callable[[Any, str], Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """If it is to write, then to where `divert` says, given the path and the mode."""
        given, at = list(args), self.position
        mode = (given[at + 1 : at + 2] or [kwargs.get("mode", "r")])[0] if self.has_mode else "w"
        if writes(mode) and at < len(given):
            given[at] = divert(given[at], mode)
        elif writes(mode) and self.keyword in kwargs:
            kwargs[self.keyword] = divert(kwargs[self.keyword], mode)
        return original(*given, **kwargs)


SAVERS = (
    Saver("keras", "Model", "save", 1, "filepath"),
    Saver("keras", "Model", "save_weights", 1, "filepath"),
    Saver("keras", "Model", "export", 1, "filepath"),
    Saver("keras", "saving", "save_model", 1, "filepath"),
    Saver("keras", "models", "save_model", 1, "filepath"),
    Saver("tensorflow", "data.Dataset", "save", 1, "path"),
    Saver("tensorflow", "io.TFRecordWriter", "__init__", 1, "path"),
    Saver("tensorflow", "io.gfile.GFile", "__init__", 1, "name", has_mode=True),
    Saver("tensorflow", "io", "write_file", 0, "filename"),
    Saver("tensorflow", "saved_model", "save", 1, "export_dir"),
    Saver("tensorflow", "summary", "create_file_writer", 0, "logdir"),
    Saver("tensorflow", "train.Checkpoint", "save", 1, "file_prefix"),
    Saver("tensorflow", "train.Checkpoint", "write", 1, "file_prefix"),
    Saver("h5py", "File", "__init__", 1, "name", has_mode=True),
)
LIBRARIES = tuple(dict.fromkeys(saver.library for saver in SAVERS))


def writes(mode: object) -> bool:
    return isinstance(mode, str) and not set(mode).isdisjoint("wax+")


def stand_in(scratch: str, path: Any, mode: str) -> str:
    """A path in `scratch`. Each takes the place of the last one of its name, so that they do not pile up."""
    name = os.path.join(scratch, os.path.basename(os.fsdecode(path).rstrip("/")).strip(".") or "folder")
    shutil.rmtree(name, ignore_errors=True)
    if os.path.isfile(name):
        os.remove(name)
    if "r" in mode and os.path.isfile(path):
        shutil.copyfile(path, name)
    return name
