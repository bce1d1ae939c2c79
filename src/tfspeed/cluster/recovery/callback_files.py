"""Save and restore the files of Keras's callbacks, which a script may clear before its `fit` resumes."""

import contextlib
import glob
import os
import re
from pathlib import Path
from typing import Any

import keras

from tfspeed.atomic import replacing

_FIELD = re.compile(r"\{[^}]*\}")


def file_of(callback: Any, is_finished: bool) -> tuple[str, bytes] | None:
    """Return the name and content of the file that the remaining epochs would not be sure to write again."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(callback, keras.callbacks.CSVLogger) and os.path.isfile(callback.filename):
            return "", Path(callback.filename).read_bytes()
        if isinstance(callback, keras.callbacks.ModelCheckpoint) and (callback.save_best_only or is_finished):
            pattern = "*".join(map(glob.escape, _FIELD.split(os.fspath(callback.filepath))))
            newest = Path(max(glob.glob(pattern), key=os.path.getmtime))
            return newest.name, newest.read_bytes()
    return None


def restore(callback: Any, name: str, content: bytes) -> None:
    """Put a file back, after the callback's `on_train_begin`."""
    if isinstance(callback, keras.callbacks.CSVLogger):
        if callback.csv_file and content.startswith(now := Path(callback.filename).read_bytes()):
            callback.csv_file.write(content[len(now) :].decode(callback.csv_file.encoding))
            callback.csv_file.flush()
            callback.append_header = not content
    elif isinstance(callback, keras.callbacks.ModelCheckpoint):
        given = Path(callback.filepath)
        path = given.with_name(name) if _FIELD.search(given.name) else given
        if not _FIELD.search(str(path.parent)) and not (path.is_file() and path.read_bytes() == content):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                partial.write_bytes(content)
