"""The mirror's policy for Python's file functions, and for libraries that open files in native code."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from tfspeed.files import table
from tfspeed.files.intercept import FileCall, Handlers, audit, intercept, is_path
from tfspeed.internals.patches import Undo
from tfspeed.session.sandbox.mirror import Mirror, real
from tfspeed.session.sandbox.tensorflow_files import is_remote

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


class PythonFiles:
    """Sends the paths of each call to the mirror. Those are absolute, so the system ignores a `dir_fd`."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._folders: dict[int, tuple[str, os.stat_result]] = {}  # that have been opened, by descriptor

    def install(self) -> Undo:
        handlers: Handlers = {
            "access": self._access,
            "open": self._open,
            "open-descriptor": self._open_descriptor,
            "connect": self._connect,
            "spawn": self._spawn,
            "inspect": self._inspect,
            "resolve": self._resolve,
            "list": self._scan,
            "chdir": self._change_folder,
            "edit": self._edit,
            "mkdir": partial(self._redirect, self._new),
            "mknod": partial(self._redirect, self._new),
            "link": self._link,
            "symlink": self._symlink,
            "move": partial(self._redirect, self._mirror.entry),
            "remove": partial(self._redirect, self._mirror.entry),
        }
        undo = contextlib.ExitStack()
        undo.callback(intercept(table.PYTHON + table.LIBRARIES, handlers, everywhere=True))
        undo.callback(audit(["open"], self._guard_raw_open))
        return undo.close

    def _redirect(self, locate: Callable[[str], str], call: FileCall) -> Any:
        """Make the call with each of its paths where `locate` puts it."""
        with _errors_naming(*(paths := call.paths)):
            return call.proceed(*map(_like, paths, map(locate, self._names(call))))

    def _inspect(self, call: FileCall) -> Any:
        if not is_path(call.paths[0]):
            return call.proceed()
        follows = call.kwargs.get("follow_symlinks", call.function.name not in ("lstat", "readlink"))
        return self._redirect(partial(self._mirror.locate, follows=follows), call)

    def _resolve(self, call: FileCall) -> Any:
        path = self._inspect(call)
        return _like(path, self._mirror.to_script(os.fsdecode(path)))

    def _edit(self, call: FileCall) -> Any:
        if not is_path(path := call.paths[0]):
            # What is open only for reading may be the real file.
            return call.proceed() if fcntl.fcntl(path, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR) else None
        follows = call.kwargs.get("follow_symlinks", not call.function.name.startswith("l"))
        return self._redirect(partial(self._mirror.to_write, follows=follows), call)

    def _link(self, call: FileCall) -> None:
        with _errors_naming(*call.paths):
            source, target = self._names(call)
            source, target = self._mirror.locate(source), self._new(target)
            is_real = not self._mirror.holds(source) and stat.S_ISREG(real.stat(source).st_mode)
            (real.symlink if is_real else call.original)(source, target)

    def _symlink(self, call: FileCall) -> None:
        with _errors_naming(*call.paths):
            call.proceed(self._mirror.to_match(os.fsdecode(call.paths[0])), self._new(self._names(call)[1]))

    def _change_folder(self, call: FileCall) -> None:
        with _errors_naming(path := call.paths[0]):
            real.chdir(self._mirror.to_fill(os.fsdecode(path) if is_path(path) else self._folder(path), 1))

    def _scan(self, call: FileCall) -> Any:
        path: Any = "." if call.paths[0] is None else call.paths[0]
        name = os.fsdecode(path) if is_path(path) else self._folder(path)
        whole = os.path.join(os.getcwd(), name) if name and not name.startswith("/") else name
        with _errors_naming(path):
            entries = call.original(_like(path, self._mirror.locate(name)))
        return _Listing(entries, os.fspath(path) if is_path(path) else "", whole)

    def _open_descriptor(self, call: FileCall) -> int:
        [name], flags = self._names(call), call.argument(1, "flags")
        follows = not flags & os.O_NOFOLLOW
        with _errors_naming(*call.paths):
            if flags & os.O_CREAT and flags & os.O_EXCL:
                place = self._new(name)
            elif flags & _WRITING:
                place = self._mirror.to_write(name, not flags & os.O_TRUNC, follows)
            else:
                place = self._mirror.locate(name, follows)
            descriptor = call.proceed(place)
        if stat.S_ISDIR((found := os.fstat(descriptor)).st_mode):
            whole = name if name.startswith("/") else os.path.join(os.getcwd(), name)
            self._folders[descriptor] = whole, found
        return descriptor

    def _open(self, call: FileCall) -> Any:
        # By way of `os.open`, so that the file keeps the name that the script gave.
        if len(call.args) < 8 and call.kwargs.get("opener") is None:
            call.kwargs["opener"] = partial(os.open, mode=0o666)
        return call.proceed()

    def _access(self, call: FileCall) -> Any:
        if not is_path(path := call.paths[0]) or is_remote(name := os.fsdecode(path)):
            return call.proceed()
        truncates = "open" in call.function.uses and call.mode == "w"
        place = self._mirror.to_write(name, not truncates) if call.writes else self._mirror.to_read(name)
        return call.proceed(place)

    def _connect(self, call: FileCall) -> Any:
        name = os.fsdecode(call.paths[0])
        uri = urlsplit(name) if call.argument(7, "uri") and name.startswith("file:") else None
        path = name if uri is None else unquote(uri.path)
        if path in ("", ":memory:") or (uri and "mode=memory" in uri.query):
            return call.proceed()
        # Even a reader may roll a journal back.
        for ending in ("-journal", "-wal", "-shm"):
            self._mirror.to_write(os.path.realpath(path) + ending)
        place = self._mirror.to_write(path)
        return call.proceed(place if uri is None else f"file:{quote(place)}?{uri.query}")

    def _spawn(self, call: FileCall) -> None:
        """Give another program the mirror's names for its working folder and its absolute paths."""
        words, folder = call.paths
        if folder is not None:
            folder = self._mirror.to_fill(os.fsdecode(folder), 1)
        if isinstance(words, list | tuple) and not call.kwargs.get("shell"):
            words = [*words[:1], *map(self._as_argument, words[1:])]
        call.proceed(words, folder)
        call.args[0].args = call.paths[0]

    def _guard_raw_open(self, _: str, arguments: tuple[Any, ...]) -> None:
        """Catch a write that skips `open`, as `io.FileIO` does. Only a relative path is in the mirror."""
        if not arguments[2] & _WRITING or not is_path(arguments[0]):
            return
        if (name := os.fsdecode(arguments[0])).startswith(self._mirror.scratch):
            return
        if self._mirror.to_write(name) != name and name.startswith("/"):
            raise PermissionError(errno.EACCES, "tfspeed cannot keep this write from the real file", name)

    def _as_argument(self, word: Any) -> Any:
        if not is_path(word) or not (name := os.fsdecode(word)).startswith("/"):
            return word
        if os.path.isdir(name) or (not os.path.exists(name) and os.path.dirname(name) != "/"):
            return self._mirror.to_fill(name, 1) if os.path.isdir(os.path.dirname(name)) else word
        return self._mirror.to_read(name) if os.path.exists(name) else word

    def _new(self, name: str) -> str:
        # This is asked first, so that making what exists unfolds nothing.
        if os.path.lexists(name):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), name)
        return self._mirror.entry(name)

    def _names(self, call: FileCall) -> list[str]:
        """Return the call's paths as text, with the folders that their descriptors stand for."""
        return [
            name if folder is None or name.startswith("/") else os.path.join(self._folder(folder), name)
            for name, folder in zip(map(os.fsdecode, call.paths), call.dir_fds, strict=True)
        ]

    def _folder(self, descriptor: int) -> str:
        name, opened = self._folders.get(descriptor, ("", None))
        if not stat.S_ISDIR((found := os.fstat(descriptor)).st_mode):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), descriptor)
        if opened is not None and os.path.samestat(opened, found):
            return name
        return real.readlink(f"/proc/self/fd/{descriptor}")


class _Listing:
    """Stands in for `os.scandir`'s iterator. It shows the script's paths, and hides the mirror's links."""

    def __init__(self, entries: Any, given: Any, whole: str) -> None:
        self._entries, self._given, self._whole = entries, given, whole
        self.close = entries.close

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> "_Entry":
        entry = next(self._entries)
        whole = os.path.join(self._whole, os.fsdecode(entry.name))
        return _Entry(entry, os.path.join(self._given, entry.name), whole)

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Entry:
    def __init__(self, entry: os.DirEntry[Any], path: Any, whole: str) -> None:
        self.name, self.path, self._entry, self._whole = entry.name, path, entry, whole

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._whole).st_ino

    def is_symlink(self) -> bool:
        return self._entry.is_symlink() and os.path.islink(self._whole)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks) if self._entry.is_symlink() else self._entry.is_dir()

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks) if self._entry.is_symlink() else self._entry.is_file()

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: Callable[[int], bool], follows: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follows).st_mode)
        except FileNotFoundError:
            return False


def _like(given: Any, path: str) -> Any:
    """Return the path as bytes if the given one is bytes."""
    return os.fsencode(path) if is_path(given) and isinstance(os.fspath(given), bytes) else path


@contextlib.contextmanager
def _errors_naming(first: Any, second: Any = None) -> Iterator[None]:
    """Put the script's own paths into an OSError of the block."""
    try:
        yield
    except OSError as error:
        error.filename = os.fspath(first) if is_path(first) else first
        if second is not None:
            error.filename2 = os.fspath(second)
        raise
