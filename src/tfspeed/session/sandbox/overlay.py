"""Give this process and its children a root in which the kernel lays an overlay over every writable disk."""

import contextlib
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tfspeed.session.sandbox import linux, overlay_moves, write_targets

# A folder that is rebuilt entry by entry may have this many, and its files are copied up to these sizes.
_MOST_ENTRIES, _MOST_BYTES_EACH, _MOST_BYTES = 5000, 64 << 20, 512 << 20
_SHARED_MEMORY = "/dev/shm"


def enter(scratch: str, words: Sequence[str]) -> dict[str, str] | None:
    """Enter an overlay, and return for each folder the one in which its changed files will lie.

    Return None where the system allows no overlay. `words` are the script and its arguments.
    """
    # Other threads would stay outside.
    if sys.platform != "linux" or not os.path.isdir("/proc/self") or len(os.listdir("/proc/self/task")) > 1:
        return None
    targets = write_targets.guess(words)
    if not _succeeds_in_a_child(scratch, targets):
        return None
    root = _enter_new_root(scratch, targets)
    overlay_moves.install(root.added)
    return root.changes


def _succeeds_in_a_child(scratch: str, targets: write_targets.WriteTargets) -> bool:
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


def _enter_new_root(scratch: str, targets: write_targets.WriteTargets) -> "_Root":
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
    root = _Root(scratch, targets, privileged)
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

    def __init__(self, scratch: str, targets: write_targets.WriteTargets, privileged: bool) -> None:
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
        for place in (
            path,
            os.path.dirname(self._scratch),
            *(() if self._privileged else self._targets.folders),
        ):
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
