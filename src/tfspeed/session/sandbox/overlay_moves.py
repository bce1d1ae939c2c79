"""Let a script move and remove what an overlay's own mounts would not.

Overlayfs without privileges cannot rename a folder that lies on the real disk. Nothing can be renamed or
linked from one overlay to another, and an overlay's mount point cannot be removed.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from tfspeed.internals.patches import patch_everywhere
from tfspeed.session.sandbox import linux


def install(added: set[str]) -> None:
    """`added` are the mount points that the real disk lacks."""
    patch_everywhere(
        {
            **dict.fromkeys((os.rename, os.replace), partial(_move, added)),
            **dict.fromkeys((os.rmdir, os.remove, os.unlink), partial(_remove, added)),
            os.link: _link,
        }
    )


def _remove(added: set[str], original: Callable[..., None], path: Any, *, dir_fd: int | None = None) -> None:
    try:
        return original(path, dir_fd=dir_fd)
    except OSError as error:
        if error.errno != errno.EBUSY or (point := _located(path, dir_fd)) not in added:
            raise
    if os.path.isdir(point) and os.listdir(point):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
    linux.unmount(point)
    added.discard(point)
    original(point)


def _move(added: set[str], original: Callable[..., None], src: Any, dst: Any, **folders: int | None) -> None:
    try:
        return original(src, dst, **folders)
    except OSError as error:
        source, target = _located(src, folders.get("src_dir_fd")), _located(dst, folders.get("dst_dir_fd"))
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
        original(copy, target)
    os.remove(source)


def _link(original: Callable[..., None], src: Any, dst: Any, **options: Any) -> None:
    try:
        original(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.copy2(_located(src, options.get("src_dir_fd")), _located(dst, options.get("dst_dir_fd")))


def _located(path: Any, folder: int | None) -> str:
    start = "." if folder is None else f"/proc/self/fd/{folder}"
    parent, name = os.path.split(os.path.join(start, os.fsdecode(path)).rstrip("/"))
    return os.path.join(os.path.realpath(parent or "/"), name)
