"""Keep facts about the user's datasets and iterators without changing those objects. Imports no TensorFlow.

An entry must be freed with its key, although it often refers back to it: a rewritten pipeline holds the
user's function, which may be a method of the object that holds the dataset. A weak dictionary would keep such
an entry for ever. So entries hang on TensorFlow's own handle of the dataset or iterator, where Python's
collector sees the cycle.
"""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Entry = TypeVar("Entry")
_HANDLES = ("_variant_tensor_attr", "_iterator_resource")
_ENTRIES = "_tfspeed_entries"


class SideTable(Generic[Entry]):
    """Maps datasets or their iterators to entries. No other object has an entry."""

    def __init__(self, shared_by_copies: bool = False) -> None:
        # A shallow copy has the handle and the class of its original.
        self._identity: Callable[[object], object] = type if shared_by_copies else lambda key: key

    def get(self, key: object) -> Entry | None:
        handle = _handle_of(key)
        by_key = None if handle is None else vars(handle).get(_ENTRIES)
        key = self._identity(key)
        return None if by_key is None or key not in by_key else by_key[key].get(self)

    def set(self, key: object, entry: Entry) -> Entry:
        # Two datasets can share a handle, as when one only wraps the other.
        by_key = vars(_handle_of(key)).setdefault(_ENTRIES, weakref.WeakKeyDictionary())
        by_key.setdefault(self._identity(key), weakref.WeakKeyDictionary())[self] = entry
        return entry


def move_entries(source: object, target: object) -> None:
    """Prepare for `source` to get the handle of `target`."""
    if (entries := vars(_handle_of(source)).pop(_ENTRIES, None)) is not None:
        vars(_handle_of(target))[_ENTRIES] = entries


def can_be_a_key(value: object) -> bool:
    return _handle_of(value) is not None


def _handle_of(key: object) -> Any:
    attributes = getattr(key, "__dict__", {})
    return next((attributes[name] for name in _HANDLES if name in attributes), None)
