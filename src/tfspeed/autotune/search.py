"""Find the fastest version of a dataset within a budget, or recall it from an earlier run."""

import math
import statistics
from dataclasses import dataclass, field, replace

import tensorflow as tf

from tfspeed.autotune import decisions, remembered_search, search_policy
from tfspeed.autotune.lengths import estimated_length
from tfspeed.autotune.loaders.permission import Permission
from tfspeed.autotune.probe import Prober
from tfspeed.autotune.segment import AppliedPass, Segment, Version, lower_checked
from tfspeed.autotune.verify import Verifier
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.frontend.lift import Lifted, lift
from tfspeed.compiler.ir.stages import Stage, describe
from tfspeed.compiler.passes.concurrency import buffers
from tfspeed.compiler.passes.order import MOVES
from tfspeed.experiment.budget import Budget, run_within
from tfspeed.experiment.statistics import Comparison
from tfspeed.internals.data import datasets, selfcheck
from tfspeed.optimized import epochs
from tfspeed.refusal import Refusal
from tfspeed.report import terminal
from tfspeed.report.record import Decision, PipelineRecord
from tfspeed.runtime import memory
from tfspeed.runtime.cache.store import stores_of
from tfspeed.settings import Settings

_SHARE_BEFORE_TIDYING = 0.97  # of the budget


@dataclass(frozen=True)
class Outcome:
    dataset: tf.data.Dataset
    record: PipelineRecord
    complete: bool = False  # whether a larger budget would have tried nothing more
    before: Stage | None = None
    after: Stage | None = None


def known_length(dataset: tf.data.Dataset) -> float | None:
    """Infinite where it is not known, and None for a dataset that exists only in a graph being traced."""
    if not datasets.is_eager(dataset):
        return None
    with tf.init_scope():
        length = int(dataset.cardinality())
    return length if length >= 0 else math.inf


def search(
    dataset: tf.data.Dataset, settings: Settings, reader: AccessPattern, quiet: bool = False
) -> Outcome:
    """The dataset itself comes back where nothing is faster."""
    memory.collect_dropped_caches()
    budget = Budget(settings.budget * _SHARE_BEFORE_TIDYING)
    reader = replace(reader, allow=settings.allow, cache=settings.cache, memory=settings.memory)
    work = _Search(dataset, settings, reader, budget, Outcome(dataset, PipelineRecord(reader.use, "", "")))
    if known_length(dataset) is not None:
        try:
            with terminal.progress(not quiet) as show:
                run_within(
                    budget, work.run, lambda: show(work.doing, budget.spent / max(budget.seconds, 1e-9))
                )
        except BaseException:
            work.python.close()
            raise
    outcome = work.outcome
    if (fault := work.python.close(outcome.after, outcome.dataset)) is not None:
        release(outcome)
        record = PipelineRecord(
            reader.use, outcome.record.before, outcome.record.before, (fault,), budget.spent
        )
        return Outcome(dataset, record, True, outcome.before, outcome.before)
    record = outcome.record
    if (
        not outcome.complete
        and not record.remembered
        and not any(d.code in _TIME_CODES for d in record.decisions)
    ):
        record = replace(record, decisions=(*record.decisions, decisions.out_of_time(budget.spent)))
    if work.recollection is not None and not record.remembered and work.worth_remembering:
        work.recollection.store(work.steps, record, outcome.complete)
        if outcome.after is not None and stores_of(outcome.after):
            memory.hand_back()
    return replace(outcome, record=replace(record, search_seconds=budget.spent))


def release(outcome: Outcome) -> None:
    """Give up the memory set aside for an outcome that will not be read."""
    memory.claim(outcome.dataset, 0)
    for store in stores_of(outcome.after) if outcome.after else ():
        store.empty()


_TIME_CODES = ("out-of-time", "short-job")


@dataclass
class _Search:
    """Runs in a thread that may be abandoned at any moment, so `outcome` is always fit to be used."""

    dataset: tf.data.Dataset
    settings: Settings
    reader: AccessPattern
    budget: Budget
    outcome: Outcome
    doing: str = "reading the pipeline"
    recollection: remembered_search.Memory | None = None
    steps: tuple[AppliedPass, ...] = ()
    worth_remembering: bool = False
    python: Permission = field(default_factory=Permission)
    _best: Version = field(init=False)

    def run(self) -> None:
        selfcheck.require_supported()
        lifted, of_python = self.python.apply(lift(self.dataset), self.reader, self.budget)
        self._update(decisions=of_python)
        self._best = Version(lifted.root)
        self.outcome = replace(self.outcome, before=lifted.root, after=lifted.root)
        self._update(before=describe(lifted.root), after=describe(lifted.root))
        self.recollection = remembered_search.Memory(lifted.root, self.settings, self.reader)
        if (plan := self.recollection.recall()) is not None and self._replay(plan, lifted):
            return
        prober = Prober(self.budget)
        verifier = Verifier(lifted.root, prober)
        try:
            for end in barriers.segment_ends(lifted.root):
                if any(stage.functions or stage.inputs for stage in barriers.segment(end)):
                    length = estimated_length(end, prober)
                    self._improve(Segment(lifted, self.reader, prober, verifier, end.tag, length), end)
        finally:
            prober.release()
        self.outcome = replace(
            self.outcome, complete=not any(d.code in _TIME_CODES for d in self.outcome.record.decisions)
        )

    def _replay(self, plan: remembered_search.RememberedSearch, lifted: Lifted) -> bool:
        root, record = (
            lifted.root,
            replace(plan.record, elements=self.reader.elements(plan.length), search_seconds=0),
        )
        if (
            plan.steps
            and record.seconds_saved is not None
            and record.seconds_saved < search_policy.TRIAL_SECONDS
        ):
            self._add(decisions.short_job((record.elements or 0) * (record.seconds_before or 0)))
            return True
        for step in plan.steps:
            applied = step.apply(root, self.reader)
            if not applied.rewrites:
                return False
            root = applied.root
        if plan.steps:
            self._adopt(root, lower_checked(root, lifted), lifted)
        record = replace(record, use=self.reader.use, remembered=True, after=describe(root))
        self.outcome = replace(self.outcome, record=record, complete=plan.complete)
        return True

    def _improve(self, segment: Segment, end: Stage) -> None:
        last = end is segment.lifted.root
        self.doing = "timing the pipeline as written"
        try:
            memory.require_room_to_search(buffers.largest_element_bytes(barriers.segment(end)))
            seconds = segment.rough_seconds(self._best)
        except Refusal as rejection:
            self._add(Decision("all", "declined", rejection.code, str(rejection), **decisions.at(end.place)))
            return
        if last:
            assert self.recollection is not None
            self.recollection.length = segment.length
            self._update(
                seconds_before=seconds, seconds_after=seconds, elements=self.reader.elements(segment.length)
            )
        at_stake = search_policy.input_seconds(end, seconds, segment.length, self.reader, last)
        if at_stake < search_policy.LEAST_SECONDS:
            if last:
                self._add(decisions.short_job(at_stake))
            return
        self.worth_remembering = True
        moves = [move for move in MOVES if move.name not in self.settings.skip]
        earlier, trials = self.outcome.record.decisions, []
        self.doing = "trying rewrites"
        course = search_policy.SearchPolicy(
            segment, self.budget, math.inf if self.settings.thorough else at_stake
        )
        for trial in course.trials(self._best, moves):
            trials.append(trial)
            if self.budget.left <= 0 and trial.kept:
                return  # The caller has gone on with the version before.
            if trial.kept and trial.candidate is not None:
                self._keep(trial.candidate, segment, trial.comparison if last else None)
            self._update(
                decisions=earlier + decisions.of(trials, segment.refusals), stand_in=segment.prober.stood_in
            )
            self.doing = f"tried {trial.move}"
        self._update(decisions=earlier + decisions.of(trials, segment.refusals))
        if last and course.stopped_early:
            self._add(decisions.short_job(course.at_stake))

    def _keep(self, version: Version, segment: Segment, comparison: Comparison | None) -> None:
        first = not self.steps
        self._best, self.steps = version, version.steps
        record = replace(self.outcome.record, after=describe(version.root))
        if comparison is not None:
            if first:
                seconds = statistics.median(comparison.baseline)
                record = replace(record, seconds_before=seconds, seconds_after=seconds)
            record = replace(record, seconds_after=(record.seconds_after or 0) / (comparison.gain or 1))
        self._adopt(version.root, segment.lowered[version], segment.lifted)
        self.outcome = replace(self.outcome, record=record)

    def _adopt(self, root: Stage, lowered: tf.data.Dataset, lifted: Lifted) -> None:
        memory.claim(self.outcome.dataset, 0)
        fast = epochs.optimized(root, lowered, lifted)
        self.outcome = replace(self.outcome, dataset=fast, after=root)

    def _add(self, decision: Decision) -> None:
        self._update(decisions=(*self.outcome.record.decisions, decision))

    def _update(self, **changes: object) -> None:
        self.outcome = replace(self.outcome, record=replace(self.outcome.record, **changes))  # type: ignore[arg-type]
