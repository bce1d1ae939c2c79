"""The command `tfspeed doctor`."""

import typer

from tfspeed.cli import options
from tfspeed.cli.files import OutputChecker


def doctor(
    report_path: options.Report = None,
    json_path: options.Json = None,
    strict: options.Strict = False,
    quiet: options.Quiet = False,
) -> None:
    """Check that this machine's stack is set up for speed.

    Compares the CPU, the GPUs and the container's limits with what TensorFlow makes of them, and gives the
    fix for each fault. It changes nothing.
    """
    outputs = OutputChecker().reports(json_path, report_path, quiet)

    from tfspeed.machine.checks import run_checks
    from tfspeed.machine.system_info import read_system_info
    from tfspeed.report.outputs import EXIT_WITH_FINDINGS

    report = run_checks(read_system_info())
    if not outputs.deliver(report):
        raise typer.Exit(1)
    if strict and report.findings:
        raise typer.Exit(EXIT_WITH_FINDINGS)
