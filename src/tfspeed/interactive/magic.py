"""The cell magic `%%tfspeed_profile`."""

import argparse
import contextlib
import functools
import math
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from tfspeed.interactive.sessions import show
from tfspeed.ipython import is_kernel, running_shell
from tfspeed.messages import say
from tfspeed.report import cell_status
from tfspeed.report.output_checks import OutputGuard
from tfspeed.report.outputs import Outputs
from tfspeed.session.ipynb.running import compile_cell
from tfspeed.session.ipynb.timed_cells import running_cell
from tfspeed.session.run import RunSession
from tfspeed.session.session import Session
from tfspeed.settings import Settings

_DEFAULT_BUDGET = 40.0


def profile_cell(line: str, cell: str) -> None:
    """Run the cell up to its first training, measure that, and put back what the cell has changed.

    Options: --budget SECONDS, --step-time MS, --allow WORD, --report FILE.html, --json FILE and --quiet.
    """
    from IPython.core.error import UsageError

    shell, current = running_shell(), RunSession.current
    try:
        settings, step_time, outputs = _options(line)
    except ValueError as error:
        raise UsageError(f"%%tfspeed_profile: {error}") from None
    name, _ = running_cell() or ("cell", 0)
    code = compile_cell(shell, "\n" + cell, f"<{name}>")  # The magic's own line is the first.
    run = functools.partial(exec, code, shell.user_global_ns, shell.user_ns)
    if current is None and Session.running:  # `tfspeed profile` or another command has the whole notebook.
        run()
        return

    from tfspeed.interactive.rehearsal import taken_back
    from tfspeed.session.profile.profiler import ProfileOptions
    from tfspeed.session.profile.starting import profile_in_process

    with current.paused() if current else contextlib.nullcontext():
        try:
            if is_kernel() and not outputs.quiet:
                cell_status.stand("profiling this cell")
            with taken_back(shell.user_ns):
                report = profile_in_process(ProfileOptions(settings, step_time), outputs.quiet, run)
        finally:
            cell_status.clear()
    if not outputs.quiet:
        show(report)
        say("the cell was only rehearsed: its names, weights and files have been put back")
    replace(outputs, quiet=True).deliver(report)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _options(line: str) -> tuple[Settings, float | None, Outputs]:
    parser = _Parser(add_help=False)
    parser.add_argument("--budget", type=float, default=_DEFAULT_BUDGET)
    parser.add_argument("--step-time", type=float)
    parser.add_argument("--allow", action="append", default=[])
    parser.add_argument("--report", type=Path)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--quiet", action="store_true")
    given: Any = parser.parse_args(shlex.split(line, comments=True))
    if given.step_time is not None and not 0 < given.step_time < math.inf:
        raise ValueError("--step-time takes the milliseconds of one step, above zero")
    outputs = OutputGuard().reports(given.json, given.report, given.quiet)
    return Settings.checked(given.budget, given.allow), given.step_time and given.step_time / 1000, outputs
