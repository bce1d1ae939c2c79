"""Judge a machine for `doctor`. Each check is a pure function of a `SystemInfo`."""

from tfspeed.machine.checks import graphics, packages, processor
from tfspeed.machine.system_info import SystemInfo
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
    graphics.seen_by_backend,
    graphics.tensor_cores,
    graphics.persistence,
    graphics.blocking_launches,
)


def run_checks(system: SystemInfo) -> Report:
    results = [result for check in _CHECKS for result in check(system)]
    findings = tuple(result.finding for result in results if result.finding)
    return Report(findings=findings, parts=(Checkup(tuple(result.check for result in results)),))
