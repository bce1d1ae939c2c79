"""Present one segment of a pipeline to the experiment engine."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from tfspeed.autotune import stakes
from tfspeed.autotune.cache_survey import survey
from tfspeed.autotune.op_costs import costs_of_ops
from tfspeed.autotune.probe import Prober, recurring_examples, require_room_for
from tfspeed.autotune.timing import seconds_per_element
from tfspeed.autotune.verify import Verifier, stage_identity
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.analysis.access_pattern import ASSUMED_EPOCHS, AccessPattern
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.analysis.target import Survey, TargetMachine
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.backend.lower import lower_checked
from tfspeed.compiler.compile import AppliedPass, CompiledPipeline, compile
from tfspeed.compiler.ir import Batch, Kind, Map, Op, Stage, Trait
from tfspeed.compiler.ir.stages import caches_in, tagged
from tfspeed.experiment.engine import rejecting_failures
from tfspeed.experiment.policy import Sampler
from tfspeed.experiment.statistics import Comparison
from tfspeed.failures import raises_failures
from tfspeed.internals.data import datasets, selfcheck
from tfspeed.machine import cgroups
from tfspeed.machine.cpu import allowed_cores, usable_cores
from tfspeed.refusal import Refusal
from tfspeed.runtime import memory
from tfspeed.runtime.cache import shared
from tfspeed.runtime.loaders.workers import worker_count

_LEAST_WINDOW, _MOST_WINDOW = 0.04, 0.08  # seconds for one sample, after its first element
_WINDOW_FOR_EXAMPLES = 0.2  # which differ more than batches do
_QUOTA_PERIOD = 0.1  # seconds, in each of which Linux grants a quota anew
_COSTLY_SECONDS, _SLOW_SECONDS = 0.04, 0.3  # for an element: worth a profile; worth sparing samples
_BUSY = 0.9  # of the cores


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
    _timers: dict[Stage, "_Timer"] = field(default_factory=dict)
    _seconds: dict[CompiledPipeline, float] = field(
        default_factory=dict
    )  # for each element, as last measured
    _written: CompiledPipeline | None = None
    _costs: dict[Op, float] | None = None

    def apply(self, move: str, version: CompiledPipeline) -> CompiledPipeline | None:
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
        dataset = lower_checked(candidate.root, candidate.lifted, self.prober.allocator)
        self._start_workers(candidate.root)
        self.verifier.check(candidate.root)
        self.lowered[candidate] = dataset

    def rough_seconds(self, version: CompiledPipeline) -> float:
        """Return the seconds for each element, from one short reading."""
        timer = self._timer(self._end_of(version), self.length, _LEAST_WINDOW)
        self._written = CompiledPipeline.as_written(version.lifted)
        return self._seconds.setdefault(version, timer.first)

    @property
    def is_slow(self) -> bool:
        """Whether its elements take so long that a trial costs more than finding out if it could pay."""
        return (
            max(self._seconds.values(), default=0) > _COSTLY_SECONDS and self.prober.budget.policy.weighs_cost
        )

    def costs_if_slow(self) -> Mapping[Op, float]:
        """Return the seconds of each op as written, for one element, where that is worth measuring."""
        if self._costs is None and self.is_slow and self._written is not None and self.prober.budget.has_room:
            self._costs = {}
            with contextlib.suppress(Refusal), rejecting_failures():
                self._costs = costs_of_ops(self._end_of(self._written), self.prober, _LEAST_WINDOW)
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
        timer = self._timers.get(self._end_of(version))
        return timer is not None and statistics.median(timer.busy_cores or [0]) >= _BUSY * min(
            usable_cores(), timer.quota
        )

    def samplers(self, baseline: CompiledPipeline, candidate: CompiledPipeline) -> tuple[Sampler, Sampler]:
        ends = self._end_of(baseline), self._end_of(candidate)
        is_very_slow = self._seconds.get(baseline, 0) > _SLOW_SECONDS
        if is_very_slow and (examples := _before_a_shared_batch(*ends)) is not None:
            # Whole batches would take seconds, and what follows the batch is the same in both.
            size = batch_size(ends[0]) or 1
            old, new = (self._timer(end, self.length and self.length * size) for end in examples)
            old.window = new.window = _WINDOW_FOR_EXAMPLES
            rest = max(self._seconds[baseline] - size * old.sample(), 0)
            return self._noting(baseline, old.sample, size, rest), self._noting(
                candidate, new.sample, size, rest
            )
        old, new = (self._timer(end, self.length) for end in ends)
        if not is_very_slow:
            return self._noting(baseline, old.sample), self._noting(candidate, new.sample)
        # A first reading is too quick if anything, since other stages work ahead while one is compiled.
        lost = (
            [new.first]
            if new.first > self._seconds[baseline] and caches_in(ends[0]) == caches_in(ends[1])
            else []
        )
        return self._noting(baseline, old.sampler_from(old.samples)), self._noting(
            candidate, new.sampler_from(lost)
        )

    def first_readings(self, baseline: CompiledPipeline, candidate: CompiledPipeline) -> Comparison:
        """Compare two versions by one reading of each, where each more would take seconds to start."""
        old, new = (
            self._timer(self._end_of(each), self.length, _LEAST_WINDOW) for each in (baseline, candidate)
        )
        self._seconds[candidate] = new.first
        return Comparison((old.first_with_its_start,), (new.first_with_its_start,))

    def sampler(self, version: CompiledPipeline) -> Sampler:
        return self._noting(version, self._timer(self._end_of(version), self.length).sample)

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

    def _timer(self, end: Stage, length: float | None, first_window: float = 0) -> "_Timer":
        if end not in self._timers:
            self._start_workers(end)
            self._timers[end] = _Timer(end, self.prober, length, first_window)
        return self._timers[end]


class _Timer:
    """Takes samples of one probe. Each has its own iterator: one that lived on would fill its buffers."""

    def __init__(self, end: Stage, prober: Prober, length: float | None, first_window: float) -> None:
        self._start = functools.partial(datasets.flat_iterator, prober.for_timing(end))
        self._length, self._budget, self.quota = length, prober.budget, _binding_quota()
        self.window = min(max(self._budget.seconds / 100, _LEAST_WINDOW), _MOST_WINDOW)
        self.samples: list[float] = []
        self.busy_cores: list[float] = []
        self._starts: list[float] = []
        # The first iterator pays for tf.data's own graph rewrites, for compiling and for filling caches.
        # A file gets its stamp when it is read for the second time.
        reads_files = any(op.type == "ReadFile" for cache in caches_in(end) for op in cache.body.ops)
        least = max((3 if reads_files else 1) * recurring_examples(end) // (batch_size(end) or 1), 1)
        self.first = seconds_per_element(
            lambda: map(require_room_for, self._start()),
            *(first_window, None, self._budget, self._budget.seconds / 5, least + bool(caches_in(end))),
            note_busy_cores=self.busy_cores.append,
            note_start=self._starts.append,
        )

    @property
    def first_with_its_start(self) -> float:
        return self.first + (sum(self._starts) / self._length if self._length else 0)

    def sample(self) -> float:
        window = self.window if math.isinf(self.quota) else max(self.window, _QUOTA_PERIOD)
        self.samples.append(
            seconds_per_element(
                *(self._start, window, self._length, self._budget, self._budget.seconds / 10),
                quota=self.quota,
                note_busy_cores=self.busy_cores.append,
            )
        )
        return self.samples[-1]

    def sampler_from(self, earlier: Sequence[float]) -> Sampler:
        """Return a sampler that gives these samples before it takes new ones."""
        left = list(earlier)
        return lambda: left.pop() if left else self.sample()


def _binding_quota() -> float:
    quota = cgroups.cpu_quota()
    return quota if quota is not None and quota < len(allowed_cores()) else math.inf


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
