"""The sandbox's policy for TensorFlow's file functions and ops, on local and remote paths."""

import contextlib
import glob
import os
import re
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tfspeed.files import table
from tfspeed.files.intercept import Bypass, FileCall, Handlers, intercept, is_path
from tfspeed.files.table import Use
from tfspeed.internals.patches import Undo
from tfspeed.session.sandbox.mirror import Mirror

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9.]*)://")
_DEPTHS = {"prefix": 0, "folder": 1, "tree": 3}
_LOCAL = "file://"
_OURS = "ram://tfspeed/"  # XLA's programs lie here, in the memory of this process.


class TensorFlowFiles:
    """Keeps the changes to remote files in `scratch`, and sends local paths to the mirror if there is one."""

    def __init__(self, mirror: Mirror | None, scratch: str) -> None:
        self._mirror, self._remote, self._bypass = mirror, RemoteFiles(f"{scratch}/remote"), Bypass()

    def install(self) -> Undo:
        handlers: Handlers = {
            "access": self._access,
            "op": self._run_op,
            "open": lambda call: call.proceed(self._map("write", call.paths[0], "w" not in call.mode)),
            "print": self._print,
            "list": self._list,
            "match": self._match,
            "copy": self._copy,
            "move": self._move,
            "remove": self._remove,
            "remove-tree": self._remove,
        }
        handlers = {action: partial(_unless_ours, handler) for action, handler in handlers.items()}
        return intercept(table.TENSORFLOW, handlers, everywhere=True, bypass=self._bypass)

    def _access(self, call: FileCall) -> Any:
        return call.proceed(*map(self._map, call.function.uses, call.paths))

    def _run_op(self, call: FileCall) -> Any:
        result = call.proceed(*map(self._map_tensor, call.function.uses, call.paths))
        if "match" in call.function.uses and _tf().executing_eagerly() and len(result):
            return _tf().constant([os.fsencode(self._to_script(path)) for path in result.numpy()])
        return result

    def _print(self, call: FileCall) -> Any:
        if (stream := call.paths[0] or "").startswith(_LOCAL):
            return call.proceed(_LOCAL + _name(self._map("write", stream)))
        return call.proceed()

    def _list(self, call: FileCall) -> list[Any]:
        if not is_remote(folder := _name(call.paths[0])):
            return self._access(call)
        with self._bypass:
            return self._remote.list_folder(folder)

    def _match(self, call: FileCall) -> list[Any]:
        if not is_remote(pattern := _name(call.paths[0])):
            return list(map(self._to_script, self._access(call)))
        with self._bypass:
            return self._remote.match(pattern)

    def _copy(self, call: FileCall) -> None:
        source, target = call.paths
        if _tf().io.gfile.isdir(target):
            target = os.path.join(target, os.path.basename(source))
        call.proceed(self._map("read", source), self._map("write", target))

    def _move(self, call: FileCall) -> None:
        gfile, overwrite = _tf().io.gfile, call.argument(2, "overwrite")
        source, target = map(_name, call.paths)
        gfile.stat(source)
        if not overwrite and gfile.exists(target):
            raise _tf().errors.AlreadyExistsError(None, None, "file already exists")
        if not (is_remote(source) or is_remote(target)):
            with _as_tensorflows_errors():
                return os.replace(source, target)
        if not gfile.isdir(source):
            gfile.copy(source, target, overwrite=True)
        else:
            gfile.makedirs(target)
            for name in gfile.listdir(source):
                gfile.rename(os.path.join(source, name), os.path.join(target, name), overwrite)
        gfile.rmtree(source)

    def _remove(self, call: FileCall) -> None:
        # Python removes it, since TensorFlow would follow a mirror's links to the real files.
        if is_remote(path := _name(call.paths[0])):
            _tf().io.gfile.stat(path)
            return self._remote.remove(path)
        is_tree = call.function.action == "remove-tree" and os.path.isdir(path) and not os.path.islink(path)
        with _as_tensorflows_errors():
            (shutil.rmtree if is_tree else os.remove)(path)

    def _to_script(self, path: Any) -> str:
        return self._mirror.to_script(os.fsdecode(path)) if self._mirror else os.fsdecode(path)

    def _map(self, use: Use, path: Any, keeps_content: bool = True) -> Any:
        """Return the path that TensorFlow must be given, which is the same object if it need not change."""
        if not is_path(path) or not (name := _name(path)):
            return path
        paths = self._remote if is_remote(name) else self._mirror
        with self._bypass:
            if paths is None or use == "match":
                place = paths.to_match(name) if isinstance(paths, Mirror) else name
            elif use == "read":
                place = paths.to_read(name)
            elif use == "write":
                place = paths.to_write(name, keeps_content)
            elif use == "checkpoint":
                # Its index is written in place, and its other files are renamed into theirs.
                paths.to_write(f"{name}.index", False)
                place = paths.to_fill(name, 0)
            else:
                place = paths.to_fill(name, _DEPTHS[use])
        return path if place == name else os.fsencode(place) if isinstance(path, bytes) else place

    def _map_tensor(self, use: Use, paths: Any) -> Any:
        tf = _tf()
        try:
            tensor = tf.convert_to_tensor(paths, tf.string)
        except (TypeError, ValueError):
            return paths  # The script's mistake, for the op to report.
        if (known := tf.get_static_value(tensor)) is not None:
            old = sys.modules["numpy"].asarray(known, object)
            return paths if ((new := self._map_array(use, old)) == old).all() else tf.constant(new, tf.string)
        if self._mirror is None:
            return paths
        if use in ("read", "match"):
            if (root := self._mirror.root_for_graphs()) is None:
                return paths
            start = f"^({re.escape(root)})?/"
            return tf.strings.regex_replace(tensor, start, f"{root}/", replace_global=False)
        placed = tf.numpy_function(partial(self._map_array, use), [tensor], tf.string)
        return tf.ensure_shape(placed, tensor.shape)

    def _map_array(self, use: Use, paths: Any) -> Any:
        numpy = sys.modules["numpy"]
        old = numpy.asarray(paths, object)
        return numpy.array([self._map(use, path) for path in old.flat], object).reshape(old.shape)


def _unless_ours(handler: Any, call: FileCall) -> Any:
    is_ours = call.paths and isinstance(call.paths[0], str) and call.paths[0].startswith(_OURS)
    return call.proceed() if is_ours else handler(call)


def is_remote(path: str) -> bool:
    return _SCHEME.match(path) is not None


class RemoteFiles:
    """Keeps changes to files such as `gs://bucket/run` in a folder. Its own calls must not be intercepted."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._removed: set[str] = set()

    def to_read(self, path: str) -> str:
        local = self._local(path)
        # A checkpoint is named by the start of its files' names.
        is_here = os.path.exists(local) or os.path.exists(f"{local}.index")
        return local if is_here or self._is_removed(path) else path

    def to_write(self, path: str, keeps_content: bool = True) -> str:
        local, gfile = self.to_fill(path, 0), _tf().io.gfile
        if keeps_content and self.to_read(path) == path and gfile.exists(path):
            gfile.copy(path, local)
        return local

    def to_fill(self, path: str, depth: int) -> str:
        os.makedirs(os.path.dirname(local := self._local(path)), exist_ok=True)
        return local

    def remove(self, path: str) -> None:
        self._removed.add(self._local(path))
        with contextlib.suppress(FileNotFoundError):
            (shutil.rmtree if os.path.isdir(self._local(path)) else os.remove)(self._local(path))

    def list_folder(self, folder: str) -> list[str]:
        tf, local = _tf(), self._local(folder)
        try:
            there = tf.io.gfile.listdir(local if self._is_removed(folder) else folder)
        except tf.errors.NotFoundError:
            if not os.path.isdir(local):
                raise
            there = []
        left = {name.rstrip("/"): name for name in there if not self._is_removed(f"{folder}/{name}")}
        return [*left.values(), *(set(os.listdir(local)) - set(left) if os.path.isdir(local) else ())]

    def match(self, pattern: str) -> list[str]:
        tf, there = _tf(), []
        with contextlib.suppress(tf.errors.NotFoundError):
            there = [path for path in tf.io.gfile.glob(pattern) if not self._is_removed(path)]
        here = (path.removeprefix(f"{self._folder}/") for path in glob.glob(self._local(pattern)))
        return sorted({*there, *(path.replace("/", "://", 1) for path in here)})

    def _local(self, path: str) -> str:
        return self._folder + os.path.normpath("/" + path.replace("://", "/", 1))

    def _is_removed(self, path: str) -> bool:
        local = Path(self._local(path))
        return not self._removed.isdisjoint(map(str, (local, *local.parents)))


def _name(path: Any) -> str:
    return os.fsdecode(path).removeprefix(_LOCAL)


@contextlib.contextmanager
def _as_tensorflows_errors() -> Iterator[None]:
    errors = _tf().errors
    kinds = {FileNotFoundError: errors.NotFoundError, PermissionError: errors.PermissionDeniedError}
    try:
        yield
    except OSError as error:
        kind = kinds.get(type(error), errors.FailedPreconditionError)
        raise kind(None, None, f"{error.filename}; {error.strerror}") from None


def _tf() -> Any:
    return sys.modules["tensorflow"]
