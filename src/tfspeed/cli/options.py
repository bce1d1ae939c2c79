"""The options that commands share, which are checked before any work starts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tfspeed.settings import PERMISSIONS, REWRITES, STEP_SETTINGS, Settings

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
