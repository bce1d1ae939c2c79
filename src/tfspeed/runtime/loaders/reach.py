"""Find what a loader can reach through its closure, its globals and its objects, without calling it."""

import collections
import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import BuiltinMethodType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tfspeed.internals.graph import python_calls
from tfspeed.internals.user_files import is_users
from tfspeed.runtime.loaders.random_streams import GLOBAL, Stream, is_global, stream_in

_MOST_OBJECTS, _MOST_ITEMS, _LIBRARY_DEPTH = 20_000, 64, 5
_MOST_ARRAY_BYTES, _SMALL_ARRAY_BYTES = 16 << 20, 4096
_PLAIN = (str, bytes, int, float, complex, type(None), np.generic, range)
_CALLED_UNNAMED = ("__call__", "__getitem__", "__iter__", "__len__", "__getattr__")
# A type with one of these hands out each thing once: iterators, files, queues, sockets, cursors, cameras.
_CONSUMING = ("__next__", "read", "get_nowait", "recv", "fetchone")


@dataclass(frozen=True)
class _Watched:
    name: str | Callable[[], str]  # of a namespace, it tells which entry has changed
    changed: Callable[[], bool]
    restore: Callable[[], None]
    small: bool


@dataclass
class Reach:
    streams: list[Stream] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # that the user's code in it mentions
    consumed: str | None = None  # the name of something that reading uses up
    watched: list[_Watched] = field(default_factory=list)

    @property
    def all_streams(self) -> list[Stream]:
        return [*GLOBAL, *(stream for stream in self.streams if not is_global(stream))]

    def changed(self) -> str | None:
        """Return the name of something of the user's that is no longer as it was found."""
        name = next((item.name for item in self.watched if item.changed()), None)
        return name() if callable(name) else name

    def restore(self) -> None:
        for item in self.watched:
            if item.changed():
                item.restore()

    def quick(self) -> "Reach":
        """Return a copy that watches only as much as can be checked on every call."""
        return Reach(self.streams, watched=[item for item in self.watched if item.small][:_MOST_ITEMS])


def reach_of(loader: object) -> Reach:
    """Return what a loader can reach. Inside a library's objects, only random streams are looked for."""
    return _Walk().run(loader)


def is_users_module(module: ModuleType | None) -> bool:
    found = vars(module) if issubclass(type(module), ModuleType) else {}
    return found.get("__name__") == "__main__" or is_users(found.get("__file__") or "<frozen>")


def _is_users_class(kind: type) -> bool:
    return kind.__module__ not in sys.modules or is_users_module(sys.modules[kind.__module__])


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(c) for c in code.co_consts if isinstance(c, CodeType)))


def _attributes(value: object) -> dict[str, Any]:
    """Return an object's attributes, without running any of its code."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


class _Walk:
    def __init__(self) -> None:
        self._reach, self._array_bytes = Reach(), 0
        self._seen: dict[tuple[int, bool], object] = {}
        # Each with its name, and how far inside a library it lies.
        self._waiting: collections.deque[tuple[str, Any, int]] = collections.deque()
        # The members of the user's classes and modules, which count once some code names them.
        self._members: list[tuple[str, Any]] = []

    def run(self, loader: object) -> Reach:
        self._add([("the loader", loader)], 0)
        while self._waiting and len(self._seen) < _MOST_OBJECTS:
            name, value, depth = self._waiting.popleft()
            if (id(value), depth == 0) not in self._seen:
                self._seen[id(value), depth == 0] = value
                self._visit(name, value, depth)
            if not self._waiting:
                named = self._reach.names.union(_CALLED_UNNAMED)
                self._add([member for member in self._members if member[0] in named], 0)
                self._members = [member for member in self._members if member[0] not in named]
        return self._reach

    def _add(self, found: Iterable[tuple[str, Any]], depth: int) -> None:
        for name, value in found:
            if not issubclass(type(value), _PLAIN) and depth <= _LIBRARY_DEPTH:
                # The user's own comes first, in case the walk is cut short.
                (self._waiting.append if depth else self._waiting.appendleft)((name, value, depth))

    def _visit(self, name: str, value: Any, depth: int) -> None:
        kind = type(value)
        if (stream := stream_in(value)) is not None:
            if not any(stream is other for other in self._reach.streams):
                self._reach.streams.append(stream)
        elif kind is FunctionType:
            self._function(value, depth)
        elif issubclass(kind, ModuleType):
            if is_users_module(value):
                self._namespace(value)
        elif issubclass(kind, type):
            for base in filter(_is_users_class, value.__mro__):
                self._namespace(base)
        elif kind is functools.partial:
            self._add([(name, part) for part in (value.func, value.args, value.keywords)], depth)
        elif kind is property:
            self._add([(name, value.fget)], depth)
        elif kind in (staticmethod, classmethod):
            self._add([(name, value.__func__)], depth)
        elif kind is BuiltinMethodType or hasattr(kind, "__func__") or hasattr(kind, "__self__"):
            self._reach.names.update([value.__name__] if not depth else [])
            self._add([(name, value.__self__), (name, getattr(value, "__func__", None))], depth)
        elif issubclass(kind, np.ndarray):
            self._array(name, value, depth)
        else:
            self._container(name, value, depth)
            self._object(name, value, depth)

    def _function(self, function: FunctionType, depth: int) -> None:
        if python_calls.is_wrapper(function):
            return
        code, space = function.__code__, function.__globals__
        cells = list(zip(code.co_freevars, function.__closure__ or (), strict=True))
        # AutoGraph's copy of a function has a file of its own, but the user's globals.
        if not (is_users(code.co_filename) or is_users(space.get("__file__") or "<frozen>")):
            self._add([(name, value) for name, cell in cells for value in _contents(cell)], depth + 1)
            return
        names = _names_in(code)
        self._reach.names.update(names)
        for name, cell in cells:
            self._watch(name, functools.partial(_contents, cell), functools.partial(_refill, cell))
            self._add([(name, value) for value in _contents(cell)], 0)
        self._watch_mapping(space, lambda: [name for name in names if name in space])
        self._watch_mapping(vars(function), lambda: [name for name in names if name in vars(function)])
        self._add([(name, space[name]) for name in sorted(names) if name in space], 0)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._add([("a default argument", value) for value in defaults], 0)

    def _namespace(self, owner: Any) -> None:
        self._members.extend(vars(owner).items())
        # Which names matter is known only at the end of the walk.
        names, found = self._reach.names, dict(vars(owner))

        def changed() -> bool:
            return any(vars(owner).get(name) is not found[name] for name in names & found.keys())

        def restore() -> None:
            for name in names & found.keys():
                setattr(owner, name, found[name])

        self._reach.watched.append(_Watched(owner.__name__, changed, restore, small=True))

    def _container(self, name: str, value: Any, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            self._add([(name, item) for item in itertools.islice(dict.values(value), _MOST_ITEMS)], depth)
            if not depth:
                self._watch_mapping(value, value.keys, name)
        elif issubclass(kind, list | tuple | set | frozenset | collections.deque):
            self._add([(name, item) for item in itertools.islice(value, _MOST_ITEMS)], depth)
            if not depth and hasattr(kind, "clear"):
                self._watch(name, lambda: list(value), functools.partial(_refill_collection, value))

    def _object(self, name: str, value: Any, depth: int) -> None:
        kind, attributes = type(value), _attributes(value)
        users = _is_users_class(kind) or kind.__name__ in ("SimpleNamespace", "Namespace")
        consuming = any(hasattr(kind, method) for method in _CONSUMING[: 1 if users else None])
        if consuming and not depth:
            self._reach.consumed = self._reach.consumed or name
        if users or (not depth and hasattr(kind, "on_epoch_end")):
            self._watch_mapping(attributes, attributes.keys)
            slots = [slot for base in kind.__mro__ for slot in vars(base).get("__slots__", ())]
            for slot in slots:
                self._watch(
                    slot, functools.partial(_slot, value, slot), functools.partial(_set_slot, value, slot)
                )
            self._add([(name, kind), *attributes.items(), *((s, *_slot(value, s)) for s in slots)], 0)
        else:
            self._add(itertools.islice(attributes.items(), _MOST_ITEMS), depth + 1)

    def _array(self, name: str, array: np.ndarray, depth: int) -> None:
        if depth or not array.flags.writeable or self._array_bytes + array.nbytes > _MOST_ARRAY_BYTES:
            return
        self._array_bytes += array.nbytes
        saved, small = array.copy(), array.nbytes <= _SMALL_ARRAY_BYTES
        restore = functools.partial(np.copyto, array, saved)
        self._reach.watched.append(_Watched(name, lambda: array.tobytes() != saved.tobytes(), restore, small))

    def _watch_mapping(
        self, mapping: dict[Any, Any], keys: Callable[[], Iterable[Any]], name: str = ""
    ) -> None:
        def restore(saved: list[Any]) -> None:
            for key in set(keys()).difference(saved[::2]):
                del mapping[key]
            dict.update(mapping, zip(saved[::2], saved[1::2], strict=True))

        def entry() -> str:
            changed = (key for key in keys() if key not in found or found[key] is not dict.get(mapping, key))
            return str(next(changed, "a global or an attribute"))

        found = {} if name else {key: dict.get(mapping, key) for key in list(keys())}
        self._watch(name or entry, lambda: _flat(mapping, keys()), restore)

    def _watch(
        self, name: str | Callable[[], str], read: Callable[[], list[Any]], write: Callable[[list[Any]], None]
    ) -> None:
        saved = read()

        def changed() -> bool:
            return len(now := read()) != len(saved) or any(map(operator.is_not, now, saved))

        small = len(saved) <= 4 * _MOST_ITEMS
        self._reach.watched.append(_Watched(name, changed, lambda: write(saved), small))


def _flat(mapping: dict[Any, Any], keys: Iterable[Any]) -> list[Any]:
    return [part for key in list(keys) for part in (key, dict.get(mapping, key))]


def _contents(cell: CellType) -> list[Any]:
    with contextlib.suppress(ValueError):
        return [cell.cell_contents]
    return []


def _refill(cell: CellType, saved: list[Any]) -> None:
    for value in saved:
        cell.cell_contents = value


def _refill_collection(collection: Any, saved: list[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(saved)


def _slot(owner: object, slot: str) -> list[Any]:
    return [getattr(owner, slot, None)]


def _set_slot(owner: object, slot: str, saved: list[Any]) -> None:
    setattr(owner, slot, saved[0])
