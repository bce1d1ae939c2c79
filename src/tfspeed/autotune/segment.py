"""One segment of a pipeline, as the experiment engine sees it."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import tensorflow as tf

from tfspeed.autotune import probe_caches
from tfspeed.autotune.cache_survey import survey
from tfspeed.autotune.loaders import calls
from tfspeed.autotune.probe import Prober, if_there_is_room
from tfspeed.autotune.timing import paced
from tfspeed.autotune.verify import Verifier
from tfspeed.compiler.analysis.access_pattern import AccessPattern
from tfspeed.compiler.analysis.barriers import segment
from tfspeed.compiler.analysis.caching.sites import Site, Survey, site_at
from tfspeed.compiler.analysis.facts import analyse, batch_size
from tfspeed.compiler.backend.lower import lower, needs_serializing
from tfspeed.compiler.frontend.lift import Lifted
from tfspeed.compiler.ir.stages import Source, Stage, tagged, walk
from tfspeed.compiler.passes.order import Applied, apply_pass
from tfspeed.compiler.rewriting.proposal import Rewrite
from tfspeed.experiment.policy import Sampler
from tfspeed.internals.data import datasets
from tfspeed.refusal import Refusal
from tfspeed.runtime import memory
from tfspeed.runtime.cache.store import stores_of

_ASSUMED_PASSES = 10
_MOST_SERIALIZED_BYTES = 1 << 30
_LEAST_WINDOW, _MOST_WINDOW = 0.04, 0.08  # seconds for one sample, after its first element
# From here on an element outweighs the start of its pass, and one is enough for a sample.
_SLOW_SECONDS = 0.36


@dataclass(frozen=True)
class AppliedPass:
    """A pass, applied to the segment that ends at a tag."""

    name: str
    end: int | None
    rewrites: tuple[Rewrite, ...] = ()
    # What was measured for it, by the position of each stage in a walk of the pipeline.
    surveys: Mapping[int, Survey] = field(default_factory=dict)

    def apply(self, root: Stage, access: AccessPattern) -> Applied:
        observed = {stage: self.surveys[n] for n, stage in enumerate(walk(root)) if n in self.surveys}
        return apply_pass(self.name, root, access, self.end, observed)


@dataclass(frozen=True, eq=False)
class Version:
    root: Stage
    steps: tuple[AppliedPass, ...] = ()


@dataclass
class Segment:
    lifted: Lifted
    access: AccessPattern
    prober: Prober
    verifier: Verifier
    end: int | None
    length: float | None
    refusals: dict[str, tuple[Refusal, ...]] = field(default_factory=dict)
    lowered: dict[Version, tf.data.Dataset] = field(default_factory=dict)
    _glanced: dict[Version, float] = field(default_factory=dict)  # seconds for each element
    _samplers: dict[Version, Sampler] = field(default_factory=dict)

    def apply(self, move: str, version: Version) -> Version | None:
        step = AppliedPass(move, self.end, surveys=self._surveys(version.root) if move == "cache" else {})
        applied = step.apply(version.root, self.access)
        # A candidate's cache has its share of the memory again if the candidate is kept.
        for store in set(stores_of(applied.root)).difference(stores_of(version.root)):
            memory.claim(store, 0)
        self.refusals[move] = applied.refusals
        if not applied.rewrites:
            return None
        return Version(applied.root, (*version.steps, replace(step, rewrites=applied.rewrites)))

    def _surveys(self, root: Stage) -> dict[int, Survey]:
        facts, own, found = analyse(root, self.access), set(segment(tagged(root, self.end))), {}
        for position, stage in enumerate(walk(root)):
            site = site_at(stage, facts) if stage in own else None
            if isinstance(site, Site) and (measured := survey(site, self.prober)) is not None:
                found[position] = measured
        return found

    def check(self, candidate: Version) -> None:
        dataset = lower_checked(candidate.root, self.lifted)
        for workers in calls.workers_in(candidate.root):
            workers.start(self.prober.budget)
        self.verifier.check(candidate.root)
        self.lowered[candidate] = dataset

    def rough_seconds(self, version: Version) -> float:
        """For each element."""
        self.sampler(version, _LEAST_WINDOW)
        return self._glanced[version]

    def samplers(self, baseline: Version, candidate: Version) -> tuple[Sampler, Sampler]:
        return self.sampler(baseline), self.sampler(candidate)

    def sampler(self, version: Version, glance: float = 0) -> Sampler:
        if version not in self._samplers:
            budget = self.prober.budget
            end = tagged(version.root, self.end)
            probe = self.prober.for_timing(end)
            # The first iterator pays for tf.data's own graph rewrites, for compiling and for filling caches.
            to_fill = max((6 * probe_caches.timing_keys(store) for store in stores_of(end)), default=0)
            least = max(to_fill // (batch_size(end) or 1), 1)
            # Each sample has its own iterator. One that lived on would fill its buffers in the rival's turn.
            start = functools.partial(datasets.flat_iterator, probe)
            self._glanced[version] = paced(
                lambda: map(if_there_is_room, start()), glance, None, budget, budget.seconds / 5, least
            )
            patience = 0 if self._glanced[version] > _SLOW_SECONDS else math.inf
            startup = sum(workers.startup_seconds for workers in calls.workers_in(end))
            share = startup / (self.access.elements(self.length) or _ASSUMED_PASSES * (self.length or 100))
            self._samplers[version] = lambda: (
                paced(start, self._window, self.length, budget, patience) + share
            )
        return self._samplers[version]

    @property
    def _window(self) -> float:
        return min(max(self.prober.budget.seconds / 100, _LEAST_WINDOW), _MOST_WINDOW)


def lower_checked(root: Stage, lifted: Lifted) -> tf.data.Dataset:
    """The real dataset. Building it reads nothing."""
    for stage in walk(root):
        if stage not in lifted.written and needs_serializing(stage) and too_large_to_serialize(stage, lifted):
            raise Refusal(
                "too-large", "taking over the state of a shuffle or cache would copy the arrays before it"
            )
    dataset = lower(root, lifted.written)
    if int(dataset.cardinality()) != lifted.root.length:
        raise Refusal("differs", "it has another cardinality")
    return dataset


def too_large_to_serialize(stage: Stage, lifted: Lifted) -> bool:
    written = next(other for other in lifted.written if other.owner is stage.owner)
    tensors = [
        t
        for source in walk(written)
        if isinstance(source, Source)
        for t in datasets.source_tensors(source.owner)
    ]
    size = sum(t.shape.num_elements() * t.dtype.size for t in tensors if tf.is_tensor(t))
    return bool(size > min(_MOST_SERIALIZED_BYTES, memory.available() // 8))
