"""Replace a function of a library for a while. Imports no TensorFlow."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


def owner_of(holder: Any, name: str) -> Any:
    """The module, or the class among its bases, that defines this attribute."""
    return next(kind for kind in getattr(holder, "__mro__", [holder]) if name in vars(kind))


def patch(owner: Any, name: str, replacement: Callable[..., Any]) -> Callable[[], None]:
    """`replacement` gets the original before its own arguments. Gives the function that undoes it."""
    original, own = getattr(owner, name), name in vars(owner)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    return functools.partial(setattr, owner, name, original) if own else lambda: delattr(owner, name)


@contextlib.contextmanager
def patched(*patches: tuple[Any, str, Callable[..., Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in patches:
            undo.callback(patch(owner, name, replacement))
        yield
