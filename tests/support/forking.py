"""A server that has made its imports once, and runs each `python -m` or `python -c` in a fork of itself.

So do the processes that those start. Python's own start and teardown are left out, so some tests of each
command must still start a real interpreter.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types

PATIENCE = 900
_POPEN = subprocess.Popen


class Forked:
    """Stands for a command that the server runs, with the part of `Popen` that tests use."""

    def __init__(self, server, command, cwd, env):
        (output, their_output), (status, their_status) = os.pipe(), os.pipe()
        self.stdout, self._status, self._errors = open(output), open(status), tempfile.TemporaryFile("w+")  # noqa: SIM115
        request = json.dumps([list(map(str, command)), str(cwd), env]).encode()
        socket.send_fds(server, [request], [their_output, self._errors.fileno(), their_status])
        os.close(their_output), os.close(their_status)
        self.pid, self.returncode = int(self._status.readline()), None

    def communicate(self, timeout=None):
        """The server kills a command that outlasts its patience."""
        with self.stdout, self._status, self._errors:
            output, self.returncode = self.stdout.read(), int(self._status.readline())
            self._errors.seek(0)
            return output, self._errors.read()

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextlib.contextmanager
def server(*modules, before=()):
    """Gives a function that starts a command as `Forked` does. `before` goes before the server's own."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [*before, sys.executable, "-P", "-u", __file__, str(theirs.fileno()), *modules]
    with _POPEN(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL), ours:
        theirs.close()
        yield lambda command, cwd, env: Forked(ours, command, cwd, env)


class _Forking(_POPEN):
    def __init__(self, command, **options):
        if list(command[:2]) in ([sys.executable, "-m"], [sys.executable, "-c"]):
            options["preexec_fn"] = lambda: _become(command, options["env"], options.get("pass_fds", ()))
        super().__init__(command, **options)


def _become(command, environment, kept):
    # One of these is the pipe on which the parent waits to hear that the program has started.
    for descriptor in _descriptors() - _SERVERS_OWN - set(kept):
        with contextlib.suppress(OSError):
            os.close(descriptor)
    os.environ.clear(), os.environ.update(environment), atexit._clear(), gc.enable()
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler), signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    _, flag, program, *sys.argv[1:] = command
    sys.modules["__main__"], sys.path[:], code = types.ModuleType("__main__"), ["", *_PATH], 0
    if flag == "-c":
        subprocess.Popen = _POPEN  # It is a worker, which may start TensorFlow's threads.
        # The frames below this one must not look like a script that waits for a process of its own.
        sys.modules.pop("subprocess").__name__ = "forked"
        importlib.import_module("subprocess")
    try:
        runpy.run_module(program, run_name="__main__") if flag == "-m" else exec(program, {})
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int | None) else print(stop.code, file=sys.stderr) or 1
    except BaseException as error:  # noqa: BLE001  as Python itself does
        sys.excepthook(type(error), error, error.__traceback__)
        code = 1
    threading._shutdown(), atexit._run_exitfuncs()
    os._exit(code or 0)


def _descriptors():
    return set(map(int, os.listdir("/dev/fd")))


def _supervise(request, output, errors, status):
    command, cwd, environment = json.loads(request)
    process = _Forking(command, cwd=cwd, env=environment, stdout=output, stderr=errors)
    os.close(output)
    os.write(status, b"%d\n" % process.pid)
    signal.signal(signal.SIGALRM, lambda *_: process.kill()), signal.alarm(PATIENCE)
    os.write(status, b"%d\n" % process.wait())


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()
    _SERVERS_OWN = {each for each in _descriptors() if os.path.exists(f"/dev/fd/{each}")} - {int(sys.argv[1])}
    _PATH, subprocess.Popen, tests = list(sys.path), _Forking, socket.socket(fileno=int(sys.argv[1]))
    while (received := socket.recv_fds(tests, 1 << 20, 3))[0]:
        if not os.fork():
            try:
                _supervise(received[0], *received[1])
            finally:
                os._exit(0)
        for descriptor in received[1]:
            os.close(descriptor)
    with contextlib.suppress(ChildProcessError):
        while os.wait():
            pass
    os._exit(0)
