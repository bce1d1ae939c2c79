"""Pause the garbage collector, which takes a seventh of the import of TensorFlow and Keras."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Collect no garbage in the block, unless the script has taken charge of the collector."""
    if not gc.isenabled() or gc.get_freeze_count():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # This moves the new objects to the oldest generation at once. Three collections would walk them all.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
