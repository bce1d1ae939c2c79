"""Send TensorFlow's file functions and ops to the sandbox. The savers of Keras 2 and 3 are built on them."""

import contextlib
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tfspeed.internals import file_functions
from tfspeed.internals.file_functions import Use
from tfspeed.internals.patches import patch, patch_everywhere
from tfspeed.session.sandbox.paths import Paths
from tfspeed.session.sandbox.remote_files import RemoteFiles, is_remote

Original = Callable[..., Any]
_DEPTHS = {"prefix": 0, "folder": 1, "tree": 3}
_LOCAL = "file://"


def install(local: Paths, scratch: str) -> None:
    files, backend = _TensorFlowFiles(local, RemoteFiles(f"{scratch}/remote")), file_functions.gfile_backend()
    replacements: dict[Any, Original] = {
        backend.WritableFile: files.open,
        backend.CopyFile: files.copy,
        backend.RenameFile: files.move,
        backend.DeleteFile: files.remove,
        backend.DeleteRecursively: files.remove,
        backend.GetChildren: files.names_in,
        backend.GetMatchingFiles: files.matches,
        file_functions.print_op(): files.print,
    }
    for function, paths, is_op in file_functions.path_takers():
        replacements[function] = partial(files.call, paths, is_op)
    patch_everywhere({function: partial(files.unless_direct, new) for function, new in replacements.items()})
    patch(_tf().io.TFRecordWriter, "__init__", partial(files.call, [(1, "path", "write")], False))


class _TensorFlowFiles:
    """Each public method stands in for the functions that `install` names."""

    def __init__(self, local: Paths, remote: RemoteFiles) -> None:
        self._local, self._remote, self._thread = local, remote, threading.local()

    def unless_direct(self, stand_in: Original, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        is_direct = getattr(self._thread, "is_direct", False)
        return original(*args, **kwargs) if is_direct else stand_in(original, *args, **kwargs)

    def call(
        self,
        paths: Sequence[tuple[int, str, Use]],
        is_op: bool,
        original: Original,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        given, place = list(args), self._tensor if is_op else self._place
        for position, name, use in paths:
            if position < len(given):
                given[position] = place(use, given[position])
            elif name in kwargs:
                kwargs[name] = place(use, kwargs[name])
        result = original(*given, **kwargs)
        if paths[0][2] == "match" and _tf().executing_eagerly() and len(result):
            return _tf().constant([os.fsencode(self._local.shown(os.fsdecode(p))) for p in result.numpy()])
        return result

    def open(self, original: Original, path: Any, mode: bytes) -> Any:
        return original(self._place("write", path, keeps_content=b"w" not in mode), mode)

    def copy(self, original: Original, source: Any, target: Any, overwrite: bool) -> None:
        if _tf().io.gfile.isdir(target):
            target = os.path.join(target, os.path.basename(source))
        original(self._place("read", source), self._place("write", target), overwrite)

    def move(self, original: Original, source: Any, target: Any, overwrite: bool) -> None:
        gfile, errors = _tf().io.gfile, _tf().errors
        source, target = _name(source), _name(target)
        gfile.stat(source)
        if not overwrite and gfile.exists(target):
            raise errors.AlreadyExistsError(None, None, "file already exists")
        if not (is_remote(source) or is_remote(target)):
            with _as_tensorflows_errors():
                return os.replace(source, target)
        if not gfile.isdir(source):
            gfile.copy(source, target, overwrite=True)
        else:
            gfile.makedirs(target)
            for name in gfile.listdir(source):
                self.move(original, os.path.join(source, name), os.path.join(target, name), overwrite)
        gfile.rmtree(source)

    def remove(self, original: Original, path: Any) -> None:
        """Not by TensorFlow, which would follow a mirror's links to the real files."""
        if is_remote(path := _name(path)):
            _tf().io.gfile.stat(path)
            return self._remote.remove(path)
        is_tree = (
            original.__name__ == "DeleteRecursively" and os.path.isdir(path) and not os.path.islink(path)
        )
        with _as_tensorflows_errors():
            (shutil.rmtree if is_tree else os.remove)(path)

    def names_in(self, original: Original, folder: Any) -> list[Any]:
        if not is_remote(_name(folder)):
            return original(self._place("read", folder))
        with self._directly():
            return self._remote.names_in(_name(folder))

    def matches(self, original: Original, pattern: Any) -> list[Any]:
        if is_remote(_name(pattern)):
            with self._directly():
                return self._remote.matches(_name(pattern))
        return [self._local.shown(os.fsdecode(path)) for path in original(self._place("match", pattern))]

    def print(self, original: Original, text: Any, output_stream: str = "stderr", **options: Any) -> Any:
        if output_stream.startswith(_LOCAL):
            output_stream = _LOCAL + _name(self._place("write", output_stream))
        return original(text, output_stream=output_stream, **options)

    def _place(self, use: Use, path: Any, keeps_content: bool = True) -> Any:
        """The path itself where it need not change."""
        if not isinstance(path, str | bytes | os.PathLike) or not (name := _name(path)):
            return path
        paths = self._remote if is_remote(name) else self._local
        with self._directly():
            if use == "read":
                place = paths.to_read(name)
            elif use == "match":
                place = paths.to_match(name)
            elif use == "write":
                place = paths.to_write(name, keeps_content)
            elif use == "checkpoint":
                # Its index is written in place, and its other files are renamed into theirs.
                paths.to_write(f"{name}.index", False)
                place = paths.to_fill(name, 0)
            else:
                place = paths.to_fill(name, _DEPTHS[use])
        return path if place == name else os.fsencode(place) if isinstance(path, bytes) else place

    def _tensor(self, use: Use, paths: Any) -> Any:
        tf = _tf()
        try:
            tensor = tf.convert_to_tensor(paths, tf.string)
        except (TypeError, ValueError):
            return paths  # The script's mistake, for the op to report.
        if (known := tf.get_static_value(tensor)) is not None:
            old = sys.modules["numpy"].asarray(known, object)
            return paths if ((new := self._array(use, old)) == old).all() else tf.constant(new, tf.string)
        if use in ("read", "match"):
            if (root := self._local.root_for_graphs()) is None:
                return paths
            return tf.strings.regex_replace(
                tensor, f"^({re.escape(root)})?/", f"{root}/", replace_global=False
            )
        if type(self._local) is Paths:
            return paths
        placed = tf.numpy_function(partial(self._array, use), [tensor], tf.string)
        return tf.ensure_shape(placed, tensor.shape)

    def _array(self, use: Use, paths: Any) -> Any:
        numpy = sys.modules["numpy"]
        old = numpy.asarray(paths, object)
        return numpy.array([self._place(use, path) for path in old.flat], object).reshape(old.shape)

    @contextlib.contextmanager
    def _directly(self) -> Iterator[None]:
        was, self._thread.is_direct = getattr(self._thread, "is_direct", False), True
        try:
            yield
        finally:
            self._thread.is_direct = was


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
