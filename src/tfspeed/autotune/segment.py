"""Present one segment of a pipeline to the experiment engine."""

import contextlib
import functools
import itertools
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import tensorflow as tf

from tfspeed.autotune import stakes
from tfspeed.autotune.cache_survey import survey
from tfspeed.autotune.op_costs import costs_of_ops
from tfspeed.autotune.probe import Prober
from tfspeed.autotune.probe_timer import LEAST_WINDOW, ProbeTimer
from tfspeed.autotune.verify import Verifier, stage_identity
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.access_pattern import ASSUMED_EPOCHS, AccessPattern
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.analysis.target import Survey, TargetMachine
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.backend.lower import lower_checked
from tfspeed.compiler.compile import AppliedPass, CompiledPipeline, compile
from tfspeed.compiler.ir import Batch, Kind, Map, Op, Stage, Trait
from tfspeed.compiler.ir.stages import tagged
from tfspeed.compiler.passes.pruning.skip_branches import starts_slowly
from tfspeed.experiment.engine import rejecting_failures
from tfspeed.experiment.policy import Sampler
from tfspeed.experiment.statistics import Comparison
from tfspeed.failures import raises_failures
from tfspeed.internals.data import selfcheck
from tfspeed.machine.cpu import usable_cores
from tfspeed.refusal import Refusal
from tfspeed.runtime import memory
from tfspeed.runtime.cache import shared
from tfspeed.runtime.loaders.workers import worker_count

# The seconds for an element from which on ops are profiled and iterators spared, and batches are too.
_SLOW_SECONDS, _VERY_SLOW_SECONDS = 0.04, 0.3
_SHORTEST_STRETCH, _LONGEST_STRETCH, _ELEMENTS_IN_A_STRETCH = 0.12, 0.5, 1.5
_STRETCHES_OF_A_BASELINE = 3


def current_target(allocator: Allocator) -> TargetMachine:
    """Return this machine as the compiler sees it now, with the memory that the allocator's caches have."""
    return TargetMachine(
        free_bytes=memory.unclaimed(allocator.budget_bytes),
        free_with_idle_bytes=memory.unclaimed(allocator.budget_bytes, memory.reclaimable()),
        granted={cache: memory.claimed(storage) for cache, storage in allocator.storages.items()},
        kept=shared.claims(),
        cores=usable_cores(),
        workers=worker_count(),
        has_direct_calls=selfcheck.has_direct_calls(),
    )


@dataclass
class Segment:
    """Makes, verifies and times the candidates for the segment that ends at the tag `end`."""

    access: AccessPattern
    prober: Prober
    verifier: Verifier
    end: int | None
    length: float | None
    surveyor: Callable[..., Survey | None] = survey
    refusals: dict[str, tuple[Refusal, ...]] = field(default_factory=dict)
    lowered: dict[CompiledPipeline, tf.data.Dataset] = field(default_factory=dict)
    _timers: dict[Stage, ProbeTimer] = field(default_factory=dict)
    _last_timers: dict[CompiledPipeline, ProbeTimer] = field(default_factory=dict)
    _seconds: dict[CompiledPipeline, float] = field(default_factory=dict)  # for an element, as last measured
    _written: CompiledPipeline | None = None
    _costs: dict[Op, float] | None = None

    def apply(self, move: str, version: CompiledPipeline) -> CompiledPipeline | None:
        self.stop_reading()
        target, measure = (
            current_target(self.prober.allocator),
            functools.partial(self.surveyor, prober=self.prober),
        )
        candidate = compile(
            version, [AppliedPass(move, self.end)], self.access, target, measure, raises_failures()
        )
        self.refusals[move] = candidate.refusals[move]
        return None if candidate.steps is version.steps else candidate

    def check(self, candidate: CompiledPipeline) -> None:
        self.stop_reading()
        dataset = lower_checked(candidate.root, candidate.lifted, self.prober.allocator)
        self._start_workers(candidate.root)
        self.verifier.check(candidate.root)
        self.lowered[candidate] = dataset

    def rough_seconds(self, version: CompiledPipeline, for_trials: bool = False) -> float:
        """Return the seconds for each element, from one short reading."""
        timer = self._timer(self._end_of(version), self.length, LEAST_WINDOW)
        self._written, self._last_timers[version] = CompiledPipeline.as_written(version.lifted), timer
        if for_trials and timer.first.each >= _VERY_SLOW_SECONDS and not timer.samples:
            timer.count_first()
            timer.next_sample(_LONGEST_STRETCH)
        timer.stop()
        return self._seconds.setdefault(version, timer.first.each)

    @property
    def is_slow(self) -> bool:
        """Whether its elements take so long that a trial costs more than finding out if it could pay."""
        return (
            max(self._seconds.values(), default=0) > _SLOW_SECONDS and self.prober.budget.policy.weighs_cost
        )

    def costs_if_slow(self) -> Mapping[Op, float]:
        """Return the seconds of each op as written, for one element, where that is worth measuring."""
        if self._costs is None and self.is_slow and self._written is not None and self.prober.budget.has_room:
            self._costs = {}
            self.stop_reading()
            with contextlib.suppress(Refusal), rejecting_failures():
                self._costs = costs_of_ops(self._end_of(self._written), self.prober, LEAST_WINDOW)
        return self._costs or {}

    def share_at_stake(self, base: CompiledPipeline, candidate: CompiledPipeline) -> float | None:
        """Return the share of the base's time that the candidate could save at most, if that is known."""
        if not (costs := self.costs_if_slow()):
            return None
        written, before, after = map(
            self._end_of, (CompiledPipeline.as_written(base.lifted), base, candidate)
        )
        return stakes.share_at_stake(costs, written, before, after, batch_size(before) or 1)

    def keeps_all_cores_busy(self, version: CompiledPipeline) -> bool:
        timer = self._last_timers.get(version)
        return timer is not None and timer.keeps_all_cores_busy

    def passes_of(self, version: CompiledPipeline) -> set[str]:
        return {step.name for step in version.steps if step.end == self.end}

    def starts_slowly(self, version: CompiledPipeline) -> bool:
        return any(map(starts_slowly, barriers.segment(self._end_of(version))))

    def samplers(self, baseline: CompiledPipeline, candidate: CompiledPipeline) -> tuple[Sampler, Sampler]:
        ends, seconds = (self._end_of(baseline), self._end_of(candidate)), self._seconds.get(baseline, 0)
        size, rest = 1, 0.0
        if not self.is_slow:
            old, new = (self._timer(end, self.length) for end in ends)
            first, second = old.sample, new.sample
        elif seconds < _VERY_SLOW_SECONDS:
            old, new = (self._timer(end, self.length) for end in ends)
            first, second = _in_stretches(old, new, seconds)
        elif (examples := _before_a_shared_batch(*ends)) is not None:
            # Whole batches would take seconds, and what follows the batch is the same in both.
            size = batch_size(ends[0]) or 1
            old, new = (self._timer(end, self.length and self.length * size) for end in examples)
            first, second = _in_stretches(old, new, _SHORTEST_STRETCH)
            rest = max(seconds - size * statistics.median(old.samples), 0)
        else:
            old, new = (self._timer(end, self.length, _LONGEST_STRETCH) for end in ends)
            first, second = _from_first_readings(old, new)
        self._last_timers.update({baseline: old, candidate: new})
        return self._noting(baseline, first, size, rest), self._noting(candidate, second, size, rest)

    def first_readings(self, baseline: CompiledPipeline, candidate: CompiledPipeline) -> Comparison:
        """Compare two versions by one reading of each, where each more would take seconds to start."""
        old, new = (
            self._timer(self._end_of(v), self.length, LEAST_WINDOW).first for v in (baseline, candidate)
        )
        self.stop_reading()
        self._seconds[candidate] = new.each
        return Comparison((old.with_start(self.length),), (new.with_start(self.length),))

    def stop_reading(self) -> None:
        for timer in self._timers.values():
            timer.stop()

    def _noting(
        self, version: CompiledPipeline, sample: Sampler, times: float = 1, more: float = 0
    ) -> Sampler:
        startup = sum(w.startup_seconds for w in self.prober.allocator.workers_in(self._end_of(version)))
        more += startup / (self.access.elements(self.length) or ASSUMED_EPOCHS * (self.length or 100))

        def noted() -> float:
            self._seconds[version] = sample() * times + more
            return self._seconds[version]

        return noted

    def _end_of(self, version: CompiledPipeline) -> Stage:
        return tagged(version.root, self.end)

    def _start_workers(self, end: Stage) -> None:
        for workers in self.prober.allocator.workers_in(end):
            workers.start(self.prober.budget)

    def _timer(self, end: Stage, length: float | None, first_window: float = 0) -> ProbeTimer:
        self.stop_reading()
        if end not in self._timers:
            self._start_workers(end)
            self._timers[end] = ProbeTimer(end, self.prober, length, first_window)
        return self._timers[end]


def _in_stretches(old: ProbeTimer, new: ProbeTimer, seconds: float) -> tuple[Sampler, Sampler]:
    """Return samplers that each read on in one iterator, where starting one costs as much as a sample."""
    window, positions = max(_ELEMENTS_IN_A_STRETCH * seconds, _SHORTEST_STRETCH), itertools.count()

    def of_baseline(position: int) -> float:
        if position >= len(old.samples):
            new.stop()
            for _ in range(_STRETCHES_OF_A_BASELINE):
                old.next_sample(window)
            old.stop()
        return old.samples[position]

    of_baseline(0)
    return lambda: of_baseline(next(positions)), lambda: new.next_sample(window)


def _from_first_readings(old: ProbeTimer, new: ProbeTimer) -> tuple[Sampler, Sampler]:
    """Return samplers for elements so slow that each version gets one iterator. The old one's has ended."""
    old.count_first()
    new.count_first()
    later = (new.next_sample(_LONGEST_STRETCH) for _ in itertools.count())
    return itertools.cycle(old.samples).__next__, itertools.chain(new.samples[:], later).__next__


def _before_a_shared_batch(old: Stage, new: Stage) -> tuple[Stage, Stage] | None:
    """Return what each version batches, under its options, if they are the same from that batch on."""
    if len(old.inputs) != 1 or len(new.inputs) != 1 or stage_identity(old) != stage_identity(new):
        return None
    if isinstance(old, Batch):
        return old.source, new.source
    if not (isinstance(old, Map) or old.has(Trait.KEEPS_ORDER)) or barriers.is_barrier(old):
        return None
    found = _before_a_shared_batch(old.source, new.source)
    return (
        found
        if found is None or old.kind is not Kind.OPTIONS
        else (old.reading(found[0]), new.reading(found[1]))
    )
