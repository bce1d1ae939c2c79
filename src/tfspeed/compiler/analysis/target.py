"""Describe the inputs of a compile that come from the machine: free memory, costs and measurements."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tfspeed.compiler.ir.ops import CacheSpec


@dataclass(frozen=True, kw_only=True)
class TargetMachine:
    """Describes the machine that a pipeline is compiled for, at one moment."""

    free_bytes: int = 1 << 30  # of the memory budget
    free_with_idle_bytes: int = 1 << 30  # if idle caches give up theirs, as they do for a new cache
    granted: Mapping[CacheSpec, int] = field(default_factory=dict)  # bytes that are no longer among the free
    # The room of the caches that the process has, by the `identity` of their work.
    kept: Mapping[str, int] = field(default_factory=dict)
    cores: int = 2
    workers: int = 2  # processes for a Python loader
    has_direct_calls: bool = True
    # With fewer ops than this, and small tensors, a call into XLA costs more than it saves.
    least_fused_ops: int = 24
    # Up to this size, hashing an example's files takes less time than a call of Python for their stamp.
    small_file_bytes: int = 256 << 10
    file_settle_seconds: float = 2.0  # longer than a tick of any file system's clock


@dataclass(frozen=True)
class Cut:
    """Describes a part of a function that could be cached, with its measured cost."""

    ops: list[int]  # positions in the chain's function
    bytes: float  # for one example
    seconds: float  # that the pipeline as written spends on it
    file_bytes: float  # that an example reads
    fill_seconds: float = 0  # that it takes besides, where a whole picture stands in for its windows


@dataclass(frozen=True)
class Survey:
    """Holds what was measured, on a few examples, of a run of maps that could be cached."""

    cuts: list[Cut]
    examples: float | None  # distinct ones
    counted: bool  # or only estimated
    read_before: bool = False  # whether an earlier dataset did the same work on some of these examples
    repeats: float = 0  # look-ups in one reading that ask for an example again
