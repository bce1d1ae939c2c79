"""Options that commands share, checked before any work starts."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tfspeed.pipeline.settings import PERMISSIONS, REWRITES, STEP_SETTINGS, Settings

if TYPE_CHECKING:
    from tfspeed.report.outputs import Outputs

Json = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Save the findings and decisions as JSON.")
]
Report = Annotated[
    Path | None, typer.Option("--report", metavar="FILE.html", help="Save the report as one HTML page.")
]
Csv = Annotated[
    Path | None,
    typer.Option("--csv", metavar="FILE", help="Save each sample of GPU, CPU, memory and disk as a row."),
]
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 3 if there is a finding.")]
Script = Annotated[str, typer.Argument(metavar="SCRIPT", help="A file, folder or zip that Python runs.")]
ScriptArguments = Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="The script's own.")]
# A flag, not an option with a value: parsing then stops at the module's name, as it does at a script's.
IsModule = Annotated[bool, typer.Option("-m", help="SCRIPT names a module, as in python -m.")]
Budget = Annotated[
    float, typer.Option("--budget", metavar="SECONDS", help="The longest that the search may take.")
]
Allow = Annotated[
    list[str] | None,
    typer.Option("--allow", metavar="WORD[,WORD]", help=f"Permit more: {', '.join(PERMISSIONS)}."),
]
Skip = Annotated[
    list[str] | None,
    typer.Option("--skip", metavar="NAME[,NAME]", help=f"Leave out: {', '.join(REWRITES + STEP_SETTINGS)}."),
]
Cache = Annotated[
    str | None,
    typer.Option(
        "--cache", metavar="FOLDER", help="Also keep cached examples here, and use them in later runs."
    ),
]
Memory = Annotated[
    str | None,
    typer.Option(
        "--memory",
        metavar="SIZE",
        help="For all caches and buffers, such as 4GB. Default: a quarter of what is free.",
    ),
]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress and no table of decisions.")]


def checked_settings(
    budget: float,
    allow: Sequence[str] = (),
    skip: Sequence[str] = (),
    cache: str | None = None,
    memory: str | None = None,
) -> Settings:
    try:
        return Settings.checked(budget, allow, skip, True if cache is None else cache, memory)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def checked_outputs(json_path: Path | None, report_path: Path | None, quiet: bool) -> "Outputs":
    from tfspeed.report.outputs import Outputs

    json_path = checked_path(json_path, "--json")
    return Outputs(json_path, checked_path(report_path, "--report", apart_from=[json_path]), quiet)


def checked_csv(path: Path | None, outputs: "Outputs") -> Path | None:
    return checked_path(path, "--csv", apart_from=[outputs.json, outputs.html])


def checked_path(given: Path | None, option: str, apart_from: Iterable[Path | None] = ()) -> Path | None:
    """Refuse now what would fail after hours of training, and pin the path before a script changes folder.

    Files are saved by renaming, which would put a plain file in the place of a link, a pipe or a device.
    """
    if given is None:
        return None
    real = os.path.realpath(given)
    path = Path(real) if os.path.islink(given) else given.absolute()
    if os.path.isdir(path):
        problem = f"{path} is a folder; name a file"
    elif os.path.exists(given) and not os.path.isfile(path):
        problem = f"{given} is a pipe or a device; name a file"
    elif any(real == os.path.realpath(other) for other in apart_from if other is not None):
        problem = f"{path} is named twice, and would be overwritten; give each its own file"
    elif not os.path.isdir(path.parent):
        problem = f"the folder {path.parent} does not exist"
    elif not os.access(path.parent, os.W_OK):
        problem = f"the folder {path.parent} is not writable"
    else:
        return path
    raise typer.BadParameter(problem, param_hint=option)
