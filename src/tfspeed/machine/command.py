"""Run a command in our place: it gets our streams and signals, and we end as it ends."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn


def _signals_named(*names: str) -> set[signal.Signals]:
    return {signal.Signals[name] for name in names if hasattr(signal, name)}


# A terminal sends these to the command as well as to us. A second Ctrl-C would cut its cleaning up short.
_FROM_KEYBOARD = _signals_named("SIGINT", "SIGQUIT")
_FORWARDED = _FROM_KEYBOARD | _signals_named("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")


class Command:
    def __init__(self, arguments: Sequence[str]) -> None:
        """Start the command. Raises OSError if it cannot be run."""
        self._process: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        # What is ignored, as under nohup, stays ignored for the command too.
        self._signals = {number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN}
        for number in self._signals:
            signal.signal(number, self._forward)
        for number in _signals_named("SIGCHLD"):
            signal.signal(number, signal.SIG_DFL)  # ignoring it would throw the exit code away
        self._process = subprocess.Popen(arguments, close_fds=False)
        for early in self._early:
            self._process.send_signal(early)

    def wait(self) -> int:
        """Wait for the command, and return its exit code or minus the signal that ended it."""
        process = self._process
        assert process is not None
        if hasattr(signal, "sigwaitinfo"):
            # Only this tells who sent a signal. The mask stays, so that a late one cannot cost the report.
            awaited = {*self._signals, signal.SIGCHLD}
            signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
            while process.poll() is None:
                received = signal.sigwaitinfo(awaited)
                typed = received.si_signo in _FROM_KEYBOARD and received.si_code > 0  # sent by the kernel
                has_received = typed and os.getpgid(process.pid) == os.getpgrp()
                if received.si_signo != signal.SIGCHLD and not has_received:
                    process.send_signal(received.si_signo)
        return process.wait()

    def _forward(self, number: int, _frame: object) -> None:
        if self._process is None:
            self._early.append(number)
        elif number not in _FROM_KEYBOARD or not in_the_foreground():
            self._process.send_signal(number)


def in_the_foreground() -> bool:
    """Return whether this process is in a terminal's foreground, where Ctrl-C reaches it."""
    if sys.platform == "win32":
        return True
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def exit_with_status(code: int) -> NoReturn:
    """Exit with this code, or die by the signal if it is negative: only then does a shell's loop stop."""
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the command's
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        signal.raise_signal(-code)
    # An ordinary exit would change the code to 120 if standard error is a broken pipe.
    os._exit(code if code >= 0 else 128 - code)
