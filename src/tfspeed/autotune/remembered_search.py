"""What an earlier search of the same pipeline decided."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tfspeed.autotune.segment import AppliedPass
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.analysis.caching.sites import Cut, Survey
from tfspeed.compiler.analysis.fingerprint import fingerprint
from tfspeed.compiler.ir.stages import Stage, walk
from tfspeed.experiment import remembered
from tfspeed.report.record import Decision, PipelineRecord
from tfspeed.settings import REWRITES, Settings

# A search that was cut short is done again once this much more time could go to it.
_MUCH_MORE = 2


@dataclass(frozen=True)
class RememberedSearch:
    steps: tuple[AppliedPass, ...]
    record: PipelineRecord
    complete: bool
    length: float | None


class Memory:
    def __init__(self, root: Stage, settings: Settings, reader: AccessPattern) -> None:
        reading = (
            reader.direct,
            reader.distributed,
            reader.may_stop,
            reader.passes == 1,
            settings.memory,
            settings.cache is False,
            settings.cache is True,
        )
        self._subject = repr((fingerprint(root), sorted(settings.allow), sorted(settings.skip), reading))
        self._effort = [settings.budget, reader.passes or 0, reader.steps or 0, settings.thorough]
        self._tags = {stage.tag for stage in walk(root)}
        self.length: float | None = None

    def store(self, steps: Sequence[AppliedPass], record: PipelineRecord, complete: bool) -> None:
        stored = {
            "steps": [
                [step.name, step.end, {n: asdict(found) for n, found in step.surveys.items()}]
                for step in steps
            ],
            "record": asdict(record),
        }
        remembered.remember(
            self._subject, {**stored, "complete": complete, "effort": self._effort, "length": self.length}
        )

    def recall(self) -> RememberedSearch | None:
        if (stored := remembered.recall(self._subject)) is None:
            return None
        try:
            plan = _plan(stored)
            more_time = any(
                now > then * _MUCH_MORE for now, then in zip(self._effort, stored["effort"], strict=True)
            )
        except (AttributeError, KeyError, TypeError, ValueError):
            return None
        sound = all(step.name in REWRITES and step.end in self._tags for step in plan.steps)
        return plan if sound and (plan.complete or not more_time) else None


def _survey(stored: Any) -> Survey:
    cuts = [Cut(**cut) for cut in stored["cuts"]]
    return Survey(cuts, stored["examples"] and float(stored["examples"]), bool(stored["counted"]))


def _plan(stored: Any) -> RememberedSearch:
    decisions = tuple(Decision(**decision) for decision in stored["record"]["decisions"])
    return RememberedSearch(
        tuple(
            AppliedPass(str(name), int(end), (), {int(n): _survey(s) for n, s in found.items()})
            for name, end, found in stored["steps"]
        ),
        PipelineRecord(
            **{**stored["record"], "decisions": decisions, "stages_before": (), "stages_after": ()}
        ),
        bool(stored["complete"]),
        None if stored["length"] is None else float(stored["length"]),
    )
