"""Check a command's outputs before it starts: none may replace an input, another output or other work."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from tfspeed.atomic import is_stream
from tfspeed.report import formats

if TYPE_CHECKING:
    from tfspeed.report.outputs import Outputs


class OutputChecker:
    """Checks each output of one command against its inputs and the outputs before it."""

    def __init__(self, inputs: Iterable[str | Path | None] = ()) -> None:
        self._taken = [(name, "is one of the command's own files") for name in inputs if name]

    def reports(self, json_path: Path | None, report_path: Path | None, quiet: bool) -> "Outputs":
        from tfspeed.report.outputs import Outputs

        return Outputs(
            json_path and self.output(json_path, "--json", formats.JSON),
            report_path and self.output(report_path, "--report", formats.PAGE),
            quiet,
        )

    def samples(self, path: Path | None) -> Path | None:
        return path and self.output(path, "--csv", formats.SAMPLES)

    def output(self, given: Path, option: str, file_format: formats.Format | None) -> Path:
        """Return the output's real path, which outlasts a change of folder. Refuse what would fail later."""
        path = Path(os.path.realpath(given))
        if problem := self._problem(given, path, file_format):
            raise typer.BadParameter(problem, param_hint=option)
        self._taken.append((path, "is named twice"))
        return path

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


def files_named_in(words: Sequence[str]) -> Iterator[str]:
    """Yield the files that a command line may name, also as `--data=a.csv,b.csv`, `@a.json` or `-oa.json`."""
    yield "/dev/stdin"
    for word in words:
        yield word
        yield word.partition("=")[2]
        yield from map(os.path.expanduser, re.split("[=,:@]", word))
        if re.match(r"-\w", word):
            yield word[2:]


def files_of_script(script: str, arguments: Sequence[str] | None, is_module: bool) -> Iterator[str]:
    """Yield the script, or the files of the module if it is in this folder, and what its arguments name."""
    if is_module:
        script = script.replace(".", os.sep)
        yield f"{script}.py"
    yield from (script, os.path.join(script, "__main__.py"), *files_named_in(arguments or ()))


def _is_same(path: Path, other: str | Path) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(path, other)
    return os.path.realpath(other) == str(path)
