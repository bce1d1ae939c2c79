"""Send the paths that libraries open in native code to the sandbox, once the script imports them."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from tfspeed.internals.imports import after_import
from tfspeed.internals.patches import patch, patch_everywhere
from tfspeed.session.sandbox import tensorflow_files
from tfspeed.session.sandbox.paths import Paths

Original = Callable[..., Any]
# A module, a function or method in it, the position and name of its path, and whether it writes there.
_PATH_TAKERS = (
    ("cv2", "imread", 0, "filename", False),
    ("cv2", "imwrite", 0, "filename", True),
    ("pyarrow.parquet", "read_table", 0, "source", False),
    ("pyarrow.parquet", "ParquetFile.__init__", 1, "source", False),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", True),
)


def install(paths: Paths, scratch: str) -> None:
    def for_h5py() -> None:
        patch(sys.modules["h5py"].File, "__init__", partial(_open_hdf5, paths))

    def for_sqlite() -> None:
        patch_everywhere({sys.modules["sqlite3"].connect: partial(_connect, paths)})

    def for_function(module: str, name: str, *path: Any) -> None:
        kind, _, name = name.rpartition(".")
        owner = getattr(sys.modules[module], kind) if kind else sys.modules[module]
        if hasattr(owner, name):
            patch(owner, name, partial(_call, paths, *path))

    after_import("tensorflow", partial(tensorflow_files.install, paths, scratch))
    if type(paths) is Paths:
        return  # The overlay covers the rest.
    for row in _PATH_TAKERS:
        after_import(row[0], partial(for_function, *row))
    after_import("h5py", for_h5py)
    after_import("sqlite3", for_sqlite)


def _call(
    paths: Paths, position: int, name: str, writes: bool, original: Original, /, *args: Any, **kwargs: Any
) -> Any:
    def placed(path: Any) -> Any:
        if not isinstance(path, str | os.PathLike) or "://" in (path := os.fsdecode(path)):
            return path
        return paths.to_write(path) if writes else paths.to_read(path)

    given = (placed(value) if at == position else value for at, value in enumerate(args))
    return original(*given, **{key: placed(value) if key == name else value for key, value in kwargs.items()})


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
