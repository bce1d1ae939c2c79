"""The script's calls of a model, as one worker sees them."""

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from tfspeed.cluster.worker import Worker
from tfspeed.report.parts.launch import CallRecord
from tfspeed.report.record import Decision
from tfspeed.training.plan.settings import Plan

if TYPE_CHECKING:
    from tfspeed.cluster.recovery.identity import Identity

Way = Literal["split", "own-strategy", "alone"]


@dataclass(eq=False)
class Calls:
    """What the participants before and after the pipeline's search share."""

    worker: Worker
    plan: Plan
    ways: list[Way] = field(default_factory=list)  # of the calls under way, the outermost first
    made: int = 0
    identity: "Identity | None" = None  # of the fit under way, on a chief that keeps its backups
    own_replicas: int | None = None
    records: list[CallRecord] = field(default_factory=list)
    decisions: dict[object, Decision] = field(default_factory=dict)

    @property
    def way(self) -> Way:
        return self.ways[-1] if threading.current_thread() is threading.main_thread() else "alone"
