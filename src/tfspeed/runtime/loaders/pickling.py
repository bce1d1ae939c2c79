"""Pickle a loader for a process that has run none of the user's code."""

import io
import sys
import threading
from types import ModuleType
from typing import Any

import cloudpickle
import keras

from tfspeed.internals.graph import python_calls
from tfspeed.refusal import Refusal
from tfspeed.runtime.loaders import random_streams
from tfspeed.runtime.loaders.reach import is_users_module
from tfspeed.runtime.loaders.worker import STAND_INS

_POSITIONS = {id(value): position for position, value in enumerate(STAND_INS)}
_registry_lock = threading.Lock()


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        if random_streams.is_global(value):
            return _POSITIONS[id(value)]
        # Either would make each worker import TensorFlow, for nothing.
        if value is keras.utils.PyDataset:
            return _POSITIONS[id(object)]
        return _POSITIONS[id(None)] if python_calls.is_wrapper(value) else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is ModuleType and value is python_calls.autograph_module():
            return python_calls.autograph_module, ()
        return super().reducer_override(value)


class _Limited(io.BytesIO):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most:
            raise Refusal("memory", "a copy of its data for each worker would not fit the memory budget")
        return super().write(data)


def pickled(function: object, known: list[random_streams.Stream], most_bytes: int) -> bytes:
    """Return a loader and its random streams as bytes, or raise a Refusal."""
    # The user's modules go by value: an import would run them again, and lose what was set in them.
    file = _Limited(most_bytes)
    with _registry_lock:
        by_value = cloudpickle.list_registry_pickle_by_value()
        modules = [
            module
            for name, module in list(sys.modules.items())
            if is_users_module(module) and module.__name__ == name and name not in by_value
        ]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            _Pickler(file).dump((function, known))
        except Refusal:
            raise
        except Exception as error:
            raise Refusal("cannot-send", f"it cannot be copied to another process: {error}") from error
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()
