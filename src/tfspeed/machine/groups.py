"""Start a child in a process group that ends with its parent, even if the parent is killed outright."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

# The variable with a pipe that closes when the parent dies.
_PARENT_PIPE = "TFSPEED_LIFELINE"
_HAS_GROUPS = hasattr(os, "killpg")


class ProcessGroup:
    """Runs a command in a session of its own, which gets no Ctrl-C and can be stopped as a whole."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], **streams: Any) -> None:
        """Start the command, which must call `die_with_parent`."""
        read_end, write_end = os.pipe()
        self._write_end = os.fdopen(write_end, "wb")
        try:
            self.leader: subprocess.Popen[bytes] = subprocess.Popen(
                command,
                env={**environment, _PARENT_PIPE: str(read_end)},
                pass_fds=[read_end] if _HAS_GROUPS else [],
                start_new_session=True,
                **streams,
            )
        finally:
            os.close(read_end)

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.leader.pid, number)

    def kill(self) -> None:
        if _HAS_GROUPS:
            self.send_signal(signal.SIGKILL)
        self.leader.kill()
        self.leader.wait()
        self._write_end.close()


def die_with_parent() -> None:
    """Fork a watcher that kills this group when the parent dies. Call it before any thread starts.

    A thread could not keep this watch: the leader may end first, or be in a call that holds the GIL.
    """
    if (named := os.environ.pop(_PARENT_PIPE, None)) is None or not _HAS_GROUPS:
        return
    read_end = int(named)
    if intermediate := os.fork():
        os.close(read_end)
        with contextlib.suppress(ChildProcessError):  # if SIGCHLD is ignored
            os.waitpid(intermediate, 0)
        return
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # A grandchild, so that a script which waits for all its children does not wait for this one.
        if not os.fork():
            # Whoever reads the leader's output is to see its end.
            os.closerange(0, read_end)
            os.read(read_end, 1)
            os.killpg(0, signal.SIGKILL)
    finally:
        os._exit(0)
