"""Make a batch of an ImageDataGenerator's flow. Keras's own code draws, standardizes, labels and saves."""

import functools
import io
import itertools
import os
import statistics
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfspeed.failures import Guard
from tfspeed.internals.keras.image_flows import ImageModule
from tfspeed.machine.cpu import usable_cores
from tfspeed.runtime import memory
from tfspeed.runtime.cache import shared
from tfspeed.runtime.pictures.decoded import DecodedPictures
from tfspeed.runtime.pictures.threads import in_threads
from tfspeed.runtime.pictures.transforms import Drawn, or_none, transformed

_MOST_THREADS = 8  # Between NumPy's calls each needs the GIL.
_BYTES_A_THREAD = 2 << 20  # of pictures under way. With many more, the system must map new pages for each.
_TIMED_PICTURES = 5
_PEEKED_BATCHES = 2  # that Keras reads to learn the shapes


@dataclass
class BatchMaker:
    """Stands in for the method with which a flow makes a batch, and counts what it has spared."""

    caches: bool
    budget: int | None
    pictures: int = 0
    from_memory: int = 0
    seconds: float = 0.0  # that its batches took
    seconds_as_written: float = 0.0  # estimated, for decoding and transforming the same pictures in turn
    _decoding: dict[str, float] = field(default_factory=dict)  # seconds for a picture, by the way of decoding
    _transforming: weakref.WeakKeyDictionary[Any, list[float]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    _threads: int = field(default_factory=lambda: min(usable_cores(), _MOST_THREADS))
    _process: int = field(default_factory=os.getpid)
    _decoded: weakref.WeakKeyDictionary[Any, tuple[str, DecodedPictures]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    _guard: Guard = field(
        default_factory=lambda: Guard("making an ImageDataGenerator's batch", "Keras makes them as written.")
    )

    def batch(
        self, module: ImageModule, original: Callable[..., Any], flow: Any, indices: Any, will_repeat: bool
    ) -> Any:
        """Return what `original` would. `will_repeat` says that a `fit` of several epochs is under way."""
        pictures: Iterator[np.ndarray] | None = None
        start = time.perf_counter()
        if not self._guard.failed and len(indices):
            with self._guard:
                if module.reads_files(flow):
                    pictures = self._loaded(module, flow, indices, will_repeat)
                else:
                    pictures = (flow.x[index].astype(flow.dtype) for index in indices)
        if pictures is None:
            return original(flow, indices)
        self.pictures += len(indices)
        batch = module.batch_of(flow, indices, self._finished(module, flow.image_data_generator, pictures))
        self.seconds += time.perf_counter() - start
        return batch

    def _finished(
        self, module: ImageModule, generator: Any, pictures: Iterator[np.ndarray]
    ) -> Iterator[np.ndarray]:
        # The script's own function may draw too, and so must have its turn between two pictures' draws.
        room = _BYTES_A_THREAD * self._threads if module.draws_alone(generator) else 0
        for first in pictures:
            group = [first, *itertools.islice(pictures, room // max(first.nbytes, 1))]
            drawn = [generator.get_random_transform(picture.shape) for picture in group]
            ready: Sequence[np.ndarray | None] = [None] * len(group)
            if not self._guard.failed:
                with self._guard:
                    # These threads hand the GIL to and fro, which pays only on cores that are to spare.
                    ready = transformed(module, generator, group, drawn, max(self._threads_here() // 2, 1))
                    self.seconds_as_written += len(group) * self._seconds_to_transform(
                        generator, first, drawn[0]
                    )
            for picture, its_draws, done in zip(group, drawn, ready, strict=True):
                yield generator.standardize(
                    generator.apply_transform(picture, its_draws) if done is None else done
                )

    def _seconds_to_transform(self, generator: Any, picture: np.ndarray, drawn: Drawn) -> float:
        """Return how long Keras takes to transform a picture, from a few that it is given again."""
        if len(samples := self._transforming.setdefault(generator, [])) < _TIMED_PICTURES:
            start = time.thread_time()
            or_none(generator.apply_transform, picture, drawn)
            samples.append(time.thread_time() - start)
        return statistics.median_low(samples)

    def _threads_here(self) -> int:
        # A forked child is one of Keras's workers, which share the cores already.
        return self._threads if os.getpid() == self._process else 1

    def _loaded(
        self, module: ImageModule, flow: Any, indices: Any, will_repeat: bool
    ) -> Iterator[np.ndarray] | None:
        """Return the pictures as floats, or None if one cannot be read: Keras then fails as it would have."""
        paths = [flow.filepaths[index] for index in indices]
        work, laps = module.decoding_of(flow), list[float]()

        def decode(file: io.BytesIO | str) -> np.ndarray | None:
            start, picture = time.thread_time(), or_none(module.decoded, flow, file)
            laps.append(time.thread_time() - start)
            return picture

        found: Sequence[np.ndarray | None]
        if (decoded := self._cache_of(flow, work)) is None:
            found = in_threads(decode, paths, self._threads_here())
        else:
            recurs = will_repeat or flow.total_batches_seen > len(flow) + _PEEKED_BATCHES
            found, hits = decoded.read(paths, decode, recurs, self._threads)
            self.from_memory += hits
        if laps:
            self._decoding[work] = statistics.fmean(laps)
        self.seconds_as_written += len(paths) * self._decoding.get(work, 0)
        pictures = [picture for picture in found if picture is not None]
        return (module.as_floats(flow, each) for each in pictures) if len(pictures) == len(paths) else None

    def _cache_of(self, flow: Any, work: str) -> DecodedPictures | None:
        if not self.caches or os.getpid() != self._process:
            return None  # A forked child has no share of the budget.
        if (known := self._decoded.get(flow)) is None or known[0] != work:
            if not memory.lock.acquire(blocking=False):
                return None
            try:
                new = functools.partial(DecodedPictures, self.budget)
                known = self._decoded[flow] = work, shared.storage_for(work, None, new)
            finally:
                memory.lock.release()
        return known[1]
