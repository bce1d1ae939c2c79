"""A process that stays outside the sandbox. It writes tfspeed's outputs, and clears up after any ending."""

import contextlib
import os
import pickle
import shutil
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class OutsideProcess:
    def __init__(self, scratch: str) -> None:
        """Start the process. It removes `scratch` when this process and its forks have ended."""
        ours, theirs = socket.socketpair()
        if not (between := os.fork()):
            try:
                # A grandchild in its own session: the script does not wait for it, and no group kills it.
                os.setsid()
                if not os.fork():
                    ours.close()
                    _serve(theirs, scratch)
            finally:
                os._exit(0)
        with contextlib.suppress(ChildProcessError):  # if SIGCHLD is ignored
            os.waitpid(between, 0)
        theirs.close()
        # Never closed: the script's last exit handler needs its files, and so does a program that it becomes.
        self._descriptor = ours.detach()
        os.set_inheritable(self._descriptor, True)
        self._lock = threading.Lock()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a picklable function outside the sandbox, and return its result."""
        with self._lock:
            with open(self._descriptor, "wb", closefd=False) as requests:
                requests.write(pickle.dumps((function, arguments)))
            with open(self._descriptor, "rb", closefd=False) as answers:
                result, error = pickle.load(answers)
        if error is not None:
            raise error
        return result


def _serve(connection: socket.socket, scratch: str) -> None:
    try:
        # A batch system sends these to every process of a job.
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        # Whoever reads the script's output is to see its end. Standard error stays, for messages.
        for descriptor in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        with connection.makefile("rb") as requests:
            while True:
                function, arguments = pickle.load(requests)
                answer: tuple[Any, Exception | None]
                try:
                    answer = function(*arguments), None
                except Exception as error:  # noqa: BLE001  The caller raises it.
                    answer = None, error
                connection.sendall(pickle.dumps(answer))
    finally:
        _remove(scratch)


def _remove(scratch: str) -> None:
    # Overlayfs leaves folders that nobody may enter, and so may a script.
    for parent, folders, _ in os.walk(scratch):
        for folder in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(folder):
                with contextlib.suppress(OSError):
                    os.chmod(folder, 0o700)
    shutil.rmtree(scratch, ignore_errors=True)
