"""Send the paths that libraries open in native code to the sandbox, once the script imports them."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from tfspeed.internals.patches import patch
from tfspeed.script.imports import after_import
from tfspeed.script.sandbox import tensorflow_files
from tfspeed.script.sandbox.paths import Paths
from tfspeed.script.sandbox.stand_ins import replace_everywhere

Original = Callable[..., Any]


def install(paths: Paths, scratch: str) -> None:
    def for_h5py() -> None:
        patch(sys.modules["h5py"].File, "__init__", partial(_open_hdf5, paths))

    def for_sqlite() -> None:
        replace_everywhere({sys.modules["sqlite3"].connect: partial(_connect, paths)})

    after_import("tensorflow", partial(tensorflow_files.install, paths, scratch))
    after_import("h5py", for_h5py)
    after_import("sqlite3", for_sqlite)


def _open_hdf5(
    paths: Paths, original: Original, file: Any, /, name: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> None:
    if isinstance(name, str | bytes | os.PathLike):
        name = os.fsdecode(name)
        name = paths.to_read(name) if mode == "r" else paths.to_write(name, mode != "w")
    original(file, name, mode, *args, **kwargs)


def _connect(paths: Paths, original: Original, /, database: Any, *args: Any, **kwargs: Any) -> Any:
    name = os.fsdecode(database)
    uri = urlsplit(name) if kwargs.get("uri") and name.startswith("file:") else None
    path = name if uri is None else unquote(uri.path)
    if path not in ("", ":memory:") and not (uri and "mode=memory" in uri.query):
        # Even a reader may roll a journal back.
        for ending in ("-journal", "-wal", "-shm"):
            paths.to_write(os.path.realpath(path) + ending)
        place = paths.to_write(path)
        database = place if uri is None else f"file:{quote(place)}?{uri.query}"
    return original(database, *args, **kwargs)
