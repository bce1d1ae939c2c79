"""Run a script or a module in this process as `python` itself would.

Whatever the program raises travels all the way up to the interpreter, which then does what it always does:
exit codes, joining threads, exit handlers, dying by SIGINT. So `execute` must be the last thing that its
caller does, outside any `try`.
"""

import atexit
import builtins
import contextlib
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import machinery
from types import ModuleType, TracebackType

from tfspeed.messages import say
from tfspeed.refusal import Refusal
from tfspeed.session.ipynb import reading, running

# CPython writes to the launcher's globals after reporting an error, and crashes if they have been freed.
_LAUNCHER = sys.modules["__main__"]


@dataclass(frozen=True)
class Program:
    """What would follow `python` on a command line."""

    # A file, a notebook, a folder or zip with a __main__.py, "-" for standard input, or a module's name.
    target: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False


def execute(program: Program, prepare: Callable[[], object] = lambda: None) -> None:
    """Call `prepare`, while imports still resolve as ours, then become the program."""
    # Exit handlers run last to first, so this one follows any that `prepare` registers.
    atexit.register(_stay_interrupted)
    path = _absolute(program.target)
    # The interpreter runs its own -m, folders and zips through this function, so messages and frames match.
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    try:
        is_file = not program.is_module and program.target != "-" and pkgutil.get_importer(path) is None
        content = _read_or_exit(path) if is_file else b""
        cells = _cells_or_exit(path, content) if is_file and reading.is_notebook(path) else None
        prepare()
        if program.is_module:
            _set_up_interpreter(program, None if sys.flags.safe_path else os.getcwd())
            run_as_main(program.target)
        elif program.target == "-":
            main = _set_up_interpreter(program, None if sys.flags.safe_path else "")
            _run_source(main, "<stdin>", sys.stdin.buffer.read())
        elif cells is not None:
            os.chdir(folder_of_notebook := os.path.dirname(os.path.realpath(path)))  # as Jupyter does
            running.run_cells(cells, _set_up_interpreter(program, folder_of_notebook))
        elif not is_file:
            _set_up_interpreter(program, path)
            run_as_main("__main__", alter_argv=False)
        else:
            folder = None if sys.flags.safe_path else os.path.dirname(os.path.realpath(path))
            _run_file(_set_up_interpreter(program, folder), path, content)
    except SystemExit:
        raise
    except BaseException as error:
        _report_without_our_frames(error.__traceback__)
        raise


def execute_and_then(program: Program, prepare: Callable[[], object], ended: Callable[[], object]) -> None:
    """Call `ended` if the program succeeds, before its exit handlers. It may exit with another code."""
    process = os.getpid()
    try:
        execute(program, prepare)
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
    if os.getpid() == process:  # and not a child that it forked
        ended()


def _absolute(target: str) -> str:
    """Make the path absolute as Python does for `__file__`, without normalizing it or following links."""
    return os.getcwd() if target in ("", ".") else os.path.join(os.getcwd(), target)


def _read_or_exit(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        say(f"can't open file {path!r}: [Errno {error.errno}] {error.strerror}")
        raise SystemExit(2) from None


def _cells_or_exit(path: str, content: bytes) -> list[reading.Cell]:
    try:
        return running.runnable(reading.code_cells(path, content))
    except Refusal as refusal:
        say(f"can't run {path!r}: {refusal}")
        raise SystemExit(2) from None


def _set_up_interpreter(program: Program, first_on_path: str | None) -> ModuleType:
    """Give the interpreter the arguments, import path and empty `__main__` that the program would find."""
    if program.is_module:
        sys.argv = ["-m", *program.arguments]  # runpy puts the module's file here once it has found it
        sys.orig_argv = [sys.executable, "-m", program.target, *program.arguments]
    else:
        sys.argv = [program.target, *program.arguments]
        sys.orig_argv = [sys.executable, *sys.argv]

    if not sys.flags.safe_path:
        del sys.path[0]  # the folder of our own launcher
    if first_on_path is not None:
        sys.path.insert(0, first_on_path)
        _forget_modules_shadowed_by(first_on_path)

    main = ModuleType("__main__")
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    vars(main).update(__builtins__=builtins, __loader__=machinery.BuiltinImporter)
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # the alias under which spawned workers send back the script's classes
        sys.modules["__mp_main__"] = main
    return main


def _forget_modules_shadowed_by(folder: str) -> None:
    """Let the program import its own `typer.py` or `random.py`, although we have imported that name.

    Our code keeps the modules that it already holds.
    """
    loaded = list(sys.modules)
    # A module moves to the end of sys.modules as it finishes, so all up to `site` came with the interpreter.
    ours = loaded[loaded.index("site") + 1 :] if "site" in loaded else loaded
    shadowed = {name for name in ours if "." not in name and _supplies(folder, name)}
    for name in ours:
        if name.partition(".")[0] in shadowed:
            del sys.modules[name]


def _supplies(folder: str, name: str) -> bool:
    """Return whether a fresh import of `name` would take a file from `folder` in place of the loaded one."""
    if name in ("__main__", "tfspeed") or name in sys.builtin_module_names:
        return False
    if machinery.FrozenImporter.find_spec(name) is not None:
        return False
    spec = machinery.PathFinder.find_spec(name, [folder])
    # A folder with no __init__.py has no origin, and loses to a real module anywhere on the path.
    return spec is not None and spec.origin not in (None, getattr(sys.modules[name], "__file__", None))


def _run_file(main: ModuleType, path: str, content: bytes) -> None:
    if path.endswith(".pyc"):
        main.__loader__ = loader = machinery.SourcelessFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None)
        exec(loader.get_code("__main__") or "", vars(main))
    else:
        main.__loader__ = machinery.SourceFileLoader("__main__", path)
        _run_source(main, path, content)


def _run_source(main: ModuleType, filename: str, source: bytes) -> None:
    vars(main).update(__file__=filename, __cached__=None)
    # Given bytes, compile() honours a coding line and a byte order mark.
    exec(compile(source, filename, "exec", dont_inherit=True), vars(main))


def _report_without_our_frames(frames: TracebackType | None) -> None:
    """Stand in for the exception hook once, to hand it the traceback from the program's first frame on."""
    while frames is not None and any(frames.tb_frame.f_globals is g for g in (globals(), vars(running))):
        frames = frames.tb_next
    hook = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        sys.excepthook = hook
        sys.last_traceback = error.__traceback__ = frames
        try:
            hook(kind, error, frames)
        except BaseException as failure:
            # Python shows a broken hook's traceback too. A bare `raise` does not add this frame back.
            failure.__traceback__ = failure.__traceback__ and failure.__traceback__.tb_next
            raise

    sys.excepthook = report


def _stay_interrupted() -> None:
    """After an unhandled Ctrl-C, make sure that the interpreter still ends by SIGINT.

    CPython notes the interrupt in a flag that each `exec` of a string overwrites. Defining a dataclass is
    such an exec, so a mere import in one of our exit handlers would turn the signal into exit code 1, and a
    shell loop around us would carry on.
    """
    if getattr(sys, "last_type", None) is KeyboardInterrupt:
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")
