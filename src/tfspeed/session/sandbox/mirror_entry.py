"""Where there is no overlay, send this process and its children to a mirror of the disk."""

import contextlib
import multiprocessing.util
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from tfspeed.session.sandbox import linux
from tfspeed.session.sandbox.kept_files import KeptFolder, bring_out
from tfspeed.session.sandbox.mirror import Mirror
from tfspeed.session.sandbox.python_files import PythonFiles
from tfspeed.session.sandbox.tensorflow_files import TensorFlowFiles

# A child that runs Python imports this as it starts, and then the module whose place it has taken.
_SITECUSTOMIZE = """\
import os, sys
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
try:
    from tfspeed.session.sandbox.mirror_entry import join
except ImportError:
    pass
else:
    join({scratch!r})
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = ours
"""
_NO_FILES = ("/dev", "/proc", "/sys", "/dev/stdout", "/dev/stderr")


def enter(scratch: str) -> str:
    """Make a mirror in `scratch`, move this process into it, and return the folder that mirrors the root."""
    mirror = Mirror(scratch)
    mirror.create()
    Path(startup := f"{scratch}/startup").mkdir()
    Path(startup, "sitecustomize.py").write_text(_SITECUSTOMIZE.format(scratch=scratch), encoding="utf-8")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (startup, os.environ.get("PYTHONPATH"))))
    # From here on, native code and other programs find their relative and temporary paths in the mirror.
    os.chdir(mirror.to_fill(".", 1))
    temporary = mirror.to_fill(tempfile.gettempdir(), 1)
    # multiprocessing makes sockets in a folder that it picks once, and their paths must be short.
    tempfile.tempdir = scratch
    multiprocessing.util.get_temp_dir()
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            kernels = os.environ.get("CUDA_CACHE_PATH") or os.path.expanduser("~/.nv")
            linux.write_only_within((scratch, kernels, *_NO_FILES))
    join(scratch)
    return mirror.view


@contextlib.contextmanager
def for_a_while(kept: Iterable[KeptFolder]) -> Iterator[None]:
    """Send this process's writes to a mirror, and throw that away after the block, all but what is `kept`.

    A process that goes on cannot enter an overlay or take Landlock's rules, since neither can be left.
    """
    here, kept = os.getcwd(), tuple(kept)
    with tempfile.TemporaryDirectory(prefix="tfspeed-", ignore_cleanup_errors=True) as name:
        (mirror := Mirror(os.path.realpath(name))).create()
        with contextlib.ExitStack() as undo:
            undo.callback(os.chdir, here)
            os.chdir(mirror.to_fill(".", 1))
            undo.callback(PythonFiles(mirror).install())
            undo.callback(TensorFlowFiles(mirror, f"{mirror.view}/.tfspeed").install())
            yield
        bring_out(kept, {"/": mirror.view})


def join(scratch: str) -> None:
    """Send this process's file functions to the mirror that lies in `scratch`."""
    PythonFiles(mirror := Mirror(scratch)).install()
    # Copies of remote files lie in the view, where graphs look for every absolute path.
    TensorFlowFiles(mirror, f"{mirror.view}/.tfspeed").install()
