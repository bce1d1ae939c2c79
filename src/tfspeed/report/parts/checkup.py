"""The report of `doctor`: what it saw. What needs mending is in the report's findings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tfspeed.report import units
from tfspeed.report.blocks import Block, Table
from tfspeed.report.entries import Finding, Part


@dataclass(frozen=True)
class Check:
    topic: str
    found: str
    advice: str = ""  # worth knowing, though nothing is wrong
    finding: str | None = None  # the code of the finding that has the cure


@dataclass(frozen=True)
class Checkup(Part):
    KEY = "doctor"

    checks: tuple[Check, ...]

    def verdict(self) -> str:
        if not (codes := dict.fromkeys(check.finding for check in self.checks if check.finding)):
            return "This machine is set up for speed: there is nothing to fix."
        return f"{units.counted(len(codes), 'thing')} to fix on this machine: {', '.join(codes)}."

    def blocks(self) -> Iterator[Block]:
        rows = tuple(
            (check.topic, check.found, f"See {check.finding} below." if check.finding else check.advice)
            for check in self.checks
        )
        marked = tuple(number for number, check in enumerate(self.checks) if check.finding)
        yield Table("This machine", ("", "found", "what to do"), rows, marked=marked)


@dataclass(frozen=True)
class CheckResult:
    """Holds a line of `doctor`'s table, and a finding if something needs mending."""

    check: Check
    finding: Finding | None = None


def passed(topic: str, found: str, advice: str = "") -> CheckResult:
    return CheckResult(Check(topic, found, advice))


def failed(
    topic: str, code: str, *, cause: str, cost: str, cure: str, kind: Literal["wrong", "slow"] = "slow"
) -> CheckResult:
    return CheckResult(Check(topic, cause, finding=code), Finding(code, kind, None, None, cause, cost, cure))
