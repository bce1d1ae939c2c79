"""Define the dataset that a program gets, with the record of how it was compiled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tfspeed.compiler.analysis.access_pattern import AccessPattern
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
    access = AccessPattern()  # of the reader that it was made for
    # Gives the fastest form of a pipeline as written for another reader, with the same settings.
    search_again: Callable[[datasets.Dataset, AccessPattern], datasets.Dataset] | None = None
    on_takeover: Callable[[str], None] | None  # hears why an iterator reads the pipeline as written
