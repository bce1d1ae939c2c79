"""Keep the best version that a search has found so far, and word the record of that search."""

from dataclasses import dataclass, replace
from typing import cast

import tensorflow as tf

from tfspeed.autotune.choice import PipelineChoice, record_of
from tfspeed.autotune.plans import applying, entries
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.compile import CompiledPipeline
from tfspeed.compiler.frontend.lift import Lifted
from tfspeed.compiler.ir.stages import Stage, describe
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.decisions import with_times
from tfspeed.experiment.search import Search
from tfspeed.experiment.statistics import Comparison
from tfspeed.optimized import epochs
from tfspeed.optimized.dataset import CompiledDataset
from tfspeed.plan.pipelines import PlannedPipeline
from tfspeed.report.entries import Decision, PipelineRecord
from tfspeed.runtime import memory
from tfspeed.settings import Settings


@dataclass(frozen=True)
class Outcome:
    dataset: tf.data.Dataset
    record: PipelineRecord
    complete: bool = False  # whether a larger budget would have tried nothing more
    before: Stage | None = None
    after: Stage | None = None


def release(outcome: Outcome) -> None:
    """Give up the memory that was set aside for an outcome that will not be read."""
    memory.claim(outcome.dataset, 0)
    if isinstance(outcome.dataset, CompiledDataset):
        for storage in outcome.dataset.compilation.storages:
            storage.leave_budget()


class Standing:
    """Holds where one search stands. Its thread may be abandoned, so the outcome is always fit to be used."""

    def __init__(
        self, dataset: tf.data.Dataset, settings: Settings, access: AccessPattern, budget: Budget
    ) -> None:
        self.written, self.settings, self.access = dataset, settings, access
        self.driver, self.allocator = Search(PipelineChoice(), budget), Allocator(settings.memory)
        self.outcome = Outcome(dataset, PipelineRecord(access.use, "", ""))
        self.best = cast(CompiledPipeline, None)  # until the dataset has been read
        self.followed: PlannedPipeline | None = None  # the plan's entry, once it has been applied
        self.remarks: tuple[str, ...] = ()  # on the plan

    def begin(self, lifted: Lifted) -> None:
        self.best = CompiledPipeline.as_written(lifted)
        self.outcome = replace(self.outcome, dataset=self.written, before=lifted.root, after=lifted.root)

    def adopt(self, version: CompiledPipeline, lowered: tf.data.Dataset) -> None:
        memory.claim(self.outcome.dataset, 0)
        dataset = epochs.optimized(version, lowered, self.allocator)
        dataset.access = self.access
        self.best, self.outcome = version, replace(self.outcome, dataset=dataset, after=version.root)

    def withdraw(self, times: Comparison, reason: str) -> None:
        """Go back to the pipeline as written, which these times have shown to be no slower."""
        release(self.outcome)
        self.begin(self.best.lifted)
        result = self.driver.result
        decisions = (
            with_times(replace(each, outcome="rejected", code="not-faster", reason=reason), times)
            if each.outcome == "kept"
            else each
            for each in result.decisions
        )
        choice = replace(result.choice, passes=())
        self.driver.update(choice=choice, decisions=tuple(decisions), seconds_after=result.seconds_before)
        self.driver.has_tried = True

    def recorded(self, spent: float) -> Outcome:
        """Remember the result as it stands after so many seconds of searching, and return it."""
        outcome, result = self.outcome, self.driver.finish()
        before, after = ("" if root is None else describe(root) for root in (outcome.before, outcome.after))
        for remark in self.remarks:
            applying.tell(self.settings, remark)
        entry = self.followed
        if entry is None and self.best is not None:
            entry = entries.entry_of(self.best, result, self.access, result.choice.length)
        record = replace(
            record_of(result, self.access),
            before=before,
            after=after,
            search_seconds=spent,
            remembered=self.driver.is_remembered,
            planned=self.followed is not None,
            plan_entries=() if entry is None else (entry,),
        )
        return replace(outcome, record=record, complete=result.complete)

    def given_up(self, fault: Decision, spent: float) -> Outcome:
        """Return the pipeline as written, with a record that has only this fault."""
        release(outcome := self.outcome)
        before = "" if outcome.before is None else describe(outcome.before)
        record = PipelineRecord(self.access.use, before, before, (fault,), spent)
        return Outcome(self.written, record, True, outcome.before, outcome.before)
