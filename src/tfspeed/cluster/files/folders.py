"""Tell whether two workers mean the same folder, without writing to it. Imports no TensorFlow."""

import functools
import os
import socket
from pathlib import Path
from typing import NamedTuple

import psutil

# No other host has these mounted, unless over a network, where they have another type.
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "tmpfs", "apfs", "hfs")
# Each client of these makes up its own inode numbers.
_RENUMBERING = ("fuse", "cifs", "smb")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class FolderIdentity(NamedTuple):
    """Identifies a folder as one worker sees it."""

    kernel: str
    kind: str  # of file system
    device: int
    inode: int

    def is_same_as(self, other: "FolderIdentity") -> bool:
        if self.kind in _LOCAL and other.kind in _LOCAL:
            return self == other
        return self.inode == other.inode or all(each.kind.startswith(_RENUMBERING) for each in (self, other))

    def is_hidden_from(self, kernel: str) -> bool:
        return self.kind in _LOCAL and self.kernel != kernel


_kinds: dict[int, str] = {}  # by device


def folder_at(path: str) -> FolderIdentity | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    if found.st_dev not in _kinds:
        mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
        real = Path(path).resolve()
        _kinds[found.st_dev] = next((mounts[each] for each in (real, *real.parents) if each in mounts), "")
    return FolderIdentity(kernel(), _kinds[found.st_dev], found.st_dev, found.st_ino)


@functools.cache
def kernel() -> str:
    """Name this host in a way that its containers share."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()


def full_name(path: str | bytes | os.PathLike[str]) -> str:
    """Return a URL as it is, and any other path from the root and without links before its last part."""
    if "://" in (name := os.fsdecode(path)):
        return name
    parent, last = os.path.split(name.rstrip("/") or name)
    return os.path.normpath(os.path.join(os.path.realpath(parent), last))
