"""Save and restore a callback's attributes, its files, and the outer variables that its code names."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CellType, FunctionType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.atomic import replacing
from tfspeed.cluster.recovery import user_code
from tfspeed.internals.distribute import trainer

_FIELD = re.compile(r"\{[^}]*\}")
# Something larger that a callback names at the start is data, and no record of the training.
_MOST_ITEMS = 10_000
_UNSET = object()


@dataclass(frozen=True)
class _Variable:
    """An attribute, a global, or a variable of a closure."""

    holder: dict[str, Any] | CellType
    name: str

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.name, _UNSET)
        with contextlib.suppress(ValueError):
            return self.holder.cell_contents
        return _UNSET

    def restore(self, value: Any, was_filled: bool) -> None:
        """Restore a list, dict or array in place, since the script may hold it under another name too."""
        held = self.get()
        if isinstance(held, list) and isinstance(value, list):
            held[:] = value
        elif isinstance(held, dict) and isinstance(value, dict):
            held.update(value)
        elif was_filled and isinstance(held, np.ndarray):
            held[...] = value
        elif isinstance(self.holder, dict):
            self.holder[self.name] = value
        else:
            self.holder.cell_contents = value


class CallbackState:
    """Tracks what a callback changes. It must be made when the training begins."""

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self._callback, self._at_start = callback, dict(vars(callback))
        self._named = dict(_named_by(callback))
        self._objects_at_start = {key: variable.get() for key, variable in self._named.items()}
        self._named_at_start = {
            key: _fingerprint(value)
            for key, variable in self._named.items()
            if _items_in(value := variable.get()) <= _MOST_ITEMS
        }

    def save(self, arrays: list[Any]) -> dict[str, Any]:
        """Encode the numbers, strings and arrays, and lists and dicts of them, that can have changed."""
        changed = {
            name: value
            for name, value in vars(self._callback).items()
            if name not in trainer.SET_ON_CALLBACKS
            and (isinstance(value, list | dict) or value is not self._at_start.get(name))
        }
        for key, before in self._named_at_start.items():
            if _fingerprint(value := self._named[key].get()) != before:
                changed[key] = value
        state = {}
        for key, value in changed.items():
            own = list(arrays)
            with contextlib.suppress(TypeError, RecursionError):
                state[key], arrays[:] = _encoded(value, own), own
                if isinstance(value, np.ndarray) and value is self._objects_at_start.get(key):
                    state[key] = {"filled": state[key]["array"]}
        return state

    def restore(self, state: Mapping[str, Any], stored: Any) -> None:
        if "min_delta" in state:
            trainer.set_monitor_direction(self._callback)
        for key, encoded in state.items():
            if key in self._named or ":" not in key:
                variable = self._named.get(key, _Variable(vars(self._callback), key))
                variable.restore(_decoded(encoded, stored), isinstance(encoded, dict) and "filled" in encoded)


def _named_by(callback: keras.callbacks.Callback) -> Iterator[tuple[str, _Variable]]:
    """Yield the variables that the callback's functions name, and those of the user's that these call."""
    own = (value for value in vars(callback).values() if user_code.is_function(value))
    waiting: list[FunctionType] = [*own, *user_code.methods_of(type(callback))]
    seen = set(waiting)
    while waiting:
        function = waiting.pop()
        code = function.__code__
        holders: dict[str, Any] = dict.fromkeys(user_code.names_in(code), function.__globals__)
        holders.update(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, holder in holders.items():
            owner = function.__qualname__ if isinstance(holder, CellType) else function.__module__
            value = (variable := _Variable(holder, name)).get()
            if not user_code.is_function(value):
                yield f"{owner}:{name}", variable
            elif value not in seen:
                seen.add(value)
                waiting.append(value)
    for name, value in vars(callback).items():
        if isinstance(value, np.ndarray):  # It may be filled in place.
            yield name, _Variable(vars(callback), name)


def _items_in(value: Any, depth: int = 4) -> int:
    if isinstance(value, np.ndarray):
        return value.size
    if not isinstance(value, list | tuple | dict):
        return 1
    if not depth or len(value) > _MOST_ITEMS:
        return _MOST_ITEMS + 1
    return sum(_items_in(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))


def _fingerprint(value: Any) -> tuple[str, list[bytes]] | None:
    arrays: list[Any] = []
    with contextlib.suppress(TypeError, RecursionError):
        return json.dumps(_encoded(value, arrays)), [array.tobytes() for array in arrays]
    return None


def _encoded(value: Any, arrays: list[Any]) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return {"tuple" if isinstance(value, tuple) else "list": [_encoded(item, arrays) for item in value]}
    if isinstance(value, dict):
        return {"dict": [_encoded(item, arrays) for item in value.items()]}
    if isinstance(value, tf.Tensor) and hasattr(value, "numpy"):
        return {"tensor": _encoded(np.asarray(value), arrays)}
    raise TypeError(type(value))


def _decoded(encoded: Any, stored: Any) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    [(kind, content)] = encoded.items()
    if kind in ("array", "filled"):
        return stored[f"arr_{content}"][()]
    if kind == "tensor":
        return tf.constant(_decoded(content, stored))
    return {"list": list, "tuple": tuple, "dict": dict}[kind](_decoded(item, stored) for item in content)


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


def restore_file(callback: Any, name: str, content: bytes) -> None:
    """Put a file back, after `on_train_begin`: a script may clear its results before its `fit` resumes."""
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
