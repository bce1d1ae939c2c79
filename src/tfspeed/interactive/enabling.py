"""Turn on, from inside a program or a notebook, all that `tfspeed run` does."""

import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfspeed.interactive.magic import profile_cell
from tfspeed.interactive.sessions import NotebookSession, ProgramSession
from tfspeed.ipython import running_shell
from tfspeed.messages import say
from tfspeed.plan import plan_file
from tfspeed.report.output_checks import OutputGuard
from tfspeed.session.run import RunOptions, RunSession
from tfspeed.session.session import Session
from tfspeed.settings import DEFAULT_BUDGET, Settings

FileName = str | os.PathLike[str]


def enable(
    *,
    plan: FileName | None = None,
    save_plan: FileName | None = None,
    budget: float = DEFAULT_BUDGET,
    allow: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    cache: bool | FileName = True,
    memory: float | str | None = None,
    strict: bool = False,
    price: float | None = None,
    report: FileName | None = None,
    json: FileName | None = None,
    csv: FileName | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> RunSession:
    """Speed up whatever this process trains from here on, as `tfspeed run` does, and return the session.

    The keywords are the options of `tfspeed run`. The session has `report()` and `disable()`, and is a
    context manager. With the options of the session that is on, this returns that session. With others, it
    replaces it. Raises ValueError for a faulty option, and then changes nothing.
    """
    settings = Settings.checked(budget, allow, skip, True if cache is None else cache, memory)
    plan_path = _path("plan", plan)
    if _is_worker():
        report = json = csv = save_plan = None  # They are its parent's, whose top level it has run again.
    files = OutputGuard([getattr(sys.modules["__main__"], "__file__", None), plan_path])
    samples = files.samples(_path("csv", csv))
    outputs = files.reports(_path("json", json), _path("report", report), bool(quiet), bool(verbose))
    outputs = replace(outputs, plan=files.plan(_path("save_plan", save_plan), plan_path))
    options = RunOptions(settings, outputs, plan_path, price, samples, bool(strict))

    if (shell := running_shell()) is not None:
        _register_magic(shell)
    current = RunSession.current
    if current is not None and current.options == options:
        return current
    if current.by_command if current else Session.running:
        if options != RunOptions():
            say("enable() changes nothing here, since the options of the tfspeed command hold")
        return current or RunSession(RunOptions())
    session = ProgramSession(options) if shell is None else NotebookSession(options, shell)
    if current is not None:
        current.disable()
    if plan_path and "tensorflow" in sys.modules and plan_file.read(plan_path).process.environment():
        say("the plan's [process] may not hold: TensorFlow reads it as it starts, and is already imported")
    session.start()
    return session


def load_extension(shell: Any) -> None:
    _register_magic(shell)
    if RunSession.current is None:
        enable()


def unload_extension() -> None:
    if RunSession.current is not None and not RunSession.current.by_command:
        RunSession.current.disable()


def _register_magic(shell: Any) -> None:
    shell.register_magic_function(profile_cell, "cell", "tfspeed_profile")


def _path(option: str, given: object) -> Path | None:
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise ValueError(f"{option} must be the name of a file, not {given!r}")
    return Path(given).expanduser().absolute()


def _is_worker() -> bool:
    """Return whether multiprocessing has started this interpreter."""
    return any(word.startswith("from multiprocessing.") for word in sys.orig_argv)
