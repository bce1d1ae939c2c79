"""The command `tfspeed demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tfspeed.cli import options
from tfspeed.cli.files import OutputChecker
from tfspeed.messages import say
from tfspeed.settings import DEFAULT_BUDGET


def demo(
    json_path: options.Json = None,
    report_path: options.Report = None,
    budget: options.Budget = DEFAULT_BUDGET,
    epochs: Annotated[int, typer.Option(min=1, metavar="N", help="How long each run trains.")] = 14,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show only the closing comparison.")] = False,
) -> None:
    """Time a bundled job as written, then optimized.

    Trains a chess evaluator twice, each time in a new process, in about a minute. Needs no network and
    remembers nothing, so the second time always includes the whole search.
    """
    options.checked_settings(budget)
    outputs = OutputChecker().reports(json_path, report_path, quiet)
    values = {"--budget": budget, "--json": outputs.json, "--report": outputs.html}
    flags = [f"{flag}={value}" for flag, value in values.items() if value is not None] + [
        "--quiet" if quiet else "--verbose"
    ]

    from tfspeed.demo.training import TrainingError, copy_job, time_training

    def announce(text: str) -> None:
        if not quiet:
            typer.secho(text, bold=True, err=True)

    with tempfile.TemporaryDirectory(prefix="tfspeed-demo-") as name:
        folder = Path(name)
        job = [copy_job(folder), f"--epochs={epochs}"]
        try:
            announce(f"1 of 2, as written: python {' '.join(job)}")
            plain = time_training(job, folder, echo=not quiet)
            announce(f"\n2 of 2, the same script: tfspeed run {' '.join(job)}")
            fast = time_training(["-m", "tfspeed", "run", *flags, *job], folder, echo=not quiet)
        except TrainingError as error:
            say(str(error))
            raise typer.Exit(1) from None

    typer.echo(f"\n{'':12}{'wall time':>11}{'final loss':>13}", err=True)
    for label, training in (("python", plain), ("tfspeed run", fast)):
        typer.echo(f"{label:12}{training.seconds:9.1f} s{training.loss:13.6f}", err=True)
    ratio = plain.seconds / fast.seconds
    typer.secho(f"{ratio:.1f}x the speed, start-up and search included", bold=True, err=True)
