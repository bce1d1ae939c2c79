"""Sum up any number of samples in a fixed amount of memory, and judge each GPU."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tfspeed.machine import gpus
from tfspeed.machine.samples import GpuSample, Sample
from tfspeed.report.parts.timeline import GpuState, GpuUse, Limit, Timeline

TimelineT = TypeVar("TimelineT", bound=Timeline)

MOST_POINTS = 300
_BUSY_PERCENT = 5
_FED_PERCENT = 70
_FEWEST_BUSY_SAMPLES = 10
_SECONDS_TO_MISS_A_GPU = 30
_FULL_CPU = 0.85
_MUCH_IO_WAIT_PERCENT = 10


@dataclass
class _WeightedMeans:
    """Keeps the mean of each named value, weighted by time."""

    sums: collections.defaultdict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    spans: collections.defaultdict[str, float] = field(default_factory=lambda: collections.defaultdict(float))

    def add(self, span: float, /, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None:
                self.sums[name] += value * span
                self.spans[name] += span

    def merge(self, other: "_WeightedMeans") -> "_WeightedMeans":
        for name, span in other.spans.items():
            self.add(span, **{name: other.mean(name)})
        return self

    def mean(self, name: str) -> float | None:
        return self.sums[name] / self.spans[name] if name in self.spans else None

    def total(self, name: str) -> float | None:
        return self.sums.get(name)


@dataclass
class _GpuHistory:
    gpu: gpus.Gpu
    busy: collections.Counter[float] = field(default_factory=collections.Counter)  # samples at each percent
    pause: int = 0  # samples since it last worked
    paused: int = 0
    longest_pause: int = 0
    held_seconds: float = 0.0
    readable: bool = False  # whether it told its use while the job held it
    used_by_others: bool = False
    peak_memory: int | None = None
    total_memory: int | None = None
    while_held: _WeightedMeans = field(default_factory=_WeightedMeans)
    while_working: _WeightedMeans = field(default_factory=_WeightedMeans)

    def add(self, gpu_sample: GpuSample, sample: Sample) -> None:
        reading = gpu_sample.reading
        self.total_memory = reading.total_memory_bytes or self.total_memory
        if not gpu_sample.ours:
            self.used_by_others |= bool(reading.processes) or (reading.percent or 0) >= _BUSY_PERCENT
            return
        self.held_seconds += sample.span
        self.while_held.add(sample.span, watts=reading.watts)
        if reading.memory_bytes is not None:
            self.peak_memory = max(self.peak_memory or 0, reading.memory_bytes)
        if reading.percent is None:
            return
        self.readable = True
        if reading.percent >= _BUSY_PERCENT:
            self.busy[reading.percent] += 1
            self.paused += self.pause
            self.longest_pause, self.pause = max(self.longest_pause, self.pause), 0
        elif self.busy:
            self.pause += 1
        if self.busy:
            cores = sample.cpu_seconds / sample.span
            self.while_working.add(sample.span, cores=cores, io_wait=sample.io_wait_percent)

    def judge(self, seconds: float, usable_cores: int, is_visible: bool | None) -> GpuUse:
        median = idle = None
        state: GpuState = "unknown"
        if count := self.busy.total():
            # The longest pause is taken for setting up: compiling, or our own search.
            pauses = self.paused - self.longest_pause
            median, idle = _median(self.busy), pauses / (pauses + count)
            if count >= _FEWEST_BUSY_SAMPLES:
                state = "fed" if median * (1 - idle) >= _FED_PERCENT else "starved"
        elif self.readable and self.held_seconds >= _SECONDS_TO_MISS_A_GPU:
            state = "held"
        elif not self.held_seconds and (self.used_by_others or is_visible is False):
            state = "unused"
        elif not self.held_seconds and self.total_memory is not None:
            state = "free" if is_visible and seconds >= _SECONDS_TO_MISS_A_GPU else "unused"
        return GpuUse(
            self.gpu.index,
            self.gpu.name,
            state,
            median,
            idle,
            self.peak_memory,
            self.total_memory,
            self.while_held.mean("watts"),
            self._limit(usable_cores) if state == "starved" else None,
        )

    def _limit(self, usable_cores: int) -> Limit:
        if (self.while_working.mean("cores") or 0) >= _FULL_CPU * usable_cores:
            return "cpu"
        return "disk" if (self.while_working.mean("io_wait") or 0) >= _MUCH_IO_WAIT_PERCENT else "serial"


def _median(counts: collections.Counter[float]) -> float:
    def at(position: int) -> float:
        for value in sorted(counts):
            if (position := position - counts[value]) < 0:
                break
        return value

    return (at((counts.total() - 1) // 2) + at(counts.total() // 2)) / 2


class History:
    def __init__(self, devices: Sequence[gpus.Gpu], usable_cores: int) -> None:
        self._usable_cores = usable_cores
        self._gpus = [_GpuHistory(gpu) for gpu in devices]
        self._overall = _WeightedMeans()
        self._points: list[_WeightedMeans] = []
        self._samples_per_point = 1
        self._names: list[str] = []
        self._samples = self._peak_memory = 0
        self._seconds = 0.0

    def add(self, sample: Sample) -> None:
        row = sample.row()
        if self._samples == self._samples_per_point * MOST_POINTS:
            pairs = zip(self._points[::2], self._points[1::2], strict=True)
            self._points = [first.merge(second) for first, second in pairs]
            self._samples_per_point *= 2
        if self._samples % self._samples_per_point == 0:
            self._points.append(_WeightedMeans())
        self._points[-1].add(sample.span, **row)
        self._overall.add(sample.span, **row)
        self._names, self._seconds = list(row), sample.seconds
        self._samples += 1
        self._peak_memory = max(self._peak_memory, sample.memory_bytes)
        for history in self._gpus:
            history.add(sample.gpus[history.gpu.index], sample)

    def timeline(self, kind: type[TimelineT]) -> TimelineT:
        devices = [history.gpu for history in self._gpus]
        return kind(
            self._seconds,
            self._samples,
            self._usable_cores,
            self._overall.mean("cpu_cores") or 0,
            self._peak_memory,
            self._overall.total("read_bytes_per_second"),
            self._overall.total("written_bytes_per_second"),
            tuple(
                history.judge(self._seconds, self._usable_cores, gpus.is_visible(history.gpu, devices))
                for history in self._gpus
            ),
            {
                name: tuple((mean := point.mean(name)) and round(mean, 3) for point in self._points)
                for name in self._names
            },
        )
