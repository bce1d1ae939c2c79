"""Take one sample of the job and the machine."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tfspeed.machine import cgroups, cpu, gpus
from tfspeed.machine.processes import ProcessTree

_CONTEXT_BYTES = 100_000_000  # less than any CUDA program takes


@dataclass(frozen=True)
class GpuSample:
    reading: gpus.GpuReading
    ours: bool  # whether the job holds it


@dataclass(frozen=True)
class Sample:
    """Holds the amounts of the `span` seconds that end at `seconds`."""

    seconds: float
    span: float
    cpu_seconds: float
    memory_bytes: int
    read_bytes: int | None
    written_bytes: int | None
    io_wait_percent: float
    core_percents: Mapping[int, float]  # by all programs
    gpus: Mapping[int, GpuSample]

    def row(self) -> dict[str, float | None]:
        """Return the sample by the CSV's column names."""
        row: dict[str, float | None] = {
            "seconds": self.seconds,
            "cpu_cores": self.cpu_seconds / self.span,
            "memory_bytes": self.memory_bytes,
            "read_bytes_per_second": self._rate(self.read_bytes),
            "written_bytes_per_second": self._rate(self.written_bytes),
            "io_wait_percent": self.io_wait_percent,
        }
        for index, gpu in self.gpus.items():
            row[f"gpu{index}_percent"] = gpu.reading.percent
            row[f"gpu{index}_memory_bytes"] = gpu.reading.memory_bytes
            row[f"gpu{index}_watts"] = gpu.reading.watts
        row.update((f"core{core}_percent", percent) for core, percent in self.core_percents.items())
        return {name: None if value is None else round(value, 3) for name, value in row.items()}

    def _rate(self, amount: int | None) -> int | None:
        return None if amount is None else round(amount / self.span)


class Meter:
    """Takes samples, each of the time since the one before."""

    def __init__(self, tree: ProcessTree, devices: Sequence[gpus.Gpu], root: Path = cgroups.ROOT) -> None:
        self._tree, self._devices = tree, devices
        self._least_memory = {gpu.index: gpus.read(gpu).memory_bytes or 0 for gpu in devices}
        self._times = psutil.cpu_times(percpu=True)
        self._cores = _core_positions(len(self._times), cpu.online_cores(root))
        self._usage = tree.usage()
        self._start = self._last = time.perf_counter()

    def sample(self) -> Sample:
        usage, times, now = self._tree.usage(), psutil.cpu_times(percpu=True), time.perf_counter()
        loads = {
            core: _load(self._times[position], times[position])
            if position < len(times) == len(self._times)
            else (0, 0)
            for core, position in self._cores.items()
        }
        span = now - self._last
        sample = Sample(
            now - self._start,
            span,
            # A descendant that is found late brings all its past at once, and an orphan takes its own along.
            min(max(usage.cpu_seconds - self._usage.cpu_seconds, 0), span * len(times)),
            usage.memory_bytes,
            _growth(self._usage.read_bytes, usage.read_bytes),
            _growth(self._usage.written_bytes, usage.written_bytes),
            sum(waiting for _, waiting in loads.values()) / max(len(loads), 1),
            {core: busy for core, (busy, _) in loads.items()},
            {gpu.index: self._sample_gpu(gpu, usage.pids) for gpu in self._devices},
        )
        self._usage, self._times, self._last = usage, times, now
        return sample

    def _sample_gpu(self, gpu: gpus.Gpu, pids: frozenset[int]) -> GpuSample:
        reading = gpus.read(gpu)
        if reading.memory_bytes is not None:  # an earlier job may still have been ending at our start
            self._least_memory[gpu.index] = min(self._least_memory[gpu.index], reading.memory_bytes)
        if pids.intersection(reading.processes):
            return GpuSample(reading, ours=True)
        if reading.processes and all(map(psutil.pid_exists, reading.processes)):
            return GpuSample(reading, ours=False)
        # In a container NVML gives the host's process numbers or none, so the memory has to tell.
        grown = (reading.memory_bytes or 0) - self._least_memory[gpu.index]
        is_hidden = gpus.is_visible(gpu, self._devices) is False
        return GpuSample(reading, ours=grown > _CONTEXT_BYTES and not is_hidden)


def _core_positions(listed: int, online: list[int]) -> dict[int, int]:
    """Map each allowed core to its index in psutil's list, which may skip offline or foreign cores."""
    allowed = cpu.allowed_cores()
    numbers = next((cores for cores in (allowed, online) if len(cores) == listed), range(listed))
    return {core: position for position, core in enumerate(numbers) if core in allowed}


def _growth(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else max(after - before, 0)


def _load(before: Any, after: Any) -> tuple[float, float]:
    """Return the percentages of a core's time that it was busy, and that it waited for a disk."""
    spent = {name: max(new - old, 0) for name, old, new in zip(after._fields, before, after, strict=True)}
    # Linux counts a guest's time as the user's too.
    total = sum(seconds for name, seconds in spent.items() if not name.startswith("guest"))
    if not total:
        return 0, 0
    waiting = spent.get("iowait", 0)
    return max(100 * (total - spent["idle"] - waiting) / total, 0), 100 * waiting / total
