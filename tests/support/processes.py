"""Processes that must not be left behind."""

import contextlib
import time

import psutil

# For a script: `child` ends only if it is killed.
STUBBORN_CHILD = """
import subprocess
child = subprocess.Popen("trap '' INT TERM; echo; exec sleep 9999", shell=True, stdout=-1, stderr=-3)
child.stdout.readline()
"""
_PATIENCE = 60


def _lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(pids):
    deadline = time.monotonic() + _PATIENCE
    while (left := list(filter(_lives, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in left:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(pid).kill()
    assert not left
