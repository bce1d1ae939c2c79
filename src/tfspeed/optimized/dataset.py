"""Define the dataset that a program gets, with the record of how it was compiled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tfspeed.compiler.compile import AppliedPass
from tfspeed.compiler.frontend.lift import Lifted
from tfspeed.compiler.ir import Stage
from tfspeed.internals.data import datasets
from tfspeed.runtime.cache.storage import Storage


@dataclass(frozen=True)
class Compilation:
    lifted: Lifted  # the pipeline as written
    root: Stage  # as rewritten
    storages: Sequence[Storage]  # of its caches
    steps: Sequence[AppliedPass] = ()


class CompiledDataset(datasets.Optimized):
    compilation: Compilation
    on_takeover: Callable[[str], None] | None  # hears why an iterator reads the pipeline as written
