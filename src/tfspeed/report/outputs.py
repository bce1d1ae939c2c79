"""Where a command's report goes."""

import sys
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

    def deliver(self, report: Report) -> bool:
        """Whether every file could be saved. One that cannot gets a message, and does not stop the other."""
        if not self.quiet and sys.stderr is not None and not sys.stderr.closed:
            terminal.show(report)
        saved = True
        for path, holds, write in (
            (self.json, formats.JSON, report.save_json),
            (self.html, formats.PAGE, report.save_html),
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
