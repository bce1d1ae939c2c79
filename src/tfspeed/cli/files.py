"""Find the files that a command line names, which none of the command's outputs may replace."""

import os
import re
from collections.abc import Iterator, Sequence

import typer

from tfspeed.report.output_checks import OutputGuard


class OutputChecker(OutputGuard):
    def error(self, option: str, problem: str) -> Exception:
        return typer.BadParameter(problem, param_hint=option)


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
