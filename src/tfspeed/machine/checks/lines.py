"""A line of `doctor`'s table, with the finding behind it if something needs mending."""

from dataclasses import dataclass
from typing import Literal

from tfspeed.report.parts.checkup import Check
from tfspeed.report.record import Finding


@dataclass(frozen=True)
class CheckResult:
    check: Check
    finding: Finding | None = None


def fine(topic: str, found: str, advice: str = "") -> CheckResult:
    return CheckResult(Check(topic, found, advice))


def faulty(
    topic: str, code: str, *, cause: str, cost: str, cure: str, kind: Literal["wrong", "slow"] = "slow"
) -> CheckResult:
    return CheckResult(Check(topic, cause, finding=code), Finding(code, kind, None, None, cause, cost, cure))
