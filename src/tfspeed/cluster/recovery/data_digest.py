"""Hash the data that a `fit` is given without reading a batch: its arrays, its pipelines and their files."""

import collections
import contextlib
import functools
import gc
import hashlib
import itertools
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from types import GeneratorType, MethodType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfspeed.adapters.calls import is_dataset
from tfspeed.adapters.step_effects import nodes_of
from tfspeed.cluster.recovery import user_code
from tfspeed.compiler.ir import families
from tfspeed.diagnosis import live_objects
from tfspeed.internals.data import datasets
from tfspeed.internals.distribute import dataset_contents
from tfspeed.internals.graph import python_calls, resources

# Files beyond these are known by their size and time, so that copying them counts as a change.
_MOST_BYTES_READ, _MOST_FILES_READ = 1 << 30, 20_000
_LONGEST_PATH, _CHUNK_BYTES = 1024, 1 << 24
# In a loader, so many values of one type are data. Fewer may be settings that differ from run to run.
_LEAST_ITEMS = 8
# These attributes of an op are numbered by the process, or name things that are hashed by themselves.
_IGNORED_ATTRIBUTES = ("seed", "seed2", "token", "shared_name", "config_proto", "metadata")
_PLAIN = (bool, int, float, type(None), range, np.number, np.bool_)

_Parts = Iterable[tuple[Any, bool]]  # the values that are still to hash, each with whether it is data


def node_digest(node: Any) -> str:
    """Hash an op and its attributes, to the same result in every process."""
    digest = hashlib.sha256(node.op.encode())
    for name, value in sorted(node.attr.items()):
        is_text = value.tensor.dtype == tf.string.as_datatype_enum
        is_ignored = name.startswith("_") or name in _IGNORED_ATTRIBUTES
        if not (is_ignored or is_text or value.func.name or value.list.func):
            digest.update(name.encode() + value.SerializeToString(deterministic=True))
    return digest.hexdigest()


class DataDigest:
    """A running hash of data, and of the files that it names."""

    def __init__(self, ignored_folder: str) -> None:
        self.calls_python = self.draws = False
        # The files and folders that code names. One may be there in one run only, as a marker is.
        self.named: dict[str, str] = {}
        self._digest = hashlib.sha256()
        self._seen: dict[tuple[int, bool], object] = {}
        self._files: dict[bytes, bytes | None] = {}
        self._bytes_read, self._ignored = 0, os.fsencode(os.path.realpath(ignored_folder))

    def hexdigest(self) -> str:
        return self._digest.hexdigest()

    def _update(self, *parts: object) -> None:
        self._digest.update(repr(parts).encode())

    def add(self, given: Any) -> None:
        """Hash all that the value leads to. Numbers and words count only where they are data."""
        waiting = [iter(_all([given], True))]
        while waiting:
            value, is_data = next(waiting[-1], (waiting, False))
            if value is waiting:
                waiting.pop()
            elif isinstance(value, str | bytes | os.PathLike):
                text = value if isinstance(value, bytes) else str(value).encode(errors="replace")
                self._text(text, is_data)
            elif isinstance(value, _PLAIN):
                if is_data:
                    self._update(value)
            elif (id(value), is_data) not in self._seen:
                self._seen[id(value), is_data] = value
                waiting.append(iter(self._parts(value, is_data)))

    def _parts(self, value: Any, is_data: bool) -> _Parts:
        library = type(value).__module__.partition(".")[0]
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, dict | list | tuple | set | frozenset | collections.deque):
            items = list(value.values() if isinstance(value, dict) else value)
            is_data |= len(items) >= _LEAST_ITEMS and len(set(map(type, items))) == 1
            if is_data and type(value) is list and set(map(type, items)) <= {int, float}:
                self._update(items)
                return ()
            items = sorted(items, key=repr) if isinstance(value, set | frozenset) else items
            return _all([len(items), *(value if isinstance(value, dict) else ()), *items], is_data)
        if is_dataset(value):
            return self._dataset(value)
        if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
            return _all(tf.nest.flatten(value, expand_composites=True), True)
        if isinstance(value, tf.Tensor | tf.Variable):
            return self._tensor(value)
        if library == "pandas" and hasattr(value, "to_numpy"):
            return _all([list(map(str, getattr(value, "columns", ()))), value.to_numpy()], True)
        if library == "scipy" and hasattr(value, "tocoo"):
            return _all([value.shape, (coo := value.tocoo()).row, coo.col, coo.data], True)
        if library == "h5py" and getattr(value, "id", None):
            return _all([value.name, value.file.filename], True)
        if is_data and hasattr(type(value), "__array__"):
            return self._array(np.asarray(value))
        return _all(self._reached_from(value), False)

    def _reached_from(self, value: Any) -> list[Any]:
        """List what a loader's code holds or names. The insides of a library are not looked into."""
        if isinstance(value, GeneratorType) and (frame := value.gi_frame) is not None:
            self.calls_python = True
            return [*frame.f_locals.values(), *_named_by(frame.f_code, frame.f_globals)]
        if user_code.is_function(value):
            held = [*user_code.cells_of(value), *(value.__defaults__ or ())]
            return [*held, *_named_by(value.__code__, value.__globals__)]
        if hasattr(type(value), "__next__") and type(value).__module__ in ("builtins", "itertools"):
            return gc.get_referents(value)
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, keras.Layer | keras.callbacks.Callback):
            return []
        methods, is_loader = user_code.methods_of(type(value)), isinstance(value, keras.utils.PyDataset)
        self.calls_python |= is_loader
        if methods or is_loader or type(value).__name__ in ("Namespace", "SimpleNamespace"):
            return [*getattr(value, "__dict__", {}).values(), *methods]
        return []

    def _array(self, array: np.ndarray) -> _Parts:
        self._update(array.shape)
        if array.dtype.kind in "OSUT":
            return _all(array.ravel().tolist(), True)
        self._update(array.dtype.str)
        if isinstance(array, np.memmap) and array.filename and array.nbytes > _MOST_BYTES_READ:
            return _all([array.filename, array.offset], True)
        rows = np.atleast_1d(array)
        step = max(_CHUNK_BYTES // max(rows[:1].nbytes, 1), 1)
        for start in range(0, len(rows), step):
            self._digest.update(rows[start : start + step].tobytes())
        return ()

    def _tensor(self, tensor: Any) -> _Parts:
        if tensor.dtype == tf.resource:
            if resources.is_variable(tensor):
                return _all([resources.copy_variable(tensor)], True)
            # Only the table knows its types, and exporting it with others aborts the process.
            for table in live_objects.instances(tf.lookup.StaticHashTable):
                if table.resource_handle is tensor:
                    columns = (column.numpy().tolist() for column in table.export())
                    self._update(sorted(zip(*columns, strict=True)))
            return ()
        if tensor.dtype == tf.variant:
            with contextlib.suppress(tf.errors.OpError):
                return self._nodes(dataset_contents.nodes_of_dataset(tensor))
            return ()
        return self._array(np.asarray(tensor))

    def _dataset(self, dataset: tf.data.Dataset) -> _Parts:
        kind, settings, functions, inputs = dataset_contents.contents_of(datasets.unwrapped(dataset))
        self._update(kind)
        parts = [*_all([*settings, *inputs], True)]
        for function in functions:
            parts += self._nodes([node for _, node in nodes_of(function.graph)])
            parts += _all(function.captured_inputs, True)
        return parts

    def _nodes(self, nodes: list[Any]) -> list[tuple[Any, bool]]:
        # They are sorted, since the order of a graph's inner functions differs between processes.
        self._update(sorted(map(node_digest, nodes)))
        self.draws |= any(node.op in families.DRAWS and not node.attr["seed"].i for node in nodes)
        tokens = sorted(node.attr["token"].s for node in nodes if node.op in families.PYTHON)
        self.calls_python |= bool(tokens)
        constants = (node.attr["value"].tensor for node in nodes if node.op == "Const")
        strings = (each for each in constants if each.dtype == tf.string.as_datatype_enum)
        texts = sorted(tf.make_ndarray(each).ravel().tolist() for each in strings)
        code = [python_calls.generator_of(token) or python_calls.function_of(token) for token in tokens]
        return [*_all(texts, True), *_all([*itertools.chain(*texts), *code], False)]

    def _text(self, text: bytes, is_data: bool) -> None:
        """Hash a string, or the content of the file that it names, since that name may be a temporary one."""
        content = self._file(text) if 0 < len(text) <= _LONGEST_PATH and b"://" not in text else None
        if is_data:
            self._update(content or text)
        elif content := content or (self._folder(text) if self._is_data_folder(text) else None):
            self.named[os.fsdecode(text)] = content.hex()

    def _is_data_folder(self, name: bytes) -> bool:
        # The working folder and those above it also hold the results.
        return os.path.isdir(name) and not Path.cwd().is_relative_to(os.fsdecode(os.path.realpath(name)))

    def _folder(self, name: bytes) -> bytes:
        digest = hashlib.sha256()
        for parent, folders, files in os.walk(name):
            kept = (each for each in folders if os.path.realpath(os.path.join(parent, each)) != self._ignored)
            folders[:] = sorted(each for each in kept if not each.startswith((b".", b"__pycache__")))
            for path in (os.path.join(parent, file) for file in sorted(files) if not file.startswith(b".")):
                digest.update(path[len(name) :] + (self._file(path) or b""))
        return digest.digest()

    def _file(self, name: bytes) -> bytes | None:
        try:
            if name not in self._files and stat.S_ISREG((found := os.stat(name)).st_mode):
                fits = self._bytes_read + found.st_size <= _MOST_BYTES_READ
                if not found.st_size:  # Those of /proc, too, which may never end.
                    self._files[name] = b"empty"
                elif fits and len(self._files) < _MOST_FILES_READ:
                    self._bytes_read += found.st_size
                    with open(name, "rb") as file:
                        self._files[name] = hashlib.file_digest(file, "sha256").digest()
                else:
                    self._files[name] = b"%d %d" % (found.st_size, found.st_mtime_ns)
        except (OSError, ValueError):
            return None
        return self._files.get(name)


def _all(values: Iterable[Any], is_data: bool) -> _Parts:
    return ((value, is_data) for value in values)


def _named_by(code: Any, space: dict[str, Any]) -> list[Any]:
    texts = [text for each in user_code.codes_in(code) for text in each.co_consts if isinstance(text, str)]
    return [*texts, *(space[name] for name in user_code.names_in(code) if name in space)]
