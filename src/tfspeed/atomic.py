"""Write a file so that a failure or a kill leaves the old one whole, and only its content changes."""

import contextlib
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

_ACCESS_LIST = "system.posix_acl_access"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], like: str | os.PathLike[str] | None = None) -> Iterator[Path]:
    """Yield a temporary file, whose content becomes that of `path` if the block ends without an error.

    The new file has the owner and permissions of the old one, or of `like`. A link is followed. A pipe, a
    device or a standard stream is written to, and not replaced.
    """
    if is_stream(path):
        with tempfile.TemporaryDirectory(prefix="tfspeed-") as folder:
            yield (partial := Path(folder, "content"))
            with partial.open("rb") as content, open(path, "ab") as stream:
                shutil.copyfileobj(content, stream)
        return
    target = Path(os.path.realpath(path))
    partial, template = target.with_name(f".tfspeed-{uuid.uuid4().hex[:12]}.partial"), Path(like or target)
    try:
        if template.is_file():
            partial.touch(0o600, exist_ok=False)
        yield partial
        with contextlib.suppress(FileNotFoundError):
            _copy_access(template, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def replace_text(path: str | os.PathLike[str], text: str) -> None:
    """Make `text`, in UTF-8, the whole content of the file in one step."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a pipe, a device, or the file that this process prints to."""
    try:
        found = os.stat(path)
    except OSError:
        return False
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(found, os.fstat(descriptor)):
                return True
    return not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode))


def _copy_access(template: Path, file: Path) -> None:
    wanted = template.stat()
    mode = wanted.st_mode & 0o777
    # Only root may give a file away, but anybody may choose among their own groups.
    for owner, group in ((wanted.st_uid, -1), (-1, wanted.st_gid)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(file, owner, group)
    same_group = file.stat().st_gid == wanted.st_gid
    if not same_group:
        mode &= ~0o070 | (mode & 0o007) << 3  # Another group gets no more than everybody had.
    if hasattr(os, "setxattr"):
        with contextlib.suppress(OSError):
            os.removexattr(file, _ACCESS_LIST)  # which a new file inherits from its folder
        with contextlib.suppress(OSError):
            if same_group:
                os.setxattr(file, _ACCESS_LIST, os.getxattr(template, _ACCESS_LIST))
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        file.chmod(mode)
