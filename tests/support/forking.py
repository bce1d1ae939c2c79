"""A server that has made its imports once, and runs each `python` command in a fork of itself.

So does that command with its own `python` commands, until it starts TensorFlow. Python's own start and
teardown are left out, so some tests must still start a real interpreter.
"""

import atexit
import contextlib
import functools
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
_BEFORE_ANY_TEST = {"cwd": os.getcwd(), "env": {**os.environ, "PYTHONHASHSEED": "random"}}
COMMON_IMPORTS = (
    "keras",
    "tfspeed.autotune.search",
    "tfspeed.cli.commands",
    "tfspeed.diagnosis.findings.rules",
    "tfspeed.session.inputs.live_pipeline",
    "tfspeed.session.run",
    "tfspeed.training.search.live_search",
)
# Tracing and importing make objects by the million, and few of them die young.
OBJECTS_BETWEEN_COLLECTIONS = 20_000


def with_a_roomy_stack(function):
    """CPython maps a piece of memory each time that calls go past the end of its stack, and unmaps it again.

    A frame of 512 kB gets a piece of 1 MB, whose rest then holds all the calls of a trace.
    """
    function.__code__ = function.__code__.replace(co_stacksize=1 << 16)
    return function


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
    with _POPEN(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, **_BEFORE_ANY_TEST), ours:
        theirs.close()
        yield lambda command, cwd, env: Forked(ours, command, cwd, env)


@functools.cache
def _lasting_server(modules):
    held = contextlib.ExitStack()
    atexit.register(held.close)
    return held.enter_context(server(*modules))


def start(command, cwd=None, env=None, imported=COMMON_IMPORTS):
    """Where the environment or the order of imports matters, pass `imported=()`."""
    return _lasting_server(imported)(command, os.path.abspath(cwd or "."), dict(env or os.environ))


def run(command, cwd=None, env=None, imported=COMMON_IMPORTS):
    """As `subprocess.run` with captured text."""
    process = start(command, cwd, env, imported)
    try:
        output, errors = process.communicate()
    finally:
        process.kill()
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


class _Forking(_POPEN):
    def __init__(self, command, **options):
        is_plain = command[0] == sys.executable and str(command[1]).endswith(("-m", "-c", ".py"))
        if is_plain and not _has_started():
            environment = options.get("env") or dict(os.environ)
            options["preexec_fn"] = lambda: _become_child(command, environment, options.get("pass_fds", ()))
        super().__init__(command, **options)


def _has_started():
    """A fork would lack the threads of TensorFlow or JAX."""
    context = sys.modules.get("tensorflow.python.eager.context")
    return "jax" in sys.modules or (context and getattr(context.context_safe(), "_initialized", False))


def _become_child(command, environment, kept):
    atexit._clear()
    # The frames below this one must not look like a script that waits for a process of its own.
    subprocess.Popen, sys.modules.pop("subprocess").__name__ = _POPEN, "forked"
    importlib.import_module("subprocess")
    _become(command, environment, kept)


def _become(command, environment, kept=()):
    # One of these is the pipe on which the parent waits to hear that the program has started.
    for descriptor in _descriptors() - _SERVERS_OWN - set(kept):
        with contextlib.suppress(OSError):
            os.close(descriptor)
    os.environ.clear(), os.environ.update(environment), gc.enable()
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler), signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    code = 0
    try:
        _run_as_main(command[1:])
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int | None) else print(stop.code, file=sys.stderr) or 1
    except BaseException as error:  # noqa: BLE001  as Python itself does
        sys.excepthook(type(error), error, error.__traceback__)
        code = 1
    threading._shutdown(), atexit._run_exitfuncs()
    os._exit(code or 0)


@with_a_roomy_stack
def _run_as_main(words):
    is_safe = words[0] == "-P"
    words = words[is_safe:]
    flag, program, *arguments = words if words[0] in ("-m", "-c") else ["", *words]
    first = [] if is_safe else ["" if flag else os.path.dirname(os.path.realpath(program))]
    sys.path[:] = [*first, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *_PATH]
    sys.argv, sys.modules["__main__"] = [flag or program, *arguments], types.ModuleType("__main__")
    if flag == "-m":
        runpy.run_module(program, run_name="__main__")
    elif flag == "-c":
        exec(program, vars(sys.modules["__main__"]))
    else:
        runpy.run_path(program, run_name="__main__")


def _descriptors():
    return set(map(int, os.listdir("/dev/fd")))


def _supervise(request, output, errors, status):
    command, cwd, environment = json.loads(request)
    if not (process := os.fork()):
        os.dup2(output, 1), os.dup2(errors, 2), os.chdir(cwd)
        _become(command, environment)
    os.close(output)
    os.write(status, b"%d\n" % process)
    signal.signal(signal.SIGALRM, lambda *_: os.kill(process, signal.SIGKILL)), signal.alarm(PATIENCE)
    os.write(status, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]))


if __name__ == "__main__":
    _LAUNCHER = sys.modules["__main__"]  # Each command puts its own in this one's place.
    gc.disable()
    with_a_roomy_stack(lambda: list(map(importlib.import_module, sys.argv[2:])))()
    gc.freeze(), gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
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
