"""Replace functions for good, also where a module has taken them under a name of its own."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from tfspeed.internals.graph import autograph

# These hold functions of `os` in their classes, and as the defaults of their methods.
_HOLDING_IN_CLASSES = ("glob", "pathlib", "tempfile")


class _StandIn:
    """Like a built-in function, it does not become a method when a class holds it."""

    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        autograph.leave_unconverted(self)
        self._call = functools.partial(replacement, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return vars(self)["__name__"]


def replace_everywhere(replacements: Mapping[Any, Callable[..., Any]]) -> None:
    """Each replacement gets its original before the call's own arguments."""
    new = {id(original): _StandIn(original, replacement) for original, replacement in replacements.items()}
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType):
            continue
        names = object.__getattribute__(module, "__dict__")  # which does not wake a lazy module
        names.update({key: new[id(value)] for key, value in list(names.items()) if id(value) in new})
        if name in _HOLDING_IN_CLASSES:
            for kind in [value for value in names.values() if isinstance(value, type)]:
                _replace_in_class(kind, new)
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update([new[id(function)] for function in able if id(function) in new])


def _replace_in_class(kind: type, new: Mapping[int, _StandIn]) -> None:
    for name, value in list(vars(kind).items()):
        if isinstance(value, FunctionType) and value.__defaults__:
            value.__defaults__ = tuple(new.get(id(default), default) for default in value.__defaults__)
        elif id(held := value.__func__ if isinstance(value, staticmethod) else value) in new:
            setattr(kind, name, new[id(held)])
