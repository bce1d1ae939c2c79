"""Send Python's own file functions to the mirror. `shutil`, `pathlib` and imports are built on them."""

import contextlib
import errno
import fcntl
import io
import os
import stat
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tfspeed.internals.patches import patch, patch_everywhere
from tfspeed.session.sandbox.mirror import Mirror, real

Original = Callable[..., Any]
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_READERS = ("stat", "lstat", "access", "listdir", "statvfs", "pathconf", "getxattr", "listxattr")
_EDITORS = ("chmod", "chown", "chflags", "utime", "truncate", "setxattr", "removexattr")
_OTHER_EDITORS = ("lchmod", "lchown", "lchflags", "fchmod", "fchown")


def install(mirror: Mirror, scratch: str) -> None:
    files = _PythonFiles(mirror, scratch)
    of_os: dict[str, Original] = {
        **dict.fromkeys(_READERS, files.read),
        **dict.fromkeys((*_EDITORS, *_OTHER_EDITORS), files.edit),
        **dict.fromkeys(("mkdir", "mkfifo", "mknod"), files.make),
        **dict.fromkeys(("remove", "unlink", "rmdir"), files.remove),
        **dict.fromkeys(("rename", "replace"), files.move),
        **dict.fromkeys(("chdir", "fchdir"), files.change_folder),
        **dict.fromkeys(("getcwd", "getcwdb", "readlink"), files.tell),
        "open": files.open_descriptor,
        "scandir": files.scan,
        "link": files.link,
        "symlink": files.symlink,
    }
    present = {getattr(os, name): stand_in for name, stand_in in of_os.items() if hasattr(os, name)}
    patch_everywhere({**present, io.open: files.open})
    patch(subprocess.Popen, "__init__", files.start)
    sys.addaudithook(files.audit)


class _PythonFiles:
    """Each public method stands in for the functions that `install` names."""

    def __init__(self, mirror: Mirror, scratch: str) -> None:
        self._mirror, self._scratch = mirror, scratch
        self._folders: dict[int, tuple[str, os.stat_result]] = {}  # that have been opened, by descriptor
        self._opening = threading.local()

    def read(self, original: Original, path: Any = None, *args: Any, **kwargs: Any) -> Any:
        if path is None or not _is_path(path):
            return original(path, *args, **kwargs)
        follows = kwargs.get("follow_symlinks", original.__name__ not in ("lstat", "readlink"))
        place = self._mirror.found(self._named(path, kwargs.pop("dir_fd", None)), follows)
        with _errors_naming(path):
            return original(_like(path, place), *args, **kwargs)

    def tell(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        told = self.read(original, *args, **kwargs) if args or kwargs else original()
        return _like(told, self._mirror.shown(os.fsdecode(told)))

    def edit(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_path(path):
            # What is open only for reading may be the real file.
            is_ours = fcntl.fcntl(path, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR)
            return original(path, *args, **kwargs) if is_ours else None
        follows = kwargs.get("follow_symlinks", not original.__name__.startswith("l"))
        with _errors_naming(path):
            place = self._mirror.to_write(self._named(path, kwargs.pop("dir_fd", None)), follows=follows)
            return original(place, *args, **kwargs)

    def make(
        self, original: Original, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any
    ) -> None:
        with _errors_naming(path):
            original(self._new(self._named(path, dir_fd)), *args, **kwargs)

    def remove(self, original: Original, path: Any, *, dir_fd: int | None = None) -> None:
        with _errors_naming(path):
            original(self._mirror.entry(self._named(path, dir_fd)))

    def move(self, original: Original, src: Any, dst: Any, **folders: int | None) -> None:
        with _errors_naming(src, dst):
            source = self._mirror.entry(self._named(src, folders.get("src_dir_fd")))
            original(source, self._mirror.entry(self._named(dst, folders.get("dst_dir_fd"))))

    def link(self, original: Original, src: Any, dst: Any, **options: Any) -> None:
        with _errors_naming(src, dst):
            source = self._mirror.found(self._named(src, options.get("src_dir_fd")))
            target = self._new(self._named(dst, options.get("dst_dir_fd")))
            is_real = not self._mirror.holds(source) and stat.S_ISREG(real.stat(source).st_mode)
            (real.symlink if is_real else original)(source, target)

    def symlink(
        self, original: Original, src: Any, dst: Any, *_: Any, dir_fd: int | None = None, **__: Any
    ) -> None:
        with _errors_naming(src, dst):
            original(self._mirror.to_match(os.fsdecode(src)), self._new(self._named(dst, dir_fd)))

    def change_folder(self, _: Original, path: Any) -> None:
        with _errors_naming(path):
            real.chdir(self._mirror.to_fill(self._named(path) if _is_path(path) else self._folder(path), 1))

    def scan(self, original: Original, path: Any = None) -> Any:
        path = "." if path is None else path
        name = self._named(path) if _is_path(path) else self._folder(path)
        whole = os.path.join(os.getcwd(), name) if name and not name.startswith("/") else name
        with _errors_naming(path):
            entries = original(_like(path, self._mirror.found(name)))
        return _Listing(entries, os.fspath(path) if _is_path(path) else "", whole)

    def open_descriptor(
        self, original: Original, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        name, follows = self._named(path, dir_fd), not flags & os.O_NOFOLLOW
        with _errors_naming(path):
            if flags & os.O_CREAT and flags & os.O_EXCL:
                place = self._new(name)
            elif flags & _WRITING:
                place = self._mirror.to_write(name, not flags & os.O_TRUNC, follows)
            else:
                place = self._mirror.found(name, follows)
            descriptor = original(place, flags, mode)
        if stat.S_ISDIR((found := os.fstat(descriptor)).st_mode):
            self._folders[descriptor] = (
                os.path.join("/" if name.startswith("/") else os.getcwd(), name),
                found,
            )
        return descriptor

    def open(self, original: Original, file: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_path(file):
            return original(file, *args, **kwargs)
        if len(args) < 7 and kwargs.get("opener") is None:
            kwargs["opener"] = partial(self.open_descriptor, real.open, mode=0o666)
        self._opening.name = os.fspath(file)
        try:
            return original(file, *args, **kwargs)
        finally:
            self._opening.name = None

    def start(self, original: Original, process: Any, args: Any, *more: Any, **options: Any) -> None:
        """Another program gets the mirror's folder to work in, and its name for each absolute path."""
        if options.get("cwd") is not None:
            options["cwd"] = self._mirror.to_fill(self._named(options["cwd"]), 1)
        given = args
        if isinstance(args, list | tuple) and not options.get("shell"):
            args = [*args[:1], *map(self._as_argument, args[1:])]
        original(process, args, *more, **options)
        process.args = given

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A file may be opened without `open`, as by `io.FileIO`. Only a relative path is in the mirror."""
        if event != "open" or not arguments[2] & _WRITING or not _is_path(arguments[0]):
            return
        name = os.fsdecode(arguments[0])
        if os.fspath(arguments[0]) == getattr(self._opening, "name", None) or name.startswith(self._scratch):
            return
        if self._mirror.to_write(name) != name and name.startswith("/"):
            raise PermissionError(errno.EACCES, "tfspeed cannot keep this write from the real file", name)

    def _as_argument(self, word: Any) -> Any:
        if not _is_path(word) or not (name := os.fsdecode(word)).startswith("/"):
            return word
        if os.path.isdir(name) or (not os.path.exists(name) and os.path.dirname(name) != "/"):
            return self._mirror.to_fill(name, 1) if os.path.isdir(os.path.dirname(name)) else word
        return self._mirror.to_read(name) if os.path.exists(name) else word

    def _new(self, name: str) -> str:
        """Asked first, so that making what exists unfolds nothing."""
        if os.path.lexists(name):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), name)
        return self._mirror.entry(name)

    def _named(self, path: Any, folder: int | None = None) -> str:
        name = os.fsdecode(path)
        return name if folder is None or name.startswith("/") else os.path.join(self._folder(folder), name)

    def _folder(self, descriptor: int) -> str:
        name, opened = self._folders.get(descriptor, ("", None))
        if not stat.S_ISDIR((found := os.fstat(descriptor)).st_mode):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), descriptor)
        if opened is not None and os.path.samestat(opened, found):
            return name
        return real.readlink(f"/proc/self/fd/{descriptor}")


class _Listing:
    """What `os.scandir` gives, with the script's paths, and without the mirror's links."""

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


def _is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _like(given: Any, path: str) -> Any:
    return os.fsencode(path) if _is_path(given) and isinstance(os.fspath(given), bytes) else path


@contextlib.contextmanager
def _errors_naming(first: Any, second: Any = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = os.fspath(first) if _is_path(first) else first
        if second is not None:
            error.filename2 = os.fspath(second)
        raise
