"""Where a command's report goes."""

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
    # Calls a function where the real disk is.
    call: Callable[..., bool] = operator.call

    def deliver(self, report: Report) -> bool:
        """Whether every file could be saved. One that cannot gets a message, and does not stop the other."""
        if not self.quiet and sys.stderr is not None and not sys.stderr.closed:
            terminal.show(report)
        return not (self.json or self.html) or self.call(_save, report, self.json, self.html)


def _save(report: Report, json: Path | None, html: Path | None) -> bool:
    saved = True
    for path, holds, write in (
        (json, formats.JSON, report.save_json),
        (html, formats.PAGE, report.save_html),
    ):
        if path is None:
            continue
        try:
            if not holds.may_replace(path):
                raise FileExistsError(0, "something else has been written there meanwhile")
            write(path)
        except OSError as error:
            say(f"could not save {path}: {error.strerror}")
            saved = False
    return saved
