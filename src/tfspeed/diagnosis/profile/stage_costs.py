"""Measure what each stage costs, by running it alone on a few of its real inputs held in memory."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import tensorflow as tf

from tfspeed.autotune.probe import Prober, in_memory_source
from tfspeed.compiler.analysis import barriers
from tfspeed.compiler.ir import Kind, Trait
from tfspeed.compiler.ir.stages import ENDLESS, Filter, Map, Shuffle, Stage, mapped, walk
from tfspeed.diagnosis.profile.rates import time_reading
from tfspeed.experiment import policy
from tfspeed.experiment.budget import Budget
from tfspeed.experiment.timing import Stopwatch
from tfspeed.internals.data import datasets
from tfspeed.internals.data.datasets import Element
from tfspeed.internals.data.outlines import size_of
from tfspeed.refusal import Refusal

_WINDOW = 0.3
_SAMPLE, _SAMPLE_SECONDS = 32, 0.15
_TIMES_OVER = 100_000
_LEAST_FILL_SECONDS = 0.2
# Asking for an element from Python takes about 40 µs, which must be small beside what is measured.
_SECONDS_BETWEEN_ASKS, _LONGEST_STRIDE = 2e-3, 1024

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
    weight: float = 1.0  # its elements in one at the end
    epoch: float = math.inf  # the elements at the end for each time that it starts
    fill_seconds: float = 0.0  # of a shuffle, each time that it starts


def measure(
    root: Stage, prober: Prober, budget: Budget, cost: CostOf | None = None, steps: int | None = None
) -> list[StageMeasurement]:
    """Measure the stages in the data's order. Samples shrink to fit the budget, and stop at three times it.

    `cost` can stand in for timing a dataset: it gives the seconds and the CPU seconds for an element.
    `steps` is the length of an epoch, where the reader counts it.
    """
    options = cast(tf.data.Dataset, root.owner).options()
    timer = _StageTimer(prober, budget, len(busy_stages(root)), options, cost)
    # A reader that counts steps keeps its iterator, so they only stand in for a length that is not known.
    epoch = steps if steps and root.length < ENDLESS else math.inf
    measured = list(timer.through(root, epoch))[::-1]
    return [_with_filling(one, measured) for one in measured]


def _with_filling(one: StageMeasurement, measured: Sequence[StageMeasurement]) -> StageMeasurement:
    """Charge a shuffle with the wait for its buffer, during which nothing after it has work."""
    stage = one.stage
    if not isinstance(stage, Shuffle):
        return one
    held = min((n for n in (stage.number("buffer_size"), stage.source.length) if n > 0), default=0)
    earlier = set(walk(stage.source))
    feeding = (
        m.seconds for m in measured if m.stage in earlier and m.first_epoch_only == one.first_epoch_only
    )
    # The stages before it may overlap, so their slowest sets the least wait.
    slowest = max(feeding, default=0)
    filling = held * slowest / one.weight
    if filling < _LEAST_FILL_SECONDS:
        return one
    share_of_epoch = round(held / one.weight / one.epoch, 6)
    return replace(one, seconds=max(one.seconds, slowest * share_of_epoch), fill_seconds=filling)


def shares(measured: Sequence[StageMeasurement], whole: float = 0.0) -> dict[int | None, float]:
    """Return each stage's share of the time, by its tag. `whole` is the pipeline's time for an element."""
    every_epoch = {one.stage.tag: 0.0 if one.first_epoch_only else one.seconds for one in measured}
    # Where the stages explain little of the time, the largest trifle must not be charged with it all.
    total = sum(every_epoch.values())
    total = whole if total < whole / 2 else total
    return {tag: seconds / (total or 1) for tag, seconds in every_epoch.items()}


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

    def through(self, root: Stage, epoch: float) -> Iterator[StageMeasurement]:
        """Measure from the end backwards. `weight` counts a stage's elements in one at the end."""
        waiting = [(root, 1.0, False, epoch)]
        while waiting:
            stage, weight, cached, epoch = waiting.pop()
            if (
                length := stage.number("count")
                if stage.kind is Kind.TAKE and stage.length < 0
                else stage.length
            ) > 0:
                epoch = min(epoch, length / weight)
            if barriers.cannot_probe(stage) and not self.prober.runs_python:
                continue
            if _is_free(stage):
                ratio = stage.number("num_shards") if stage.kind is Kind.SHARD else 1.0
            elif self.budget.spent > 3 * self.budget.seconds:
                return
            elif all(inputs := [self._sample(source) for source in stage.inputs]):
                try:
                    ratio = self._inputs_for_one(stage, inputs)
                    yield replace(
                        self._measured(stage, inputs, weight, ratio, cached), weight=weight, epoch=epoch
                    )
                    self.unmeasured -= 1
                except (Refusal, tf.errors.OpError):
                    continue  # A bad example, or a generator that has run out.
            else:
                continue
            cached = cached or barriers.is_cache(stage)
            waiting += [(source, weight * ratio, cached, epoch) for source in stage.inputs]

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
        handled = ratio / calls * len(stage.inputs)
        outputs = self._sample(stage)
        size = sum(size_of(part) for element in outputs for part in element) / max(len(outputs), 1)
        return StageMeasurement(
            stage,
            weight * calls * max(seconds - idle * handled, 0),
            weight * calls * max(cpu_seconds - idle_cpu * handled, 0),
            weight * size,
            cached,
            alone,
        )

    def _cost(self, dataset: tf.data.Dataset) -> tuple[float, float]:
        if self.cost is not None:
            return self.cost(dataset)
        dataset, window = dataset.with_options(self.options), policy.window(self.window)
        stride, (seconds, cpu_seconds) = 1, time_reading(dataset, window / 10, 1)
        # A stall in the first, rough sample must not leave a cheap stage charged with Python's asking.
        for attempt in range(2):
            if seconds > (_SECONDS_BETWEEN_ASKS if attempt else window):
                break
            stride = max(int(min(4 * stride * _SECONDS_BETWEEN_ASKS / seconds, _LONGEST_STRIDE)), 1)
            # A filter would cost more than many a stage, and a shard lets some stages skip their work.
            strided = dataset.window(1, shift=stride).map(lambda *_: 0) if stride > 1 else dataset
            seconds, cpu_seconds = time_reading(strided, window / (1 + attempt), 3)
        return seconds / stride, cpu_seconds / stride

    @functools.cached_property
    def _cost_of_nothing(self) -> tuple[float, float]:
        """The cost of feeding a stage one element from memory."""
        return self._cost(
            in_memory_source([[tf.constant(0)]] * _SAMPLE, tf.TensorSpec([], tf.int32), -1).owner
        )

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
        if isinstance(stage, Filter):
            return len(inputs[0]) / max(self._count(_on_samples(stage, inputs, 1), math.inf)[0], 0.5)
        count, has_ended = self._count(_on_samples(stage, [inputs[0][:1]], 1), self.window)
        if count > 1 or not has_ended:
            return 1 / max(count, 1)
        of_many, has_ended = self._count(_on_samples(stage, inputs, 8), self.window)
        # A count that ran out of time says nothing of how many inputs went into it.
        return 8 * len(inputs[0]) / max(of_many, 0.5) if has_ended else 1

    def _count(self, stage: Stage, seconds: float) -> tuple[int, bool]:
        """Return how many elements the stage gives in this time, and whether that was all of them."""
        stopwatch, elements = Stopwatch(seconds), datasets.flat_iterator(self.prober.for_timing(stage))
        return sum(1 for _ in stopwatch.over(elements)), not stopwatch.enough


def _on_samples(stage: Stage, inputs: Sequence[list[Element]], times: int) -> Stage:
    pairs = zip(inputs, stage.inputs, strict=True)
    held = (in_memory_source(elements, source.spec, times) for elements, source in pairs)
    return replace(stage, inputs=tuple(held))
