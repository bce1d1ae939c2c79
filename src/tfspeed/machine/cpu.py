"""Read the processor's name, its instruction sets, and how much of it this process may use."""

import contextlib
import functools
import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from tfspeed.machine import cgroups

BFLOAT16 = frozenset({"avx512_bf16", "amx_bf16", "bf16"})


def features(root: Path = cgroups.ROOT) -> frozenset[str]:
    """Return the instruction sets by Linux's names, such as avx2, or none if the system does not tell."""
    fields = _cpuinfo(root)
    return frozenset((fields.get("flags") or fields.get("Features", "")).lower().split())


def has_bfloat16(root: Path = cgroups.ROOT) -> bool:
    """Return whether the CPU multiplies bfloat16 in hardware. On any other, float32 is faster."""
    return bool(features(root) & BFLOAT16)


def name(root: Path = cgroups.ROOT) -> str:
    return _cpuinfo(root).get("model name") or platform.processor() or platform.machine()


def allowed_cores() -> list[int]:
    """Return the numbers of the logical cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def online_cores(root: Path = cgroups.ROOT) -> list[int]:
    """Return the numbers of the cores that are online, or none if the system does not tell."""
    try:
        spans = [span.split("-") for span in (root / "sys/devices/system/cpu/online").read_text().split(",")]
        return [core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)]
    except (OSError, ValueError):
        return []


def usable_cores(root: Path = cgroups.ROOT) -> int:
    """Count the logical cores that this process can keep busy, within its affinity and its quota."""
    allowed = len(allowed_cores())
    return min(allowed, math.ceil(cgroups.cpu_quota(root) or allowed))


def on_share_of_cores(number: int, shares: int) -> contextlib.AbstractContextManager[None]:
    """Pin the threads that start in the block to part `number` of the cores, cut into `shares` parts."""
    allowed = allowed_cores()
    each = len(allowed) // shares
    return on_cores(allowed[number * each : (number + 1) * each] if usable_cores() == len(allowed) else ())


@contextlib.contextmanager
def on_cores(cores: Sequence[int]) -> Iterator[None]:
    """Pin threads and processes that start in the block to these cores, if any, where that is possible."""
    if not cores or not hasattr(os, "sched_setaffinity"):
        yield
        return
    allowed = allowed_cores()
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@functools.cache
def _cpuinfo(root: Path) -> dict[str, str]:
    """Return the fields of /proc/cpuinfo, or as many of them as macOS has."""
    try:
        if sys.platform == "darwin":
            return _cpuinfo_from_sysctl()
        return _parse_fields((root / "proc/cpuinfo").read_text())
    except OSError:
        return {}


def _cpuinfo_from_sysctl() -> dict[str, str]:
    command = ["/usr/sbin/sysctl", "hw.optional", "machdep.cpu"]
    values = _parse_fields(subprocess.run(command, capture_output=True, text=True).stdout)
    present = (key.rpartition(".")[2].removeprefix("FEAT_") for key, value in values.items() if value == "1")
    return {"model name": values.get("machdep.cpu.brand_string", ""), "flags": " ".join(present)}


def _parse_fields(text: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}
