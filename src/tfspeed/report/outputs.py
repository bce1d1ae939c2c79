"""Deliver a command's report to the terminal and to the files that the user named."""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tfspeed.messages import say
from tfspeed.report import formats, terminal
from tfspeed.report.record import Report

EXIT_WITH_FINDINGS = 3  # under --strict


@dataclass(frozen=True)
class Outputs:
    json: Path | None = None
    html: Path | None = None
    quiet: bool = False
    # Calls the function that saves the files. In a sandbox, it must do that outside, on the real disk.
    call: Callable[..., bool] = operator.call
    plan: Path | None = None  # where to save the pipelines' decisions
    verbose: bool = True  # whether the terminal gets the whole report, or only a summary

    def deliver(self, report: Report) -> bool:
        """Show and save the report. Return whether all files were saved; a failure gets a message."""
        if not self.quiet and sys.stderr is not None and not sys.stderr.closed:
            terminal.show(report, self.verbose)
        has_plan = self.plan is None or _save_plan(report, self.plan)
        return (not (self.json or self.html) or self.call(_save, report, self.json, self.html)) and has_plan


def _save_plan(report: Report, path: Path) -> bool:
    try:
        report.save_plan(path)
    except (OSError, ValueError) as error:
        say(f"could not save {path}: {getattr(error, 'strerror', error)}")
        return False
    return True


def _save(report: Report, json: Path | None, html: Path | None) -> bool:
    saved = True
    for path, file_format, write in (
        (json, formats.JSON, report.save_json),
        (html, formats.PAGE, report.save_html),
    ):
        if path is None:
            continue
        try:
            if not file_format.may_replace(path):
                raise FileExistsError(0, "something else has been written there meanwhile")
            write(path)
        except OSError as error:
            say(f"could not save {path}: {error.strerror}")
            saved = False
    return saved
