"""The processor: its name, its instruction sets, and how much of it this process may use."""

import contextlib
import functools
import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tfspeed.machine import cgroups

_CPUINFO = Path("/proc/cpuinfo")
_ONLINE = Path("/sys/devices/system/cpu/online")
BFLOAT16 = frozenset({"avx512_bf16", "amx_bf16", "bf16"})


def features() -> frozenset[str]:
    """By Linux's names, such as avx2, avx512_vnni or amx_bf16. Empty where the system does not tell."""
    described = _described()
    return frozenset((described.get("flags") or described.get("Features", "")).lower().split())


def has_bfloat16() -> bool:
    """Whether it multiplies bfloat16 in hardware. Any other CPU converts, which is slower than float32."""
    return bool(features() & BFLOAT16)


def name() -> str:
    return _described().get("model name") or platform.processor() or platform.machine()


def allowed_cores() -> list[int]:
    """The numbers of the logical cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def online_cores() -> list[int]:
    """Empty where the system does not tell."""
    try:
        spans = [span.split("-") for span in _ONLINE.read_text().split(",")]
        return [core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)]
    except (OSError, ValueError):
        return []


def usable_cores() -> int:
    """Logical cores that this process can keep busy, within its affinity and its container's quota."""
    allowed = len(allowed_cores())
    return min(allowed, math.ceil(cgroups.cpu_quota() or allowed))


@contextlib.contextmanager
def on_a_share(number: int, shares: int) -> Iterator[None]:
    """Threads that start in the block keep to this share of the cores, where the cores can be shared out."""
    allowed = allowed_cores()
    each = len(allowed) // shares
    if not each or usable_cores() < len(allowed) or not hasattr(os, "sched_setaffinity"):
        yield
        return
    os.sched_setaffinity(0, allowed[number * each : (number + 1) * each])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@functools.cache
def _described() -> dict[str, str]:
    """The fields of /proc/cpuinfo, or as many of them as macOS has."""
    try:
        if sys.platform == "darwin":
            return _described_by_sysctl()
        return _fields(_CPUINFO.read_text())
    except OSError:
        return {}


def _described_by_sysctl() -> dict[str, str]:
    command = ["/usr/sbin/sysctl", "hw.optional", "machdep.cpu"]
    told = _fields(subprocess.run(command, capture_output=True, text=True).stdout)
    present = (key.rpartition(".")[2].removeprefix("FEAT_") for key, value in told.items() if value == "1")
    return {"model name": told.get("machdep.cpu.brand_string", ""), "flags": " ".join(present)}


def _fields(text: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}
