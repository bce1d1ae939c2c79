"""A child and all that it starts. Not even a parent that is killed outright leaves any of them behind."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

# The variable with a pipe that closes when the parent dies.
_LIFELINE = "TFSPEED_LIFELINE"
_HAS_GROUPS = hasattr(os, "killpg")


class Group:
    """In a session of its own, it gets no Ctrl-C from the terminal and can be stopped as one."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], **streams: Any) -> None:
        """The command must call `die_with_parent`."""
        lifeline, held = os.pipe()
        self._held = os.fdopen(held, "wb")
        try:
            self.leader: subprocess.Popen[bytes] = subprocess.Popen(
                command,
                env={**environment, _LIFELINE: str(lifeline)},
                pass_fds=[lifeline] if _HAS_GROUPS else [],
                start_new_session=True,
                **streams,
            )
        finally:
            os.close(lifeline)

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.leader.pid, number)

    def kill(self) -> None:
        if _HAS_GROUPS:
            self.send_signal(signal.SIGKILL)
        self.leader.kill()
        self.leader.wait()
        self._held.close()


def die_with_parent() -> None:
    """By the leader of a group, before it has threads or TensorFlow, since it forks.

    A thread could not keep this watch: the leader may end first, or be in a call that holds the GIL.
    """
    if (named := os.environ.pop(_LIFELINE, None)) is None or not _HAS_GROUPS:
        return
    lifeline = int(named)
    if between := os.fork():
        os.close(lifeline)
        with contextlib.suppress(ChildProcessError):  # if SIGCHLD is ignored
            os.waitpid(between, 0)
        return
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # A grandchild, so that a script which waits for all its children does not wait for this one.
        if not os.fork():
            # Whoever reads the leader's output is to see its end.
            os.closerange(0, lifeline)
            os.read(lifeline, 1)
            os.killpg(0, signal.SIGKILL)
    finally:
        os._exit(0)
