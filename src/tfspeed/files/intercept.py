"""Patch the functions of the table, and hand each of their calls to a policy's handler."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeGuard

from tfspeed.files.table import Action, FileFunction
from tfspeed.internals.imports import after_import
from tfspeed.internals.patches import Original, Undo, patch, patch_everywhere


def is_path(value: object) -> TypeGuard[str | bytes | os.PathLike[Any]]:
    return isinstance(value, str | bytes | os.PathLike)


class FileCall:
    """A call of a function that touches files. A handler makes it with `proceed`, or leaves it out."""

    def __init__(self, function: FileFunction, original: Original, /, *args: Any, **kwargs: Any) -> None:
        self.function, self.original, self.args, self.kwargs = function, original, args, kwargs
        # As they were given, so one may be a descriptor or a tensor. One that was left out is None.
        self.paths = [self.argument(position, keyword) for position, keyword, _ in function.paths]

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    @property
    def dir_fds(self) -> list[int | None]:
        """For each path, the descriptor of the folder to which it is relative, if one was given."""
        usual = self.kwargs.get("dir_fd")
        return [self.kwargs.get(f"{keyword}_dir_fd", usual) for _, keyword, _ in self.function.paths]

    @property
    def mode(self) -> str:
        """The mode of `open` that says what is done to the last path."""
        position, _, use = self.function.paths[-1]
        if use != "open":
            return "r" if use in ("read", "match") else "w"
        mode = self.argument(position + 1, "mode", "r")
        return os.fsdecode(mode) if isinstance(mode, str | bytes) else "r"

    @property
    def writes(self) -> bool:
        return not set(self.mode).isdisjoint("wax+")

    def proceed(self, *paths: Any) -> Any:
        """Call the original function, with these paths in place of the first ones that were given."""
        args, kwargs = list(self.args), dict(self.kwargs)
        for (position, keyword, _), path in zip(self.function.paths, paths, strict=False):
            if position < len(args):
                args[position] = path
            elif keyword in kwargs:
                kwargs[keyword] = path
        return self.original(*args, **kwargs)


Handlers = Mapping[Action, Callable[[FileCall], Any]]


class Bypass(threading.local):
    """Within `with bypass:`, this thread's calls skip the handlers that were installed with it."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


def intercept(
    functions: Iterable[FileFunction], handlers: Handlers, everywhere: bool, bypass: Bypass | None = None
) -> Undo:
    """Patch the functions whose action has a handler, each once its library has been imported.

    With `everywhere`, a function is also replaced in each module that has imported it, Python's own included.
    """
    undo, by_library = contextlib.ExitStack(), dict[str, list[FileFunction]]()
    undo.callback(by_library.clear)
    for function in functions:
        if function.action in handlers:
            by_library.setdefault(function.library, []).append(function)

    def handle(function: FileFunction, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        call = FileCall(function, original, *args, **kwargs)
        return call.proceed() if bypass and bypass.depth else handlers[function.action](call)

    def patch_library(library: str) -> None:
        plain = {}
        for function in by_library.get(library, ()):
            owner, (*parents, name) = sys.modules.get(function.module), function.name.split(".")
            for parent in parents:
                owner = getattr(owner, parent, None)
            if function.is_optional and (owner is None or not hasattr(owner, name)):
                continue
            if everywhere and not isinstance(owner, type):
                plain[getattr(owner, name)] = functools.partial(handle, function)
            else:
                undo.callback(patch(owner, name, functools.partial(handle, function)))
        if plain:
            undo.callback(patch_everywhere(plain))

    for library in by_library:
        undo.callback(after_import(library, functools.partial(patch_library, library)))
    return undo.close


def audit(events: Iterable[str], listener: Callable[[str, tuple[Any, ...]], None]) -> Undo:
    """Tell the listener of these audit events, but not of the file that an intercepted `open` makes."""
    wanted = set(events)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in wanted:
            caller = sys._getframe().f_back if event == "open" and arguments[1] is not None else None
            if caller is None or caller.f_code is not FileCall.proceed.__code__:
                listener(event, arguments)

    sys.addaudithook(hook)  # Python cannot remove one.
    return wanted.clear
