"""Run a script in each kind of sandbox, and see that the real files stay."""

import functools
import os
import subprocess
import sys

import pytest

KINDS = ("overlay", "overlay without privileges", "mirror")
# Root is made to do without the right to mount, as any other user must.
_WITHOUT_PRIVILEGES = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]
_LAUNCHER = """
import sys
from tfspeed.session.execute import Program, execute_and_then
from tfspeed.session.sandbox.enter import enter

program = Program(sys.argv[2], tuple(sys.argv[3:]))
sandbox = enter(program)
assert sandbox.changes["/"].endswith("/view") == (sys.argv[1] == "mirror")
execute_and_then(program, lambda: None, sandbox.keep)
"""


@functools.cache
def _succeeds(*command):
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def python_for(kind):
    """The start of a command line. Skips the test where the system lacks this kind."""
    if kind == "mirror":
        return ["env", "TFSPEED_OVERLAY=0", sys.executable]
    start = _WITHOUT_PRIVILEGES if kind != "overlay" and os.getuid() == 0 else []
    if not _succeeds(*start, "unshare", "--mount", *["--map-current-user"] * (kind != "overlay"), "true"):
        pytest.skip(f"no {kind} here")
    return [*start, sys.executable]


def command_for(kind, script, *arguments):
    return [*python_for(kind), "-c", _LAUNCHER, kind, script, *arguments]


def printed(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def state_of(folder):
    def state(path):
        found = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        return found.st_mode, found.st_mtime_ns, found.st_ino, content

    return {str(path.relative_to(folder)): state(path) for path in folder.rglob("*")}
