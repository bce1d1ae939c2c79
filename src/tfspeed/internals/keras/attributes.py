"""Tell which methods of a Keras object are its own, and lend it attributes. Imports no TensorFlow."""

import contextlib
from collections.abc import Iterator


def overrides(instance: object, base: type, method: str) -> bool:
    return getattr(getattr(instance, method, None), "__func__", None) is not getattr(base, method, None)


@contextlib.contextmanager
def overridden(owner: object, **attributes: object) -> Iterator[None]:
    """Set attributes for the block. Keras would track, and later save, what `setattr` sets."""
    held = vars(owner)
    before = {name: held[name] for name in attributes if name in held}
    held.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del held[name]
        held.update(before)
