"""Decide how much searching a job can repay, from the time that its input would take."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tfspeed.autotune.segment import Segment
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.compile import CompiledPipeline
from tfspeed.compiler.ir import Kind, Stage, families, walk
from tfspeed.compiler.pass_list import PASSES
from tfspeed.experiment import engine
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.engine import Move, Trial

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

MOVES = tuple(Move(each.name, each.stepping_stone, each.preparatory, each.once) for each in PASSES)
SAVING = frozenset(each.name for each in PASSES if each.saves_work)


def seconds_that_repay_compiling(root: Stage) -> float:
    """Return how long the input as written must take, for removing its work to be worth the time."""
    ops = [op for stage in walk(root) for op in stage.all_ops()]
    decodes = any(op.type in families.FILE_READS or op.type.startswith("Decode") for op in ops)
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


@dataclass
class SearchPolicy:
    """Runs the trials of one segment, for as long as they are likely to be repaid."""

    segment: Segment
    budget: Budget
    at_stake: float  # the input's seconds, in the best version so far
    has_gained: bool = False
    stopped_early: bool = False

    def trials(self, best: CompiledPipeline, moves: Sequence[Move]) -> Iterator[Trial[CompiledPipeline]]:
        start = self.budget.spent
        aim = start + (_SHARE_AFTER_A_GAIN if self.has_gained else _SHARE_TO_RISK) * self.at_stake
        self.budget.aim_for(math.inf)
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
        for trial in engine.improve(self.segment, best, moves, self.budget):
            yield trial
            if trial.kept:
                self.budget.aim_for(aim := self._after(trial, aim))
                self.stopped_early = aim - self.budget.spent < TRIAL_SECONDS
            if self.stopped_early:
                return

    def _after(self, gain: Trial[CompiledPipeline], aim: float) -> float:
        """Return the time until which new trials may start, once this one has been kept."""
        self.at_stake /= gain.comparison.gain or 1
        repaid = _SHARE_AFTER_A_GAIN * self.at_stake
        return self.budget.spent if repaid < TRIAL_SECONDS else max(aim, self.budget.spent + repaid)
