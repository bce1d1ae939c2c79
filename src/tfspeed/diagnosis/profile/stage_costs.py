"""Measure what each stage costs, by running it alone on a few of its real inputs held in memory."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import tensorflow as tf

from tfspeed.autotune.probe import Prober, in_memory_source, size_of
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.ir import Kind, Trait
from tfspeed.compiler.ir.stages import Filter, Map, Shuffle, Stage, mapped, walk
from tfspeed.diagnosis.profile.rates import time_reading
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets
from tfspeed.internals.data.datasets import Element
from tfspeed.refusal import Refusal

_WINDOW = 0.3
_SAMPLE, _SAMPLE_SECONDS = 32, 0.15
_TIMES_OVER = 100_000
# Asking for an element from Python takes about 40 µs, which must be small beside what is measured.
_SECONDS_BETWEEN_ASKS, _LONGEST_STRIDE = 2e-3, 256

CostOf = Callable[[tf.data.Dataset], tuple[float, float]]


@dataclass(frozen=True)
class StageMeasurement:
    """What a stage costs for each element at the end of the pipeline."""

    stage: Stage
    seconds: float
    cpu_seconds: float
    bytes: float
    first_epoch_only: bool
    alone: Stage = field(repr=False)  # the same work, on inputs in memory


def measure(
    root: Stage, prober: Prober, budget: Budget, cost: CostOf | None = None
) -> list[StageMeasurement]:
    """Measure the stages in the data's order. Samples shrink to fit the budget, and stop at three times it.

    `cost` can stand in for timing a dataset: it gives the seconds and the CPU seconds for an element.
    """
    options = cast(tf.data.Dataset, root.owner).options()
    timer = _StageTimer(prober, budget, len(busy_stages(root)), options, cost)
    return list(timer.through(root))[::-1]


def shares(measured: Sequence[StageMeasurement]) -> dict[int | None, float]:
    every_epoch = {one.stage.tag: 0.0 if one.first_epoch_only else one.seconds for one in measured}
    return {tag: seconds / (sum(every_epoch.values()) or 1) for tag, seconds in every_epoch.items()}


def busy_stages(root: Stage) -> list[Stage]:
    return [stage for stage in walk(root) if not _is_free(stage)]


def _is_free(stage: Stage) -> bool:
    """Return whether the stage only hands elements on."""
    hands_on = stage.has(Trait.KEEPS_ORDER | Trait.DROPS | Trait.CACHES)
    return hands_on or stage.kind in (Kind.ZIP, Kind.UNIQUE, Kind.TAKE_WHILE)


@dataclass
class _StageTimer:
    prober: Prober
    budget: Budget
    unmeasured: int
    options: tf.data.Options
    cost: CostOf | None
    _samples: dict[Stage, list[Element]] = field(default_factory=dict)

    @property
    def window(self) -> float:
        return min(_WINDOW, max(self.budget.left / (2 * self.unmeasured + 1), _WINDOW / 10))

    def through(self, root: Stage) -> Iterator[StageMeasurement]:
        """Measure from the end backwards. `weight` counts a stage's elements in one at the end."""
        waiting = [(root, 1.0, False)]
        while waiting:
            stage, weight, cached = waiting.pop()
            if barriers.cannot_probe(stage) and not self.prober.runs_python:
                continue
            if _is_free(stage):
                ratio = stage.number("num_shards") if stage.kind is Kind.SHARD else 1.0
            elif self.budget.spent > 3 * self.budget.seconds:
                return
            elif all(inputs := [self._sample(source) for source in stage.inputs]):
                try:
                    ratio = self._inputs_for_one(stage, inputs)
                    yield self._measured(stage, inputs, weight, ratio, cached)
                    self.unmeasured -= 1
                except (Refusal, tf.errors.OpError):
                    continue  # A bad example, or a generator that has run out.
            else:
                continue
            cached = cached or barriers.is_cache(stage)
            waiting += [(source, weight * ratio, cached) for source in stage.inputs]

    def _sample(self, stage: Stage) -> list[Element]:
        if stage not in self._samples:
            self._samples[stage] = self.prober.sample(stage, _SAMPLE, policy.deadline(_SAMPLE_SECONDS))
        return self._samples[stage]

    def _measured(
        self, stage: Stage, inputs: Sequence[list[Element]], weight: float, ratio: float, cached: bool
    ) -> StageMeasurement:
        alone, calls = _on_samples(stage, inputs, _TIMES_OVER), 1.0
        if isinstance(stage, Filter):
            # As a map of its test, which ends even if none of these few examples passes.
            alone = mapped(alone.source, stage.function, None).with_arguments(force_synchronous=True)
            calls = ratio
        seconds, cpu_seconds = self._cost(self.prober.for_timing(alone).repeat())
        idle, idle_cpu = self._cost_of_nothing
        handled = max(ratio / calls, 1) if stage.inputs else 0.5
        outputs = self._sample(stage)
        size = sum(size_of(part) for element in outputs for part in element) / max(len(outputs), 1)
        return StageMeasurement(
            stage,
            weight * calls * max(seconds - idle * (1 + handled) / 2, 0),
            weight * calls * max(cpu_seconds - idle_cpu * (1 + handled) / 2, 0),
            weight * size,
            cached,
            alone,
        )

    def _cost(self, dataset: tf.data.Dataset) -> tuple[float, float]:
        if self.cost is not None:
            return self.cost(dataset)
        dataset, window = dataset.with_options(self.options), policy.window(self.window)
        rough = time_reading(dataset, window / 10, 1)
        if rough[0] > window:
            return rough
        stride = int(min(_SECONDS_BETWEEN_ASKS / rough[0], _LONGEST_STRIDE / 4))
        if stride > 1:
            stride *= 4
            dataset = dataset.enumerate().filter(lambda number, _: tf.equal(number % stride, 0))
        seconds, cpu_seconds = time_reading(dataset, window, 3)
        return seconds / max(stride, 1), cpu_seconds / max(stride, 1)

    @functools.cached_property
    def _cost_of_nothing(self) -> tuple[float, float]:
        """The cost of feeding and draining a stage, which take about half each."""
        return self._cost(in_memory_source([[tf.constant(0)]], tf.TensorSpec([], tf.int32), -1).owner)

    def _inputs_for_one(self, stage: Stage, inputs: Sequence[list[Element]]) -> float:
        """Return how many elements of each input go into one of the stage's own."""
        if "batch_size" in stage.arguments:
            return stage.number("batch_size")
        if not inputs or isinstance(stage, Map | Shuffle):
            return 1
        if len(inputs) > 1:
            return 1 / (len(inputs) - (stage.kind is Kind.DIRECTED_INTERLEAVE))
        if stage.length > 0 and stage.source.length > 0:
            return stage.source.length / stage.length
        if (count := self._count(_on_samples(stage, [inputs[0][:1]], 1))) > 1:
            return 1 / count
        times = 1 if isinstance(stage, Filter) else 8
        return times * len(inputs[0]) / max(self._count(_on_samples(stage, inputs, times)), 0.5)

    def _count(self, stage: Stage) -> int:
        elements = datasets.flat_iterator(self.prober.for_timing(stage))
        return sum(1 for _ in Stopwatch(self.window).over(elements))


def _on_samples(stage: Stage, inputs: Sequence[list[Element]], times: int) -> Stage:
    pairs = zip(inputs, stage.inputs, strict=True)
    held = (in_memory_source(elements, source.spec, times) for elements, source in pairs)
    return replace(stage, inputs=tuple(held))
