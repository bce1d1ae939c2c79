"""Decide how much searching a job can repay, from the time that its input would take."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tfspeed.autotune.segment import Segment
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.compile import CompiledPipeline
from tfspeed.compiler.ir import Kind, Map, Stage, families, walk
from tfspeed.compiler.ir.stages import ops_in
from tfspeed.compiler.pass_list import PASSES
from tfspeed.compiler.passes.concurrency.parallel_map import runs_in_parallel
from tfspeed.compiler.passes.pruning.skip_branches import starts_slowly
from tfspeed.experiment import engine
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.engine import Move, Trial
from tfspeed.experiment.policy import Sampler
from tfspeed.machine.cpu import usable_cores
from tfspeed.refusal import Refusal

# No input that takes less repays the passes that remove work.
SECONDS_TO_COMPILE = 1.0
_SECONDS_FOR_AN_OP = 0.008  # to batch, write and verify it
# A cache saves nearly all of decoding. Batching saves about half, and may save nothing.
_STAKE_WITHOUT_DECODING = 5
# No rewrite can be built, verified and measured in less.
TRIAL_SECONDS = 0.8
# A first trial takes two to four seconds and may find nothing. An input that takes less would not repay it.
LEAST_SECONDS = 8.0
# Beside a running job, the first trial also times what was applied without one.
_SECONDS_WAITED = 20.0
# Up to this, the rewrites that take work away share one trial.
_SHORT_SECONDS = 100.0
# Of the input's time: what may go on a search that finds nothing, and on going on after a gain.
_SHARE_TO_RISK, _SHARE_AFTER_A_GAIN = 0.04, 0.1
# Of a slow pipeline's time: what a rewrite must touch to be tried in its turn, and to be tried at all.
_SHARE_TO_GO_FIRST, _LEAST_SHARE = 0.2, 0.03
# From these sizes of one example's results on, in all and for each op, the work outweighs the calls.
_HEAVY_BYTES, _BYTES_WORTH_A_CALL = 256 << 10, 64 << 10
_FEW_CORES = 4  # of which a batched map on one still beats a parallel one on all
_BATCHING = frozenset({"batch-map", "chunk-map"})
_FREE = families.names("Identity EnsureShape Reshape ExpandDims Squeeze")

MOVES = tuple(Move(each.name, each.stepping_stone, each.preparatory, each.once) for each in PASSES)
SAVING = frozenset(each.name for each in PASSES if each.saves_work)
_CONCURRENCY = frozenset(each.name for each in PASSES if each.folder == "concurrency") - SAVING
_SURE = frozenset({"cache", "crop-jpeg"})  # They only take work away, and no later pass has to repay them.
_STARTS_SOONER = "skip-branches"
_SAVING_CALLS = frozenset({"merge-maps"})  # which alone gains nothing where each call is slow
_PREPARATORY = _SAVING_CALLS | {each.name for each in PASSES if each.preparatory}


def seconds_that_repay_compiling(root: Stage) -> float:
    """Return how long the input as written must take, for removing its work to be worth the time."""
    ops = [op for stage in walk(root) for op in stage.all_ops()]
    decodes = any(op.type in families.FILE_READS or op.type.startswith("Decode") for op in ops)
    if any(map(starts_slowly, walk(root))):
        return SECONDS_TO_COMPILE + len(ops) * _SECONDS_FOR_AN_OP  # Skipping its branches is a sure gain.
    # A branch is traced again for its share of a batch, and inside each branch around it.
    branches = (body for op in ops if op.type in families.BRANCHES for body in op.bodies)
    size = len(ops) + 2 * sum(1 for body in branches for _ in body.all_ops())
    return SECONDS_TO_COMPILE + size * _SECONDS_FOR_AN_OP * (1 if decodes else _STAKE_WITHOUT_DECODING)


def repays_trials(alone: float, waited: float, has_removed_work: bool) -> bool:
    """Return whether trials are worth their time, where the input as written would take so long `alone`.

    The job is expected to spend the seconds `waited` on waiting for its present form.
    """
    return waited >= _SECONDS_WAITED or alone >= (_SHORT_SECONDS if has_removed_work else 2 * _SECONDS_WAITED)


def input_seconds(end: Stage, each: float, elements: float | None) -> float:
    """Return the job's seconds in a segment that takes so long for `each` element, or infinity if unknown."""
    if elements is None:
        return math.inf
    # A probe skips only a few elements, and the job makes all that it skips.
    skips = (stage for stage in barriers.segment(end) if stage.kind is Kind.SKIP and stage.length > 0)
    return elements * each * max((skip.source.length / skip.length for skip in skips), default=1)


def is_sure_gain(move: str, base: CompiledPipeline, candidate: CompiledPipeline) -> bool:
    """Return whether a rewrite that removes work needs no trial. Batching spares calls, and nothing else."""
    if move not in _BATCHING:
        return True
    stay = {op.done for op in ops_in(candidate.root)}
    moved = {
        op: stage.parallel
        for stage in walk(base.root)
        if isinstance(stage, Map)
        for op in stage.function.ops
        if op.done not in stay and not op.cache and op.type not in _FREE
    }
    size = sum(value.nbytes or 0 for op in moved for value in op.outputs)
    if size < _HEAVY_BYTES:
        return True
    # A whole batch of large examples no longer fits the processor's cache.
    if size / len(moved) >= _BYTES_WORTH_A_CALL:
        return False
    earlier = {function for stage in walk(base.root) for function in stage.functions.values()}
    new = (
        stage for stage in walk(candidate.root) if isinstance(stage, Map) and stage.function not in earlier
    )
    is_serial = not all(map(runs_in_parallel, new))
    return not (is_serial and any(moved.values()) and usable_cores() > _FEW_CORES)


@dataclass
class Selection:
    """Presents to the engine only those candidates of a segment that it `accepts`."""

    segment: Segment
    accepts: Callable[[str, CompiledPipeline, CompiledPipeline], bool]  # the move, its base and its candidate
    left_out: dict[tuple[str, CompiledPipeline], CompiledPipeline] = field(default_factory=dict)
    skipped: set[str] = field(default_factory=set)  # the moves of those, which no other base would change
    settled: set[tuple[str, CompiledPipeline]] = field(default_factory=set)  # moves that a base needs no more

    def apply(self, move: str, version: CompiledPipeline) -> CompiledPipeline | None:
        if move in self.skipped or (move, version) in self.settled:
            return None
        candidate = self.left_out.pop((move, version), None) or self.segment.apply(move, version)
        if candidate is None or self.accepts(move, version, candidate):
            return candidate
        self.left_out[move, version] = candidate
        self.skipped.add(move)
        return None

    def check(self, candidate: CompiledPipeline) -> None:
        self.segment.check(candidate)

    def samplers(self, baseline: CompiledPipeline, candidate: CompiledPipeline) -> tuple[Sampler, Sampler]:
        return self.segment.samplers(baseline, candidate)


@dataclass
class SearchPolicy:
    """Runs the trials of one segment, for as long as they are likely to be repaid."""

    segment: Segment
    budget: Budget
    at_stake: float  # the input's seconds, in the best version so far
    has_gained: bool = False
    stopped_early: bool = False
    _riders: set[str] = field(default_factory=set)  # the moves that wait to be measured with a later one

    def trials(self, best: CompiledPipeline, moves: Sequence[Move]) -> Iterator[Trial[CompiledPipeline]]:
        start = self.budget.spent
        aim = start + (_SHARE_AFTER_A_GAIN if self.has_gained else _SHARE_TO_RISK) * self.at_stake
        self.budget.aim_for(math.inf)
        if self.segment.starts_slowly(best):
            # Every later trial is spared that start, which leaves no time for a second reading either.
            first = [move for move in moves if move.name == _STARTS_SOONER]
            for trial in engine.together(self.segment, best, first, self.budget, is_timed=False):
                if trial.kept and trial.candidate is not None:
                    times = self.segment.first_readings(best, trial.candidate)
                    trial = replace(trial, comparison=times if (times.gain or 0) > 1 else trial.comparison)
                    best = trial.candidate or best
                yield trial
        if self.at_stake < _SHORT_SECONDS:
            saving = [move for move in moves if move.name in SAVING]
            for trial in engine.together(self.segment, best, saving, self.budget):
                yield trial
                if trial.kept and trial.candidate is not None:
                    best, moves = trial.candidate, [move for move in moves if move.name not in SAVING]
                    aim = self._after(trial, aim)
            # The next trial makes one move, and takes about half as long as the shared one did.
            self.stopped_early = aim - self.budget.spent < max(TRIAL_SECONDS, (self.budget.spent - start) / 2)
        if self.stopped_early:
            return
        self.budget.aim_for(aim)
        for trial in self._costliest_first(best, moves):
            yield trial
            if trial.kept:
                self.budget.aim_for(aim := self._after(trial, aim))
                self.stopped_early = aim - self.budget.spent < TRIAL_SECONDS
            if self.stopped_early:
                return

    def _costliest_first(
        self, best: CompiledPipeline, moves: Sequence[Move]
    ) -> Iterator[Trial[CompiledPipeline]]:
        """Try the moves in their order, but those that touch little of a slow pipeline's time afterwards."""
        if self.segment.is_slow:
            moves = [
                replace(move, preparatory=move.preparatory or move.name in _SAVING_CALLS) for move in moves
            ]
        selection = Selection(self.segment, functools.partial(self._could_pay, _SHARE_TO_GO_FIRST))
        tried: set[str] = set()
        for trial in engine.improve(selection, best, moves, self.budget, times_first=True, rides=self._rides):
            yield trial
            if trial.code == "out-of-time":
                return
            if trial.kept and trial.candidate is not None:
                best, self._riders = trial.candidate, self._riders - self.segment.passes_of(trial.candidate)
            else:
                tried.add(trial.move)
        later = (selection.skipped | self._riders) - tried - _CONCURRENCY
        rest = itertools.dropwhile(lambda move: move.name not in later, moves)
        # What has found nothing to change may find something once a move before it is made.
        again = [
            move for move in rest if move.name in later or (move.stepping_stone and move.name not in tried)
        ]
        selection.skipped, selection.settled = set(), {(m.name, best) for m in again if m.name not in later}
        selection.accepts = functools.partial(self._could_pay, _LEAST_SHARE)
        yield from engine.improve(selection, best, again, self.budget, times_first=True)

    def _could_pay(
        self, least: float, move: str, base: CompiledPipeline, candidate: CompiledPipeline
    ) -> bool:
        if not self.segment.is_slow or move in _PREPARATORY:
            return True
        if move in _CONCURRENCY:
            is_busy = self.segment.keeps_all_cores_busy(base)
            return not is_busy or self._decline(move, "the pipeline keeps every core busy already")
        if (share := self.segment.share_at_stake(base, candidate)) is None:
            return True
        # Where cores stand idle, a small share of the work may be all that one of them does.
        most = share * (1 if self.segment.keeps_all_cores_busy(base) else usable_cores())
        if most < _LEAST_SHARE:
            return self._decline(move, f"the ops that it changes take under {_LEAST_SHARE:.0%} of the time")
        return most >= least or move in _SURE

    def _rides(self, move: str, base: CompiledPipeline, candidate: CompiledPipeline) -> bool:
        """Return whether a candidate is better measured with the next move than by itself.

        So is a small and sure gain, and the batching of large examples, which pays only once compiled.
        """
        if not self.segment.is_slow or move not in _SURE | _BATCHING:
            return False
        share = self.segment.share_at_stake(base, candidate)
        rides = (
            (share or 1) < _SHARE_TO_GO_FIRST if move in _SURE else not is_sure_gain(move, base, candidate)
        )
        self._riders.update([move] * rides)
        return rides

    def _decline(self, move: str, reason: str) -> bool:
        self.segment.refusals[move] += (Refusal("no-gain", reason),)
        return False

    def _after(self, gain: Trial[CompiledPipeline], aim: float) -> float:
        """Return the time until which new trials may start, once this one has been kept."""
        self.at_stake /= gain.comparison.gain or 1
        repaid = _SHARE_AFTER_A_GAIN * self.at_stake
        return self.budget.spent if repaid < TRIAL_SECONDS else max(aim, self.budget.spent + repaid)
