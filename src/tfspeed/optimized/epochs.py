"""Start each epoch over an optimized dataset without a pause.

Making an iterator takes tf.data tens of milliseconds, in which nothing else happens. Where epochs
are short, the next one's iterator is made while this one runs. It reads nothing until it is used.
"""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfspeed.compiler.analysis import barriers, buffers
from tfspeed.compiler.analysis.facts import own_effect
from tfspeed.compiler.backend.allocator import Allocator
from tfspeed.compiler.compile import CompiledPipeline
from tfspeed.compiler.ir import Effect, Kind, Shuffle, Stage, walk
from tfspeed.compiler.ir.stages import caches_in
from tfspeed.internals.data import datasets, handles
from tfspeed.machine.cpu import usable_cores
from tfspeed.optimized import added_stages, takeover, unwatched
from tfspeed.optimized.dataset import Compilation, CompiledDataset
from tfspeed.runtime import memory

_SHORT_EPOCH_SECONDS, _MOST_WAIT_SECONDS = 2.0, 0.05
_NICENESS = 15


def optimized(version: CompiledPipeline, lowered: tf.data.Dataset, allocator: Allocator) -> CompiledDataset:
    """Return the dataset for the user. Only now do its buffers and caches take their share of the memory."""
    lifted, root = version.lifted, version.root
    storages = list(map(allocator.storage_of, dict.fromkeys(caches_in(root))))
    fast = CompiledDataset(lowered, lifted.written[lifted.root], EpochStarter(root, lowered).start)
    fast.compilation, fast.on_takeover = Compilation(lifted, root, storages, version.steps), None
    claim_memory(fast, root, allocator)
    handles.watch(fast, takeover.new_iterator, added_stages.check, unwatched.form_for)
    return fast


def claim_memory(dataset: tf.data.Dataset, root: Stage, allocator: Allocator) -> None:
    """Give the buffers and caches of a lowered pipeline their share of the memory."""
    memory.claim(dataset, buffers.held_bytes(root, usable_cores()))
    for cache in dict.fromkeys(caches_in(root)):
        storage = allocator.storage_of(cache)
        storage.join_budget(cache.room, allocator.budget_bytes, cache.examples, cache.hits_to_earn_a_place)


class EpochStarter:
    def __init__(self, root: Stage, lowered: tf.data.Dataset) -> None:
        self._lowered = lowered
        # A pool of the dataset's own would be started by the preparing thread, and inherit its low priority.
        own_pool = lowered.options().threading.private_threadpool_size is not None
        starts_threads = own_pool or lowered.options().experimental_warm_start
        self._may_prepare = not starts_threads and all(map(_starts_without_effects, walk(root)))
        self._last_start = -math.inf
        self._prepared: list[Iterator[Any]] = []
        self._preparing: threading.Thread | None = None
        self._lock = threading.Lock()

    def start(self) -> Iterator[Any]:
        with self._lock:
            if self._preparing is not None:
                self._preparing.join(_MOST_WAIT_SECONDS)
            # On a busy machine it may not have had its turn.
            busy = self._preparing is not None and self._preparing.is_alive()
            iterator = self._prepared.pop() if self._prepared else datasets.iterator(self._lowered)
            previous, self._last_start = self._last_start, time.perf_counter()
            if self._may_prepare and not busy and self._last_start - previous < _SHORT_EPOCH_SECONDS:
                self._preparing = threading.Thread(target=self._prepare, name="tfspeed-next-epoch")
                self._preparing.start()
            return iterator

    def _prepare(self) -> None:
        # It is to use idle time, not the epoch's. Only Linux gives each thread a priority of its own.
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.nice(_NICENESS)
        self._prepared.append(datasets.iterator(self._lowered))


def _starts_without_effects(stage: Stage) -> bool:
    """Return whether an iterator can be made early without changing anything."""
    # A new iterator draws a seeded shuffle's next order, and settles whether a cache is read or written.
    if isinstance(stage, Shuffle):
        return not (stage.keeps_state and stage.arguments["reshuffle_each_iteration"])
    unknown = own_effect(stage) & (Effect.UNKNOWN | Effect.PYTHON)
    return not (unknown or barriers.is_cache(stage) or stage.kind in (Kind.RANDOM, Kind.LOAD, Kind.SQL))
