"""The command `tfspeed watch`."""

import shutil
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tfspeed.cli import options
from tfspeed.cli.files import OutputChecker, files_named_in
from tfspeed.messages import say

if TYPE_CHECKING:
    from tfspeed.report.outputs import Outputs

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.05, 3600


def watch(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="A program and its arguments.")],
    csv_path: options.Csv = None,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="The time between samples.")] = 1.0,
    report_path: options.Report = None,
    json_path: options.Json = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no live line and no summary.")] = False,
) -> None:
    """Follow GPU, CPU, memory and disk while a command runs.

    Its children count too. The command keeps its standard streams, its signals and its exit code. At the end
    comes a summary, which says whether a GPU was starving.
    """
    if not _SHORTEST_INTERVAL <= interval <= _LONGEST_INTERVAL:
        problem = f"give seconds from {_SHORTEST_INTERVAL} to {_LONGEST_INTERVAL}"
        raise typer.BadParameter(problem, param_hint="--interval")
    files = OutputChecker([shutil.which(command[0]), *files_named_in(command[1:])])
    csv_path = files.samples(csv_path)
    outputs = files.reports(json_path, report_path, quiet)
    context.obj.append(partial(_watch, command, interval, csv_path, outputs))


def _watch(arguments: Sequence[str], interval: float, csv_path: Path | None, outputs: "Outputs") -> None:
    from tfspeed.machine import status_line
    from tfspeed.machine.command import Command, exit_with_status
    from tfspeed.machine.sampler import CsvLog, Sampler
    from tfspeed.report.parts.timeline import WatchedCommand
    from tfspeed.report.record import Report

    status = status_line.StatusLine() if status_line.is_possible() and not outputs.quiet else None
    log = None if csv_path is None else CsvLog(csv_path)
    sampler = Sampler(with_self=False, listeners=[listener for listener in (status, log) if listener])
    try:
        command = Command(arguments)
    except OSError as error:
        say(f"cannot run {arguments[0]!r}: {error.strerror}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # as a shell does
    try:
        sampler.start(interval)
        code = command.wait()
    finally:
        if status is not None:
            status.close()
    timeline = sampler.stop(WatchedCommand)
    outputs.deliver(Report(findings=tuple(timeline.findings()), parts=(timeline,)))
    exit_with_status(code)
