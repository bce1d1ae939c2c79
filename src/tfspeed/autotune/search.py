"""Find the fastest version of a dataset within a budget, or recall it from an earlier run."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import tensorflow as tf

from tfspeed.autotune import search_policy
from tfspeed.autotune.lengths import estimated_length
from tfspeed.autotune.loaders.permission import Permission
from tfspeed.autotune.probe import Prober
from tfspeed.autotune.segment import Segment, current_target
from tfspeed.autotune.verify import Verifier
from tfspeed.compiler.analysis import barriers, buffers
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.analysis.fingerprint import fingerprint
from tfspeed.compiler.analysis.target import Survey
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.backend.lower import lower_checked
from tfspeed.compiler.compile import AppliedPass, CompiledPipeline, compile
from tfspeed.compiler.frontend.lift import lift
from tfspeed.compiler.ir.stages import Stage, caches_in, describe, walk
from tfspeed.experiment.budget import Budget, run_within
from tfspeed.experiment.decisions import declined, kept_with, of_trial, short_job
from tfspeed.experiment.engine import Trial
from tfspeed.experiment.search import Search, SearchResult
from tfspeed.internals.data import datasets, selfcheck
from tfspeed.optimized import epochs
from tfspeed.optimized.dataset import CompiledDataset
from tfspeed.place import Place
from tfspeed.refusal import Refusal
from tfspeed.report import terminal
from tfspeed.report.entries import Decision, PipelineRecord
from tfspeed.runtime import memory
from tfspeed.settings import REWRITES, Settings

_SHARE_BEFORE_CLEANUP = 0.97  # of the budget


@dataclass(frozen=True)
class Outcome:
    dataset: tf.data.Dataset
    record: PipelineRecord
    complete: bool = False  # whether a larger budget would have tried nothing more
    before: Stage | None = None
    after: Stage | None = None


@dataclass(frozen=True)
class PipelineChoice:
    """Holds what another run needs to make the same version of a pipeline without measuring."""

    passes: tuple[tuple[str, int | None, dict[int, Survey]], ...] = ()  # the fields of each `AppliedPass`
    length: float | None = None
    stand_in: bool = False  # whether made-up data stood in for a source


def known_length(dataset: tf.data.Dataset) -> float | None:
    """Return infinity if the length is unknown, and None for a dataset that exists only in a traced graph."""
    if not datasets.is_eager(dataset):
        return None
    with tf.init_scope():
        length = int(dataset.cardinality())
    return length if length >= 0 else math.inf


def search(
    dataset: tf.data.Dataset, settings: Settings, access: AccessPattern, quiet: bool = False
) -> Outcome:
    """Return the fastest version that was found, which is the dataset itself if nothing is faster."""
    memory.collect_dropped_caches()
    budget = Budget(settings.budget * _SHARE_BEFORE_CLEANUP)
    access = replace(access, allow=settings.allow, cache=settings.cache)
    driver = Search(PipelineChoice(), budget)
    work = _PipelineSearch(settings, access, driver, Outcome(dataset, PipelineRecord(access.use, "", "")))
    if known_length(dataset) is not None:
        try:
            with terminal.progress(not quiet) as show:
                seconds = max(budget.seconds, 1e-9)
                run_within(budget, work.run, lambda: show(work.status, budget.spent / seconds))
        except BaseException:
            work.permission.close()
            raise
    outcome = work.outcome
    before, after = ("" if root is None else describe(root) for root in (outcome.before, outcome.after))
    if (fault := work.permission.close(outcome.after, outcome.dataset)) is not None:
        release(outcome)
        record = PipelineRecord(access.use, before, before, (fault,), budget.spent)
        return Outcome(dataset, record, True, outcome.before, outcome.before)
    result = driver.finish()
    if driver.has_tried and outcome.after is not None and caches_in(outcome.after):
        memory.release_to_system()
    record = replace(_record(result, access), before=before, after=after, remembered=driver.is_remembered)
    return replace(outcome, record=replace(record, search_seconds=budget.spent), complete=result.complete)


def release(outcome: Outcome) -> None:
    """Give up the memory that was set aside for an outcome that will not be read."""
    memory.claim(outcome.dataset, 0)
    if isinstance(outcome.dataset, CompiledDataset):
        for storage in outcome.dataset.compilation.storages:
            storage.leave_budget()


def _record(result: SearchResult[PipelineChoice], access: AccessPattern) -> PipelineRecord:
    return PipelineRecord(
        *(access.use, "", "", result.decisions),
        seconds_before=result.seconds_before,
        seconds_after=result.seconds_after,
        elements=None if result.seconds_before is None else access.elements(result.choice.length),
        stand_in=result.choice.stand_in,
    )


@dataclass
class _PipelineSearch:
    """Runs in a thread that may be abandoned at any moment, so `outcome` is always fit to be used."""

    settings: Settings
    access: AccessPattern
    driver: Search[PipelineChoice]
    outcome: Outcome
    status: str = "reading the pipeline"
    _best: CompiledPipeline = field(init=False)

    def __post_init__(self) -> None:
        self.allocator = Allocator(self.settings.memory)
        self.permission = Permission(self.allocator)

    def run(self) -> None:
        selfcheck.require_supported()
        lifted, refused = self.permission.apply(lift(self.outcome.dataset), self.access, self.driver.budget)
        self.driver.add(*refused)
        self._best = CompiledPipeline.as_written(lifted)
        self.outcome = replace(self.outcome, before=lifted.root, after=lifted.root)
        if (found := self._recall(lifted.root)) is not None and self._replay(found):
            return
        prober = Prober(self.driver.budget, allocator=self.allocator)
        verifier = Verifier(lifted.root, prober)
        try:
            for end in barriers.segment_ends(lifted.root):
                if any(stage.functions or stage.inputs for stage in barriers.segment(end)):
                    length = estimated_length(end, prober)
                    self._improve(Segment(self.access, prober, verifier, end.tag, length), end)
        finally:
            prober.release()
        self.driver.reach_the_end()

    def _recall(self, root: Stage) -> SearchResult[PipelineChoice] | None:
        settings, access = self.settings, self.access
        reading = (access.direct, access.distributed, access.may_stop, access.epochs == 1)
        room = (settings.memory, settings.cache is False, settings.cache is True)
        key = repr((fingerprint(root), sorted(settings.allow), sorted(settings.skip), reading, room))
        effort = [settings.budget, access.epochs or 0, access.steps or 0, settings.thorough]
        if (found := self.driver.recall(key, effort)) is None:
            return None
        tags = {stage.tag for stage in walk(root)}
        fits = all(name in REWRITES and end in tags for name, end, _ in found.choice.passes)
        return found if fits else None

    def _replay(self, found: SearchResult[PipelineChoice]) -> bool:
        """Apply the passes that an earlier run kept. Return false if one of them no longer applies."""
        record = _record(found, self.access)
        saves_little = record.seconds_saved is not None and record.seconds_saved < search_policy.TRIAL_SECONDS
        if found.choice.passes and saves_little and self.driver.budget.policy.weighs_cost:
            self.driver.add(short_job((record.elements or 0) * (record.seconds_before or 0)))
            return True
        if steps := [AppliedPass(*fields) for fields in found.choice.passes]:
            again = compile(self._best, steps, self.access, current_target(self.allocator))
            if len(again.steps) < len(steps):
                return False
            self._adopt(again, lower_checked(again.root, again.lifted, self.allocator))
        self.driver.resume(found)
        return True

    def _improve(self, segment: Segment, end: Stage) -> None:
        """Time the segment that ends with `end`, and try the passes on it if the job can repay that."""
        driver, last = self.driver, end is self._best.lifted.root
        self.status = "timing the pipeline as written"
        try:
            memory.require_room_to_search(buffers.largest_element_bytes(barriers.segment(end)))
            seconds = segment.rough_seconds(self._best)
        except Refusal as refusal:
            driver.add(declined("all", refusal, end.place))
            return
        if last:
            choice = replace(driver.result.choice, length=segment.length)
            driver.update(choice=choice, seconds_before=seconds, seconds_after=seconds)
        at_stake = search_policy.input_seconds(end, seconds, segment.length, self.access, last)
        if not driver.budget.policy.weighs_cost:
            at_stake = math.inf
        if at_stake < search_policy.LEAST_SECONDS:
            if last:
                driver.add(short_job(at_stake))
            return
        moves = [move for move in search_policy.MOVES if move.name not in self.settings.skip]
        self.status = "trying rewrites"
        at_stake = math.inf if self.settings.thorough else at_stake
        policy = search_policy.SearchPolicy(segment, driver.budget, at_stake)

        def describe_trials(trials: Sequence[Trial[CompiledPipeline]]) -> tuple[Decision, ...]:
            self.status = f"tried {trials[-1].move}" if trials else self.status
            driver.update(choice=replace(driver.result.choice, stand_in=segment.prober.stood_in))
            return decisions_of(trials, segment.refusals)

        keep = functools.partial(self._keep, segment)
        driver.follow(policy.trials(self._best, moves), keep, describe_trials, last)
        if last and policy.stopped_early:
            driver.add(short_job(policy.at_stake))

    def _keep(self, segment: Segment, version: CompiledPipeline) -> PipelineChoice:
        self.driver.budget.check()  # If it is spent, the caller has gone on with the version before.
        self._best = version
        self._adopt(version, segment.lowered[version])
        passes = tuple((step.name, step.end, dict(step.surveys)) for step in version.steps)
        return replace(self.driver.result.choice, passes=passes)

    def _adopt(self, version: CompiledPipeline, lowered: tf.data.Dataset) -> None:
        memory.claim(self.outcome.dataset, 0)
        dataset = epochs.optimized(version, lowered, self.allocator)
        self.outcome = replace(self.outcome, dataset=dataset, after=version.root)


def decisions_of(
    trials: Sequence[Trial[CompiledPipeline]], refusals: Mapping[str, Sequence[Refusal]]
) -> tuple[Decision, ...]:
    """Return one decision for each rewrite that was tried, then the refusals."""
    tried: dict[str, Decision] = {}
    for trial in trials:
        tried.update((decision.rewrite, decision) for decision in _for_each_pass(trial, tried))
    refused = (declined(name, refusal) for name, group in refusals.items() for refusal in group)
    # Two passes often decline a map for one reason.
    return (*tried.values(), *{(d.code, d.reason, d.file, d.line): d for d in refused}.values())


def _for_each_pass(trial: Trial[CompiledPipeline], earlier: Mapping[str, Decision]) -> Iterator[Decision]:
    steps = trial.candidate.steps if trial.candidate else (AppliedPass(trial.move),)
    own = steps[-1]
    decision = of_trial(trial, _summary(own), _place(own))
    beneath = [step for step in steps[:-1] if step.end == own.end]
    if trial.kept:
        for step in beneath:
            if step.name not in earlier or earlier[step.name].outcome != "kept":
                reason = f"{_summary(step)}; it pays together with {own.name}"
                yield kept_with(step.name, reason, _place(step))
    elif unreported := [step.name for step in beneath if step.name not in earlier]:
        decision = replace(decision, reason=f"{decision.reason}; it was tried with {', '.join(unreported)}")
    yield decision


def _summary(step: AppliedPass) -> str:
    return "; ".join(dict.fromkeys(rewrite.summary for rewrite in step.rewrites))


def _place(step: AppliedPass) -> Place | None:
    return next((rewrite.place for rewrite in step.rewrites if rewrite.place), None)
