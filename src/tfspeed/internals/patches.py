"""The one patcher. Every patch of a library is made here, and can be undone. Imports no TensorFlow.

A replacement is called with the original function, followed by the arguments of the call.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from tfspeed.failures import is_own_failure
from tfspeed.internals.frames import without_our_frames
from tfspeed.internals.graph import autograph

Original = Callable[..., Any]
Undo = Callable[[], None]

# These hold functions of `os` in their classes, and as the defaults of their methods.
_HOLDING_IN_CLASSES = ("glob", "pathlib", "tempfile")
# Wrappers that were undone while a later patch lay on top of them, each with the function that removes it.
_buried: dict[object, Undo] = {}


def owner_of(holder: Any, name: str) -> Any:
    """Return the module, or the class among its bases, that defines this attribute."""
    return next(kind for kind in getattr(holder, "__mro__", [holder]) if name in vars(kind))


def patch(owner: Any, name: str, replacement: Callable[..., Any], hidden: bool = False) -> Undo:
    """Replace a function, a method or the getter of a property. Patches may be undone in any order.

    With `hidden`, the tracebacks of the caller's errors read as they do without tfspeed.
    """
    found, is_inherited, active = getattr(owner, name), name not in vars(owner), True
    original: Any = found.fget if isinstance(found, property) else found

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return replacement(original, *args, **kwargs) if active else original(*args, **kwargs)
        except BaseException as error:
            if hidden and not is_own_failure(error):
                error.__traceback__ = without_our_frames(error.__traceback__)
            raise

    def undo() -> None:
        nonlocal active
        active = False
        if vars(owner).get(name) is not installed:
            _buried[installed] = undo
        elif is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, found)
            _buried.pop(found, tuple)()

    installed = found.getter(wrapper) if isinstance(found, property) else wrapper
    setattr(owner, name, installed)
    return undo


@contextlib.contextmanager
def patched(*patches: tuple[Any, str, Callable[..., Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in patches:
            undo.callback(patch(owner, name, replacement))
        yield


def patch_everywhere(replacements: Mapping[Any, Callable[..., Any]]) -> Undo:
    """Replace functions in every module that has imported them, under whatever name."""
    stand_ins = [_StandIn(original, replacement) for original, replacement in replacements.items()]
    _substitute({id(original): new for original, new in zip(replacements, stand_ins, strict=True)})

    def undo() -> None:
        _substitute({id(new): old for old, new in zip(replacements, stand_ins, strict=True)})
        for stand_in in stand_ins:
            stand_in.retire()

    return undo


class _StandIn:
    """Like a built-in function, it does not become a method when a class holds it."""

    def __init__(self, original: Original, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        autograph.leave_unconverted(self)
        self._original, self._call = original, functools.partial(replacement, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def retire(self) -> None:
        """Call the original from now on. Code that was imported meanwhile may hold this anywhere."""
        self._call = functools.partial(self._original)

    def __reduce__(self) -> str:
        return vars(self)["__name__"]


def _substitute(by_id: Mapping[int, Any]) -> None:
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType):
            continue
        names = object.__getattribute__(module, "__dict__")  # which does not wake a lazy module
        names.update({key: by_id[id(value)] for key, value in list(names.items()) if id(value) in by_id})
        if name in _HOLDING_IN_CLASSES:
            for kind in [value for value in names.values() if isinstance(value, type)]:
                _substitute_in_class(kind, by_id)
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update([by_id[id(function)] for function in able if id(function) in by_id])


def _substitute_in_class(kind: type, by_id: Mapping[int, Any]) -> None:
    for name, value in list(vars(kind).items()):
        if isinstance(value, FunctionType) and value.__defaults__:
            value.__defaults__ = tuple(by_id.get(id(default), default) for default in value.__defaults__)
        elif id(held := value.__func__ if isinstance(value, staticmethod) else value) in by_id:
            setattr(kind, name, by_id[id(held)])
