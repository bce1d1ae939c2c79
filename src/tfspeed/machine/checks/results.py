"""The result of a check: a line of `doctor`'s table, and a finding if something needs mending."""

from dataclasses import dataclass
from typing import Literal

from tfspeed.report.entries import Finding
from tfspeed.report.parts.checkup import Check


@dataclass(frozen=True)
class CheckResult:
    check: Check
    finding: Finding | None = None


def passed(topic: str, found: str, advice: str = "") -> CheckResult:
    return CheckResult(Check(topic, found, advice))


def failed(
    topic: str, code: str, *, cause: str, cost: str, cure: str, kind: Literal["wrong", "slow"] = "slow"
) -> CheckResult:
    return CheckResult(Check(topic, cause, finding=code), Finding(code, kind, None, None, cause, cost, cure))
