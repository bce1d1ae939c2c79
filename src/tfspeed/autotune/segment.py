"""Present one segment of a pipeline to the experiment engine."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import tensorflow as tf

from tfspeed.autotune.cache_survey import survey
from tfspeed.autotune.probe import Prober, recurring_examples, require_room_for
from tfspeed.autotune.timing import seconds_per_element
from tfspeed.autotune.verify import Verifier
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.analysis.facts import batch_size
from tfspeed.compiler.analysis.target import Survey, TargetMachine
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.backend.lower import lower_checked
from tfspeed.compiler.compile import AppliedPass, CompiledPipeline, compile
from tfspeed.compiler.ir.stages import tagged
from tfspeed.experiment.policy import Sampler
from tfspeed.failures import raises_failures
from tfspeed.internals.data import datasets, selfcheck
from tfspeed.machine.cpu import usable_cores
from tfspeed.refusal import Refusal
from tfspeed.runtime import memory
from tfspeed.runtime.cache import shared
from tfspeed.runtime.loaders.workers import worker_count

_ASSUMED_EPOCHS = 10
_LEAST_WINDOW, _MOST_WINDOW = 0.04, 0.08  # seconds for one sample, after its first element
# From here on an element outweighs the start of its epoch, and one is enough for a sample.
_SLOW_SECONDS = 0.36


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
    _first_timing: dict[CompiledPipeline, float] = field(default_factory=dict)  # seconds for each element
    _samplers: dict[CompiledPipeline, Sampler] = field(default_factory=dict)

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
        for workers in self.prober.allocator.workers_in(candidate.root):
            workers.start(self.prober.budget)
        self.verifier.check(candidate.root)
        self.lowered[candidate] = dataset

    def rough_seconds(self, version: CompiledPipeline) -> float:
        """Return the seconds for each element, from one short reading."""
        self.sampler(version, _LEAST_WINDOW)
        return self._first_timing[version]

    def samplers(self, baseline: CompiledPipeline, candidate: CompiledPipeline) -> tuple[Sampler, Sampler]:
        return self.sampler(baseline), self.sampler(candidate)

    def sampler(self, version: CompiledPipeline, first_window: float = 0) -> Sampler:
        if version not in self._samplers:
            budget = self.prober.budget
            end = tagged(version.root, self.end)
            probe = self.prober.for_timing(end)
            # The first iterator pays for tf.data's own graph rewrites, for compiling and for filling caches.
            # A file gets its stamp when it is read for the second time.
            to_fill = 3 * recurring_examples(end)
            least = max(to_fill // (batch_size(end) or 1), 1)
            # Each sample has its own iterator. One that lived on would fill its buffers between its turns.
            start = functools.partial(datasets.flat_iterator, probe)
            self._first_timing[version] = seconds_per_element(
                lambda: map(require_room_for, start()), first_window, None, budget, budget.seconds / 5, least
            )
            slow_seconds = 0 if self._first_timing[version] > _SLOW_SECONDS else math.inf
            startup = sum(workers.startup_seconds for workers in self.prober.allocator.workers_in(end))
            elements = self.access.elements(self.length) or _ASSUMED_EPOCHS * (self.length or 100)
            self._samplers[version] = lambda: (
                seconds_per_element(start, self._window, self.length, budget, slow_seconds)
                + startup / elements
            )
        return self._samplers[version]

    @property
    def _window(self) -> float:
        return min(max(self.prober.budget.seconds / 100, _LEAST_WINDOW), _MOST_WINDOW)
