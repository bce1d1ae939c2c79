"""The command `tfspeed profile`."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tfspeed.cli import options
from tfspeed.cli.files import OutputChecker, files_of_script

_DEFAULT_BUDGET = 40.0


def profile(
    context: typer.Context,
    script: options.Script,
    arguments: options.ScriptArguments = None,
    is_module: options.IsModule = False,
    line: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Measure the training at this line of SCRIPT, not its first one."
        ),
    ] = None,
    step_time: Annotated[
        float | None,
        typer.Option(
            metavar="MS", help="Ask whether the input would feed a simulated accelerator this fast."
        ),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Save a trace that XProf opens.")
    ] = None,
    strict: options.Strict = False,
    report_path: options.Report = None,
    json_path: options.Json = None,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="About how long to measure.")
    ] = _DEFAULT_BUDGET,
    allow: options.Allow = None,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Say where the time goes, and what is silently wrong.

    Runs the script up to its first training, measures that, and stops it there. Your files stay as they are.
    Options for tfspeed come first: everything after SCRIPT belongs to the script.
    """
    settings = options.checked_settings(budget, allow or ())
    files = OutputChecker([*files_of_script(script, arguments, is_module), trace])
    outputs = files.reports(json_path, report_path, quiet, verbose)
    if step_time is not None and not 0 < step_time < math.inf:
        raise typer.BadParameter("give the milliseconds of one step, above zero", param_hint="--step-time")
    if trace is not None:
        if step_time is not None:
            raise typer.BadParameter("a simulated accelerator has no trace", param_hint="--trace")
        trace = trace.absolute()
        nearest = next(path for path in (trace, *trace.parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise typer.BadParameter(
                f"{nearest} is not a folder that can be written to", param_hint="--trace"
            )

    from tfspeed.session.execute import Program
    from tfspeed.session.profile import starting
    from tfspeed.session.profile.profiler import ProfileOptions

    profile_options = ProfileOptions(settings, step_time and step_time / 1000, trace, strict, line)
    program = Program(script, tuple(arguments or ()), is_module)
    context.obj.append(partial(starting.run, program, profile_options, outputs))
