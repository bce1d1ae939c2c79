"""Put this process into a sandbox: an overlay where the system allows one, and otherwise a mirror."""

import atexit
import errno
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tfspeed.experiment import remembered
from tfspeed.messages import say
from tfspeed.session.execute import Program
from tfspeed.session.sandbox import kept_files, mirror_entry, overlay
from tfspeed.session.sandbox.kept_files import KeptFolder
from tfspeed.session.sandbox.outside import OutsideProcess
from tfspeed.session.sandbox.tensorflow_files import TensorFlowFiles

_WRITE_ERRORS = (errno.EACCES, errno.EBUSY, errno.EOVERFLOW, errno.EROFS, errno.EXDEV)


@dataclass(frozen=True)
class Sandbox:
    outside: OutsideProcess
    changes: dict[str, str]  # for each folder, the one in which its changed files lie
    kept: tuple[KeptFolder, ...]

    def keep(self) -> None:
        """Bring downloads and tfspeed's own files to the real disk. Call it only when they are complete."""
        self.outside.call(kept_files.bring_out, self.kept, self.changes)


def enter(program: Program, outputs: Iterable[KeptFolder] = ()) -> Sandbox:
    """Put this process into a sandbox for good. It must not have threads yet."""
    if sys.platform == "win32":
        say("this command cannot protect your files on Windows; run it under WSL")
        raise SystemExit(1)
    kept = (
        *kept_files.downloads(),
        *(KeptFolder.of(sysconfig.get_path(name), "**/__pycache__") for name in ("stdlib", "purelib")),
        KeptFolder.of(remembered.folder(), replaces=True),
        *outputs,
    )
    scratch = os.path.realpath(tempfile.mkdtemp(prefix="tfspeed-", dir=_roomiest_folder()))
    outside = OutsideProcess(scratch)
    words = (program.target, *program.arguments)
    changes = None if os.environ.get("TFSPEED_OVERLAY") == "0" else overlay.enter(scratch, words)
    if changes is None:
        changes = {"/": mirror_entry.enter(scratch)}
        advice = "on this system, only Python and TensorFlow can write to that copy"
    else:
        TensorFlowFiles(None, scratch).install()
        advice = "if that is why it failed, set TFSPEED_OVERLAY=0"
    atexit.register(_explain_write_error, advice)
    return Sandbox(outside, changes, kept)


def _explain_write_error(advice: str) -> None:
    """Give the advice if the script may have ended at a write that the sandbox could not take."""
    error = getattr(sys, "last_value", None)
    is_of_a_write = any(os.strerror(number) in str(error) for number in _WRITE_ERRORS)
    if is_of_a_write or isinstance(error, subprocess.CalledProcessError):
        say(f"the script ran on a throwaway copy of your files; {advice}")


def _roomiest_folder() -> str:
    """Return the temporary folder with the most free space, since /tmp is often small and in memory."""
    if sys.platform == "darwin" and tempfile.gettempdir().startswith("/var/folders/"):
        return "/tmp"  # which is on the same disk, and short enough for a socket's path
    folders = [Path(tempfile.gettempdir())]
    if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        folders.append(Path("/var/tmp"))
    return str(max(folders, key=lambda folder: shutil.disk_usage(folder).free >> 30))
