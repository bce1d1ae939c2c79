"""The table of commands, for typer."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tfspeed.cli.compress import compress
from tfspeed.cli.demo import demo
from tfspeed.cli.doctor import doctor
from tfspeed.cli.launch import launch
from tfspeed.cli.pack import pack
from tfspeed.cli.profile import profile
from tfspeed.cli.run import run
from tfspeed.cli.tune import tune
from tfspeed.cli.watch import watch
from tfspeed.requirements import exit_without_tensorflow


def _needing_tensorflow(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def checked(**given: Any) -> None:
        # Manifests are for other machines, and a pack is verified by its checksums.
        if not (given.get("kubernetes") or (given.get("verify") and given["folder"] is None)):
            exit_without_tensorflow()
        command(**given)

    return checked


# Plain help: typer's boxed help imports half of rich.
app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
# What follows a script or a command is its own.
_OWN_ARGUMENTS = {"allow_interspersed_args": False}
for _command in (run, profile, tune, launch):
    app.command(context_settings=_OWN_ARGUMENTS)(_needing_tensorflow(_command))
app.command(context_settings=_OWN_ARGUMENTS)(watch)
for _other in (demo, pack, compress):
    app.command()(_needing_tensorflow(_other))
app.command()(doctor)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tfspeed {version('tfspeed')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Make TensorFlow training faster, with the same data and no change to the script."""
