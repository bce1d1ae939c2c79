"""Where a command's report goes."""

import sys
from dataclasses import dataclass
from pathlib import Path

from tfspeed.messages import say
from tfspeed.report import terminal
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
        for path, write in ((self.json, report.save_json), (self.html, report.save_html)):
            try:
                if path is not None:
                    write(path)
            except OSError as error:
                say(f"could not save {path}: {error.strerror}")
                saved = False
        return saved
