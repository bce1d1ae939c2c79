"""Specify what an op needs at run time. A pass only writes these records, and the backend allocates.

Each is equal only to itself, and is allocated once, however many versions of a pipeline share it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import tensorflow as tf

from tfspeed.place import Place

if TYPE_CHECKING:
    from tfspeed.compiler.ir.ops import Function

ENTRY_OVERHEAD = 128  # bytes, for a cached example's key and its place in a hash table
LIVE_EPOCHS = 2  # that must agree before a generator is replayed
# Above this, an example is better handed out as it is than copied out of a column.
_LARGEST_ROW_BYTES = 256 << 10
_COLUMN_TYPES = (tf.bool, tf.uint8, tf.int32, tf.int64, tf.float16, tf.float32, tf.float64, tf.complex64)


@dataclass(frozen=True, eq=False, kw_only=True)
class CacheSpec:
    """Specifies a cache for the results of one pure function of an example."""

    body: "Function"  # from the values that identify an example to what is kept of it
    room: int  # bytes
    on_disk: tuple[Path, str] | None  # the folder, and the name of the work in it
    examples: int  # distinct ones
    example_bytes: float
    example_seconds: float
    hit_rate: float  # expected over the whole job
    has_large_files: bool  # too large to read and hash at every look-up
    file_settle_seconds: float

    @property
    def row_bytes(self) -> int | None:
        """Return an example's size if examples are stored as rows of arrays, which a batch can gather."""
        sizes = [value.nbytes if value.dtype in _COLUMN_TYPES else None for value in self.body.results]
        total = sum(filter(None, sizes))
        return total if None not in sizes and total <= _LARGEST_ROW_BYTES else None


@dataclass(frozen=True, eq=False)
class CacheCall:
    """Specifies a look-up in a cache, for one example or a batch. It does the work for missing ones."""

    cache: CacheSpec
    is_batched: bool = False
    batched_body: "Function | None" = None  # without it, the missing examples are made one by one


@dataclass(frozen=True, eq=False)
class WorkerPool:
    """Specifies worker processes that make a loader's calls."""


@dataclass(frozen=True, eq=False)
class Replay:
    """Specifies a recording that stands in for a generator, once its first epochs have agreed."""

    epochs: int  # expected in all
    in_chunks: bool  # whether it gives several elements at a time, stacked


class Loader(Protocol):
    """Describes a Python call that `pure-python` lets passes treat as free of side effects."""

    @property
    def place(self) -> Place | None: ...

    @property
    def draws(self) -> bool: ...

    @property
    def is_generator(self) -> bool: ...
