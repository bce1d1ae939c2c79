"""Give this process and its children a root in which the kernel lays an overlay over every writable disk."""

import collections
import contextlib
import errno
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tfspeed.files import table
from tfspeed.files.intercept import FileCall, Handlers, intercept
from tfspeed.session.sandbox import linux

_MOST_ENTRIES_SEEN, _MOST_BYTES_SEARCHED = 2000, 1 << 18
_PATH_IN_TEXT = re.compile(r"""(?<![\w./}])(?:~|\.\.)?/[^\s"'{},:;()\0]+""")
# A folder that is rebuilt entry by entry may have this many, and its files are copied up to these sizes.
_MOST_ENTRIES, _MOST_BYTES_EACH, _MOST_BYTES = 5000, 64 << 20, 512 << 20
_SHARED_MEMORY = "/dev/shm"
_EVERY_USER = ["0", "0", str(2**32 - 1)]  # the map of users outside any user namespace


@dataclass(frozen=True)
class WriteTargets:
    """Says where a script may write, and what an overlay without privileges cannot copy there.

    A user namespace knows one user and one group. Overlayfs refuses to copy a file or a folder of any other.
    """

    named: frozenset[str]  # by the command, or in the files that it names
    folders: frozenset[str]  # that an overlay must have from its start, in order to write in them
    has_foreign_files: bool  # that the script may well write to


def enter(scratch: str, words: Sequence[str]) -> dict[str, str] | None:
    """Enter an overlay, and return for each folder the one in which its changed files will lie.

    Return None where the system allows no overlay. `words` are the script and its arguments.
    """
    # Other threads would stay outside.
    if sys.platform != "linux" or not os.path.isdir("/proc/self") or len(os.listdir("/proc/self/task")) > 1:
        return None
    targets = guess_targets(words)
    if not _succeeds_in_a_child(scratch, targets):
        return None
    root = _enter_new_root(scratch, targets)
    _retry_failed_moves(root.added)
    return root.changes


def _succeeds_in_a_child(scratch: str, targets: WriteTargets) -> bool:
    """Try it in a child, since a system may refuse to use a namespace that no process can leave."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            _enter_new_root(scratch, targets)
            os.write(writer, b"!")
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as answer:
        succeeded = bool(answer.read())
    with contextlib.suppress(ChildProcessError):  # if SIGCHLD is ignored
        os.waitpid(child, 0)
    return succeeded


def _enter_new_root(scratch: str, targets: WriteTargets) -> "_Root":
    here, user, group = os.getcwd(), os.geteuid(), os.getegid()
    try:
        linux.unshare(linux.NEW_MOUNTS)
        privileged = True
    except PermissionError:
        if targets.has_foreign_files:
            raise
        linux.unshare(linux.NEW_USERS | linux.NEW_MOUNTS)
        privileged = False
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    linux.make_mounts_private()
    # The root of a user namespace, as in a rootless container, may mount but not set trusted attributes.
    users = Path("/proc/self/uid_map")
    is_hosts_root = privileged and (not users.exists() or users.read_text().split() == _EVERY_USER)
    root = _Root(scratch, targets, is_hosts_root)
    root.cover("/")
    for path in {*_sockets(), *targets.named}:
        root.expose_socket(path)
    os.chroot(root.path)
    os.chdir(here)
    if not privileged:
        linux.drop_capabilities_but_mounting()
    return root


class _Root:
    """Builds the new root, one mount at a time."""

    def __init__(self, scratch: str, targets: WriteTargets, privileged: bool) -> None:
        self._scratch, self._targets, self._privileged = scratch, targets, privileged
        self.path = self._new_folder()
        self.changes: dict[str, str] = {}
        self.added: set[str] = set()  # the mount points that the real root lacks
        self._bytes_left = _MOST_BYTES
        for point, kind in _mounts().items():
            if kind == "autofs" and not point.startswith("/proc/"):
                with contextlib.suppress(OSError):
                    os.listdir(point)  # which mounts it, so that it can be covered
        self._mounts = _mounts()

    def cover(self, path: str) -> None:
        """Mount something at the new root's `path` that shows the real one, and cannot change it."""
        target, inner = self.path + path, self._mounts_within(path)
        if self._holds_no_files(path) or os.statvfs(path).f_flag & os.ST_RDONLY:
            linux.bind(path, target)
        elif not os.path.isdir(path):
            self._cover_file(path)
        elif not self._try_overlay(path):
            # Without privileges, the kernel refuses to overlay a folder that has mounts within it.
            if inner and os.access(path, os.R_OK) and len(names := os.listdir(path)) <= _MOST_ENTRIES:
                self._rebuild(path, names)
                return
            if any(Path(place).is_relative_to(path) for place in self._targets.named):
                raise OSError(f"{path} cannot be overlaid")
            linux.bind(path, target, read_only=True)
        for point in inner:
            self.cover(point)

    def expose_socket(self, path: str) -> None:
        """Mount a real socket or named pipe, which through an overlay would have nobody at its other end."""
        with contextlib.suppress(OSError):
            if stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                linux.bind(path, self.path + os.path.realpath(path))

    def _holds_no_files(self, path: str) -> bool:
        kind, top = self._mounts.get(path), Path(path).parts[1:2]
        if path == _SHARED_MEMORY:
            # NVIDIA's Multi-Process Service shares memory with its clients there.
            return os.path.exists(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
        is_system = top in (("dev",), ("proc",), ("sys",)) and not path.startswith(_SHARED_MEMORY)
        return is_system or kind == "autofs" or (top == ("run",) and kind in ("tmpfs", "nsfs"))

    def _mounts_within(self, path: str) -> list[str]:
        """Return the outermost mount points below a path that can be reached."""
        if path in ("/proc", "/sys"):
            return []
        start = path.rstrip("/") + "/"
        within = {point for point in self._mounts if point.startswith(start) and point != path}
        outermost = (point for point in within if within.isdisjoint(map(str, Path(point).parents)))
        return sorted(filter(os.path.exists, outermost))

    def _try_overlay(self, path: str) -> bool:
        folder = self._new_folder()
        if path == _SHARED_MEMORY:
            linux.mount("tmpfs", folder)
        os.mkdir(upper := f"{folder}/upper")
        os.mkdir(work := f"{folder}/work")
        needed = () if self._privileged else self._targets.folders
        for place in (path, os.path.dirname(self._scratch), *needed):
            if Path(place).is_relative_to(path):
                within = Path(place).relative_to(path)
                for part in (*reversed(within.parents), within):
                    self._make_like(Path(path, part), Path(upper, part))
        if Path(path) in Path(self._scratch).parents:
            # This device is how overlayfs marks a removal. The script could not list or clear the folder.
            os.mknod(Path(upper, Path(self._scratch).relative_to(path)), stat.S_IFCHR)
        lower, changed, work = (re.sub(r"[\\,:]", r"\\\g<0>", name) for name in (path, upper, work))
        # With `volatile`, nothing is flushed to disk.
        for more in ("redirect_dir=on,volatile", "volatile") if self._privileged else ("userxattr,volatile",):
            with contextlib.suppress(OSError):
                options = f"lowerdir={lower},upperdir={changed},workdir={work},{more}"
                linux.mount("overlay", self.path + path, options)
                self.changes[path] = upper
                return True
        return False

    def _rebuild(self, path: str, names: list[str]) -> None:
        self.changes[path] = folder = self._new_folder()
        self._make_like(Path(path), Path(folder))
        linux.bind(folder, self.path + path)
        for entry in (os.path.join(path, name) for name in names):
            target = self.path + entry
            if entry == self._scratch:
                continue
            if os.path.islink(entry):
                os.symlink(os.readlink(entry), target)
            elif os.path.isfile(entry) and entry not in self._mounts and self._try_copy(entry, target):
                continue
            elif os.path.exists(entry):
                (Path.mkdir if os.path.isdir(entry) else Path.touch)(Path(target))
                self.cover(entry)
                if entry not in self._mounts:
                    self.added.add(entry)

    def _cover_file(self, path: str) -> None:
        copy = os.path.join(self._new_folder(), "file")
        if os.path.isfile(path) and self._try_copy(path, copy):
            linux.bind(copy, self.path + path)
        else:
            linux.bind(path, self.path + path, read_only=True)

    def _try_copy(self, file: str, copy: str) -> bool:
        size = os.path.getsize(file)
        if not os.access(file, os.R_OK | os.W_OK) or size > min(_MOST_BYTES_EACH, self._bytes_left):
            return False
        self._bytes_left -= size
        shutil.copy2(file, copy)
        return True

    def _make_like(self, real: Path, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        found = real.stat()
        folder.chmod(stat.S_IMODE(found.st_mode) | stat.S_IRWXU)
        with contextlib.suppress(OSError):
            os.chown(folder, found.st_uid, found.st_gid)

    def _new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self._scratch)


def _mounts() -> dict[str, str]:
    """Return the kind of file system at each mount point."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), fields[4])
        found[os.fsdecode(point)] = os.fsdecode(fields[fields.index(b"-") + 1])
    return found


def _sockets() -> Iterator[str]:
    with contextlib.suppress(OSError):
        yield from map(os.fsdecode, re.findall(rb"\d (/.*)", Path("/proc/net/unix").read_bytes()))


def guess_targets(words: Sequence[str]) -> WriteTargets:
    """Guess the targets from `words`, which are the script and its arguments."""
    here = os.getcwd()
    given = [part for word in words for part in (word, *re.split("[=,@]", word)) if part]
    texts = (path for word in given for path in _paths_in(word))
    named = set(map(_nearest, (here, os.path.dirname(os.path.realpath(words[0])), *given, *texts)))
    usual = ("~", tempfile.gettempdir(), *(value for value in os.environ.values() if value.startswith("/")))
    folders, has_foreign_files = named | set(map(_nearest, usual)), False
    for top in named - {"/"}:
        for path, found in _some_within(top):
            if (found.st_uid, found.st_gid) == (os.geteuid(), os.getegid()):
                continue
            if stat.S_ISDIR(found.st_mode):
                folders.add(path)
            elif stat.S_ISREG(found.st_mode) and os.access(path, os.W_OK):
                has_foreign_files |= found.st_uid == os.geteuid() or top == here
    return WriteTargets(frozenset(named), frozenset(filter(os.path.isdir, folders)), has_foreign_files)


def _paths_in(file: str) -> list[str]:
    with contextlib.suppress(OSError, UnicodeError):
        if os.path.isfile(file) and os.path.getsize(file) < _MOST_BYTES_SEARCHED:
            with open(file, encoding="utf-8") as text:
                return _PATH_IN_TEXT.findall(text.read())[:100]
    return []


def _nearest(path: str) -> str:
    """Return the path, or its nearest ancestor that exists. A file stands for its folder."""
    path = os.path.realpath(os.path.expanduser(path))
    while os.path.isfile(path) or not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def _some_within(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the shallowest entries of a tree, and of a large folder only the first ones."""
    waiting, left = collections.deque([top]), _MOST_ENTRIES_SEEN
    while waiting and left > 0:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for _, entry in zip(range(_MOST_ENTRIES_SEEN // 10), entries, strict=False):
                left -= 1
                yield entry.path, entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    waiting.append(entry.path)


def _retry_failed_moves(added: set[str]) -> None:
    """Retry failed moves, removals and links. `added` are the mount points that the real disk lacks.

    Overlayfs without privileges cannot rename a folder that lies on the real disk. Nothing can be renamed or
    linked from one overlay to another, and an overlay's mount point cannot be removed.
    """
    handlers: Handlers = {"move": partial(_move, added), "remove": partial(_remove, added), "link": _link}
    intercept(table.PYTHON, handlers, everywhere=True)


def _remove(added: set[str], call: FileCall) -> None:
    try:
        return call.proceed()
    except OSError as error:
        if error.errno != errno.EBUSY or (point := _absolute_paths(call)[0]) not in added:
            raise
    if os.path.isdir(point) and os.listdir(point):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), call.paths[0])
    linux.unmount(point)
    added.discard(point)
    call.proceed(point)


def _move(added: set[str], call: FileCall) -> None:
    try:
        return call.proceed()
    except OSError as error:
        source, target = _absolute_paths(call)
        if error.errno != errno.EXDEV and (error.errno != errno.EBUSY or added.isdisjoint((source, target))):
            raise
    if os.path.isdir(source) and not os.path.islink(source):
        if os.path.lexists(target):
            os.rmdir(target)
        shutil.copytree(source, target, symlinks=True)
        shutil.rmtree(source)
        return
    with tempfile.TemporaryDirectory(dir=os.path.dirname(target)) as folder:
        copy = shutil.copy2(source, os.path.join(folder, "file"), follow_symlinks=False)
        if target in added:
            os.remove(target)
        call.proceed(copy, target)
    os.remove(source)


def _link(call: FileCall) -> None:
    try:
        call.proceed()
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        source, target = _absolute_paths(call)
        shutil.copy2(source, target)


def _absolute_paths(call: FileCall) -> list[str]:
    paths = []
    for path, folder in zip(call.paths, call.dir_fds, strict=True):
        start = "." if folder is None else f"/proc/self/fd/{folder}"
        parent, name = os.path.split(os.path.join(start, os.fsdecode(path)).rstrip("/"))
        paths.append(os.path.join(os.path.realpath(parent or "/"), name))
    return paths
