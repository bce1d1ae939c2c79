"""Leave nothing in a forked child that it would not have under plain `python`. Imports no TensorFlow.

A child has none of its parent's threads. Freeing an iterator, or a compiled function that has read one, as
Python does on its way out, joins their threads, and so hangs or crashes. A lock that one of our threads held
stays taken for ever.
"""

import contextlib
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Iterator

_MOST_WAIT_SECONDS = 10
_is_child = False
_threaded: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_held: list[object] = []
_under_way: set[threading.Event] = set()
_gate = threading.RLock()


def is_child() -> bool:
    """Return whether this process was forked after TensorFlow had started, and so lacks its thread pools."""
    return _is_child


def never_free_in_a_child(value: object) -> None:
    _threaded[id(value)] = value


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Make a fork by another thread wait for the end of this block."""
    done = threading.Event()
    with _gate:
        _under_way.add(done)
    try:
        yield
    finally:
        _under_way.discard(done)
        done.set()


def _before() -> None:
    _gate.acquire()
    for done in _under_way.copy():
        done.wait(_MOST_WAIT_SECONDS)
    # The child drops what the other threads held before it calls us.
    _held.extend(reference() for reference in _threaded.valuerefs())


def _in_parent() -> None:
    _held.clear()
    _gate.release()


def _in_child() -> None:
    global _is_child
    context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    if context is not None and context._initialized:
        _is_child = True
        context.remove_function = lambda *_: None
        _held.append(context)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(tuple(_held)))
    _under_way.clear()
    _in_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
