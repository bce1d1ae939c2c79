"""Check a command's outputs before it starts: none may replace an input, another output or other work."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from tfspeed.atomic import is_stream
from tfspeed.plan import plan_file
from tfspeed.report import formats

if TYPE_CHECKING:
    from tfspeed.report.outputs import Outputs


class OutputGuard:
    """Checks each output of one command against its inputs and the outputs before it."""

    def __init__(self, inputs: Iterable[str | Path | None] = ()) -> None:
        self._taken = [(name, "is one of the command's own files") for name in inputs if name]

    def reports(
        self, json_path: Path | None, report_path: Path | None, quiet: bool, verbose: bool = True
    ) -> "Outputs":
        from tfspeed.report.outputs import Outputs

        return Outputs(
            json_path and self.output(json_path, "--json", formats.JSON),
            report_path and self.output(report_path, "--report", formats.PAGE),
            quiet,
            verbose=verbose,
        )

    def samples(self, path: Path | None) -> Path | None:
        return path and self.output(path, "--csv", formats.SAMPLES)

    def plan(self, given: Path | None, applied: Path | None) -> Path | None:
        """Check the file of --save-plan, which may be the plan that is applied."""
        if given is None:
            return None
        self._taken = [taken for taken in self._taken if taken[0] is not applied]
        path = self.output(given, "--save-plan", None)
        try:
            plan_file.require_replaceable(path)
            if path.exists() and path.stat().st_size:
                plan_file.read(path)
        except ValueError as error:
            raise self.error("--save-plan", str(error)) from None
        return path

    def output(self, given: Path, option: str, file_format: formats.Format | None) -> Path:
        """Return the output's real path, which outlasts a change of folder. Refuse what would fail later."""
        path = Path(os.path.realpath(given))
        if problem := self._problem(given, path, file_format):
            raise self.error(option, problem)
        self._taken.append((path, "is named twice"))
        return path

    def error(self, option: str, problem: str) -> Exception:
        """Return the error for an option such as "--json". In Python, that is the keyword `json`."""
        return ValueError(f"{option.removeprefix('--').replace('-', '_')}: {problem}")

    def _problem(self, given: Path, path: Path, file_format: formats.Format | None) -> str | None:
        if os.path.isdir(path):
            return f"{given} is a folder; name a file"
        if is_stream(given):
            return f"{given} is a pipe or a device, or takes this command's output; name a file"
        for other, role in self._taken:
            if _is_same(path, other):
                return f"{given} {role}, and would be overwritten; give the output its own file"
        if os.path.islink(path):
            return f"{given} is a link that leads nowhere"
        if not os.path.isdir(path.parent):
            return f"the folder {path.parent} does not exist"
        if not os.access(path.parent, os.W_OK):
            return f"the folder {path.parent} is not writable"
        if os.path.exists(path) and not os.access(path, os.W_OK):
            return f"{given} is write-protected"
        if file_format is not None and not file_format.may_replace(path):
            return f"{given} exists and is not a {file_format.name}; name another file, or remove it"
        return None


def _is_same(path: Path, other: str | Path) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(path, other)
    return os.path.realpath(other) == str(path)
