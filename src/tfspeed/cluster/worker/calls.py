"""The state of the script's calls of `fit`, `evaluate` and `predict` on one worker."""

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from tfspeed.cluster.worker.process import Worker
from tfspeed.report.entries import Decision
from tfspeed.report.parts.launch import CallRecord
from tfspeed.training.plan.settings import Plan

if TYPE_CHECKING:
    from tfspeed.cluster.recovery.identity import Identity

# A call is split among our replicas, left to the script's own strategy, or made by each worker alone.
Mode = Literal["split", "own-strategy", "alone"]


@dataclass(eq=False)
class CallState:
    """Holds what launch's two participants share: one comes before the input optimizer, and one after."""

    worker: Worker
    plan: Plan
    modes: list[Mode] = field(default_factory=list)  # of the calls under way, the outermost first
    made: int = 0
    identity: "Identity | None" = None  # of the fit under way, on a chief that keeps its backups
    own_replicas: int | None = None
    records: list[CallRecord] = field(default_factory=list)
    decisions: dict[object, Decision] = field(default_factory=dict)

    @property
    def mode(self) -> Mode:
        return self.modes[-1] if threading.current_thread() is threading.main_thread() else "alone"
