"""Judge a machine's stack. A check is a pure function of it, and gives lines and the findings behind them."""

from tfspeed.machine.checks import graphics, packages, processor
from tfspeed.machine.stack import SystemInfo
from tfspeed.report.parts.checkup import Checkup
from tfspeed.report.record import Report

_CHECKS = (
    packages.tensorflow,
    packages.clashes,
    packages.keras,
    processor.instructions,
    processor.onednn,
    processor.cores,
    processor.threads,
    graphics.driver,
    graphics.seen_by_tensorflow,
    graphics.tensor_cores,
    graphics.persistence,
    graphics.blocking_launches,
)


def examine(stack: SystemInfo) -> Report:
    lines = [line for check in _CHECKS for line in check(stack)]
    findings = tuple(line.finding for line in lines if line.finding)
    return Report(findings=findings, parts=(Checkup(tuple(line.check for line in lines)),))
