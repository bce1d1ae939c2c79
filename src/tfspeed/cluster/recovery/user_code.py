"""Inspect the user's own functions, and hash their source files."""

import ast
import contextlib
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeGuard

from tfspeed.internals.frames import outwards
from tfspeed.internals.user_files import is_users
from tfspeed.runtime.loaders.reach import is_users_module


def is_function(value: object) -> TypeGuard[FunctionType]:
    """Return whether it is a function of the user's, or AutoGraph's copy, which has the user's globals."""
    if type(value) is not FunctionType:
        return False
    return is_users(value.__code__.co_filename) or is_users(value.__globals__.get("__file__") or "<frozen>")


def methods_of(kind: type) -> list[FunctionType]:
    return [member for base in kind.__mro__ for member in vars(base).values() if is_function(member)]


def cells_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            yield cell.cell_contents


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def names_in(code: CodeType) -> list[str]:
    return sorted({name for each in codes_in(code) for name in each.co_names})


def digest(caller: FrameType | None) -> str:
    """Hash the user's code that can have run so far, so that a slip in the script's last lines can be mended.

    Comments, layout and the statements of the script after the one that is running do not count.
    """
    modules = (frame for frame in outwards(caller) if frame.f_code.co_name == "<module>")
    running = {frame.f_code.co_filename: frame.f_lineno for frame in modules}
    users = filter(is_users_module, list(sys.modules.values()))
    files: set[Any] = {vars(module).get("__file__") for module in users}
    parts = sorted(_statements(file, running.get(file)) for file in files if file)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _statements(file: str, last_line: int | None) -> list[str]:
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        body = ast.parse(Path(file).read_bytes()).body
        return [ast.unparse(each) for each in body if last_line is None or each.lineno <= last_line]
    return []
