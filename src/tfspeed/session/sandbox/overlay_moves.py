"""Let a script move and remove what an overlay's own mounts would not.

Overlayfs without privileges cannot rename a folder that lies on the real disk. Nothing can be renamed or
linked from one overlay to another, and an overlay's mount point cannot be removed.
"""

import errno
import os
import shutil
import tempfile
from functools import partial

from tfspeed.files import table
from tfspeed.files.intercept import FileCall, Handlers, intercept
from tfspeed.session.sandbox import linux


def install(added: set[str]) -> None:
    """Retry failed moves, removals and links. `added` are the mount points that the real disk lacks."""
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
