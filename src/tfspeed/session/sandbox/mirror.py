"""A copy-on-write view of the disk, made of symbolic links.

It starts as a folder with a link to each entry of `/`. Before anything in a folder changes, that folder is
*unfolded*: its link becomes a folder of links. Before a file changes, its link becomes a copy. So the real
files are only ever read, all state is on disk for other processes to share, and native code can read the view
as it is. An absolute link of the user's is made to point into the view, which tells it from one of ours.
"""

import contextlib
import errno
import fcntl
import os
import stat
import threading
import uuid
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

# The functions of `os`, as they are before they are intercepted.
real: Any = SimpleNamespace(**vars(os))
_MOST_LINKS = 40
_SYSTEM = ("dev", "proc", "sys")
# No pipeline reads these, so they alone do not call for another op in its graph.
_NOT_DATA = (".log", ".json", ".yaml", ".yml", ".toml", ".keras", ".h5", ".py", ".pyc", ".v2")


class Mirror:
    def __init__(self, scratch: str) -> None:
        self.view = f"{scratch}/view"
        self.scratch, self._lock, self._has_data = scratch, threading.RLock(), False
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def create(self) -> None:
        real.symlink("/", self.view)
        self._unfold(self.view)
        # A script that clears the temporary folder must not come upon the view itself.
        real.unlink(self.to_fill(self.scratch, 0))

    def locate(self, path: str, follows: bool = True) -> str:
        """Return where a path can be read now: in the view, or on the real disk."""
        with self._lock:
            return self._walk(path, follows, unfolds=False)

    def entry(self, path: str) -> str:
        """Return the entry of the view that may be made, moved or removed. A folder is unfolded first."""
        with self._changing():
            place = self._walk(path, follows=False, unfolds=True)
            self._unfold(place.rstrip("/"))
            return place

    def to_write(self, path: str, keeps_content: bool = True, follows: bool = True) -> str:
        """Return the path of a copy that may be opened for writing."""
        with self._changing():
            place = self._walk(path, follows, unfolds=True)
            self._unfold(place.rstrip("/"))
            source = self._source(place)
            if source is not None and stat.S_ISREG(_mode(source, follows=True)):
                self._copy(source, place, keeps_content)
            return place

    def to_read(self, path: str) -> str:
        if not path.startswith("/"):
            return path  # The working folder is in the view.
        place = self.locate(path)
        return path if place == os.path.normpath(path) else place

    def to_fill(self, path: str, depth: int) -> str:
        """Return a path that may get new files `depth` levels down, or beside it if that is 0."""
        with self._changing():
            level = [place := self._walk(path, follows=depth > 0, unfolds=True)]
            for left in reversed(range(depth)):
                level = [each for each in level if self.holds(each) and self._unfold(each.rstrip("/"))]
                level = [f"{folder}/{name}" for folder in level if left for name in real.listdir(folder)]
            return place

    def to_match(self, pattern: str) -> str:
        return self.view + self.to_script(pattern) if pattern.startswith("/") else pattern

    def to_script(self, path: str) -> str:
        """Return the name by which the script knows a path in the view."""
        return (path[len(self.view) :] or "/") if self.holds(path) else path

    def holds(self, path: str) -> bool:
        return path.startswith(self.view) and path[len(self.view) :][:1] in ("", "/")

    def root_for_graphs(self) -> str | None:
        """Return the folder under which a graph must read the absolute paths that it computes, if any."""
        self._has_data = self._has_data or any(self._new_data(self.view))
        return self.view if self._has_data else None

    def _new_data(self, folder: str) -> Iterator[bool]:
        with contextlib.suppress(OSError), real.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink():
                    yield self._source(entry.path) not in (None, self.to_script(entry.path))  # if moved
                elif entry.is_dir():
                    yield from self._new_data(entry.path)
                else:
                    yield entry.stat().st_size > 0 and not entry.name.endswith(_NOT_DATA)

    def _walk(self, path: str, follows: bool, unfolds: bool) -> str:
        """Resolve a path as the kernel would if the view were the root."""
        if not path or (path.startswith(f"{self.scratch}/") and not self.holds(path)):
            return path
        whole = self.to_script(path if path.startswith("/") else f"{real.getcwd()}/{path}")
        waiting, trail, links = _reversed_names(whole), [self.view], 0
        ending = "/" if path.endswith(("/", "/.")) else ""
        while waiting:
            if (name := waiting.pop()) == "..":
                del trail[max(len(trail) - 1, 1) :]
                continue
            if len(trail) == 1 and name in _SYSTEM and waiting[-1:] != ["shm"] and ".." not in waiting:
                return "/".join(["", name, *reversed(waiting)])
            place = f"{trail[-1]}/{name}"
            target = self._link_at(place)
            if target is not None and target.startswith("/") and self.holds(place) and not self.holds(target):
                if not unfolds:
                    place = target
                elif waiting:
                    self._unfold(place)
            elif target is not None and (waiting or follows or ending):
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                del trail[1 if target.startswith("/") else len(trail) :]
                waiting += _reversed_names(self.to_script(target))
                continue
            trail.append(place)
        return trail[-1] + ending

    def _link_at(self, place: str) -> str | None:
        try:
            return real.readlink(place)
        except FileNotFoundError:
            if not (self.holds(place) and self._was_unlisted(source := self.to_script(place))):
                return None
            with contextlib.suppress(OSError):
                real.symlink(self._target_for(source), place)
                return real.readlink(place)
        except OSError:
            pass
        return None

    def _was_unlisted(self, source: str) -> bool:
        """Return whether `listdir` may have missed it: its folder is unreadable, or mounts on demand."""
        parent = os.path.dirname(source)
        try:
            is_mount = real.lstat(source).st_dev != real.stat(parent).st_dev
        except OSError:
            return False
        return (is_mount and stat.S_ISDIR(_mode(source))) or not real.access(parent, os.R_OK)

    def _source(self, place: str) -> str | None:
        """Return the real file, if this is one of the mirror's own links."""
        with contextlib.suppress(OSError):
            target = real.readlink(place)
            if self.holds(place) and target.startswith("/") and not self.holds(target):
                return target
        return None

    def _target_for(self, source: str) -> str:
        try:
            target = real.readlink(source)
        except OSError:
            return source
        return self.view + target if target.startswith("/") else target

    def _unfold(self, place: str) -> bool:
        """Turn a link to a real folder into a folder of links, and return whether it is a folder now."""
        if (source := self._source(place)) is None:
            return stat.S_ISDIR(_mode(place))
        if not stat.S_ISDIR(mode := _mode(source, follows=True)):
            return False
        real.mkdir(folder := self._temporary())
        with contextlib.suppress(PermissionError):
            for name in real.listdir(source):
                real.symlink(self._target_for(os.path.join(source, name)), f"{folder}/{name}")
        real.chmod(folder, stat.S_IMODE(mode) | stat.S_IRWXU)
        real.unlink(place)
        real.rename(folder, place)
        return True

    def _copy(self, source: str, place: str, keeps_content: bool) -> None:
        found, copy = real.stat(source), self._temporary()
        with contextlib.ExitStack() as opened:
            opened.callback(real.close, writer := real.open(copy, os.O_WRONLY | os.O_CREAT, 0o600))
            if keeps_content:
                opened.callback(real.close, reader := real.open(source, os.O_RDONLY))
                while part := real.read(reader, 1 << 20):
                    while part:
                        part = part[real.write(writer, part) :]
        real.chmod(copy, stat.S_IMODE(found.st_mode) | (0o600 if real.access(source, os.W_OK) else 0))
        real.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))
        real.rename(copy, place)

    def _temporary(self) -> str:
        return f"{self.scratch}/{uuid.uuid4().hex}"

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Keep other threads and processes from changing the view during the block."""
        with self._lock:
            descriptor = real.open(f"{self.scratch}/lock", os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                with contextlib.suppress(OSError):  # Some file systems have no locks.
                    fcntl.lockf(descriptor, fcntl.LOCK_EX)
                yield
            finally:
                real.close(descriptor)


def _reversed_names(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _mode(path: str, follows: bool = False) -> int:
    try:
        return real.stat(path, follow_symlinks=follows).st_mode
    except OSError:
        return 0
