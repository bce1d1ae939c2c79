"""Read an iterator in a thread, and put its batches on the device in groups while the steps run."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfspeed.experiment.budget import is_searching
from tfspeed.failures import Guard
from tfspeed.runtime import device_memory
from tfspeed.runtime.device_memory import HOST
from tfspeed.training.step.feed.groups import (
    GROUPS_AHEAD,
    GROUPS_AT_ONCE,
    Group,
    group_bytes,
    group_size,
    spec_of,
)

if TYPE_CHECKING:
    from tfspeed.training.step.feed.split import SplitPipeline

_LEAST_AHEAD, _MOST_AHEAD = 2, 64  # groups, which may be single batches of any size
_LEAST_FILLING_SECONDS = 0.005  # Ten times what a group costs, however small it is.
_POLL_SECONDS, _SECONDS_TO_END = 0.02, 5.0


class Packer:
    """Makes groups of the elements of one dataset. The first batch has the usual shapes."""

    def __init__(self, device: str, waits_for_programs: bool) -> None:
        self.device, self._waits = device, waits_for_programs
        self.size, self.spec = 1, None  # of a group, and of a usual batch
        self.finished_on_device = 0  # batches
        self._shapes: list[tf.TensorShape] = []
        self._doubtful_bytes = 0  # claimed before the first step, when its needs were not known
        self._guard = Guard("sending batches to the device", "They are sent as each step begins.")

    def sorted(self, element: Any, split: SplitPipeline | None) -> tuple[str, Any]:
        """Return whether the element is "small", a "usual" batch or an "odd" one, and what to keep of it."""
        if wanted := self._doubtful_bytes:
            self._doubtful_bytes = 0
            device_memory.give_back(self)
            if self.device != HOST and not device_memory.take(self, self.device, wanted):
                self.release(split)
        if split is not None and split.serves(element):
            return "small", element
        batch = element if split is None else split.finished(element)
        shapes = [part.shape for part in tf.nest.flatten(batch)]
        if self.spec is None:
            self.size, self.spec, self._shapes = group_size(batch, self.device), spec_of(batch), shapes
            self._doubtful_bytes = GROUPS_AT_ONCE * self.size * device_memory.bytes_of(batch)
            device_memory.claim(self, self.device, self._doubtful_bytes)
        if split is not None and shapes == self._shapes:
            split.compile_for(element, self.size, self._waits)
        return "usual" if shapes == self._shapes else "odd", batch

    def groups(self, step: int, kind: str, kept: Sequence[Any], split: SplitPipeline | None) -> list[Group]:
        """Return the batches on the device, or on the host if that fails."""
        with self._guard, contextlib.suppress(tf.errors.OpError):
            if kind == "small" and split is not None and (stacks := split.stacked(kept)):
                self.finished_on_device += len(kept)
                return [Group(step, self.spec, stacks, np.arange(len(kept)), self.device)]
            if kind == "usual" and self.size > 1:
                with tf.device(HOST):
                    stacks = list(map(tf.stack, zip(*map(tf.nest.flatten, kept), strict=True)))
                return [Group(step, self.spec, self._sent(stacks), np.arange(len(kept)), self.device)]
            if kind != "small":
                return [Group.single(step + n, self._sent(batch)) for n, batch in enumerate(kept)]
        self.release(split)
        batches = map(split.finished, kept) if split is not None and kind == "small" else kept
        return [Group.single(step + n, batch) for n, batch in enumerate(batches)]

    def release(self, split: SplitPipeline | None) -> None:
        self.device, self.size = HOST, 1
        device_memory.give_back(self)
        if split is not None:
            split.release()

    def _sent(self, tensors: Any) -> Any:
        return tf.nest.map_structure(lambda part: device_memory.copied_to(self.device, part), tensors)


class Reader:
    """Reads the batches for the steps from `start` up to `stop`, and not one more."""

    def __init__(
        self, iterator: Iterator[Any], start: int, stop: int, packer: Packer, split: SplitPipeline | None
    ) -> None:
        self.stop, self._packer, self._split = stop, packer, split
        self._ready: collections.deque[Group | BaseException] = collections.deque()
        self._changed = threading.Condition()
        self._is_awaited = self._is_ended = False
        self._asked = self._bytes = 0
        self._is_first = packer.spec is None
        self._most_bytes = (GROUPS_AHEAD - 1) * group_bytes(packer.device)
        run = contextvars.copy_context().run
        self._thread = threading.Thread(
            target=run, args=(self._run, iterator, start), name="tfspeed-feed", daemon=True
        )
        self._thread.start()

    def next_group(self) -> Group:
        """Return the next group, or raise what the iterator has raised in its place."""
        with self._changed:
            self._is_awaited, self._asked = True, self._asked + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ready)
            self._is_awaited = False
            if isinstance(found := self._ready[0], BaseException):
                raise found
            self._ready.popleft()
            self._bytes -= device_memory.bytes_of(found.tensors)
            self._changed.notify_all()
            return found

    def move_to_host(self) -> None:
        with self._changed:
            for group in self._ready:
                if isinstance(group, Group):
                    group.move_to_host()

    def end(self) -> None:
        with self._changed:
            self._is_ended = True
            self._ready.clear()
            self._changed.notify_all()
        if self._thread is not threading.current_thread():
            self._thread.join(_SECONDS_TO_END)

    def _run(self, iterator: Iterator[Any], step: int) -> None:
        try:
            self._read(iterator, step)
        except BaseException as error:  # noqa: BLE001  The step that would have met it raises it.
            self._put([error])

    def _read(self, iterator: Iterator[Any], step: int) -> None:
        kind, kept, due = "", list[Any](), 0.0

        def hand_on() -> None:
            nonlocal step, kept, due
            batches, kept = kept, []
            if batches and not self._is_ended:
                self._put(self._packer.groups(step, kind, batches, self._split))
                step, due = step + len(batches), time.perf_counter() + _LEAST_FILLING_SECONDS

        try:
            for number in range(self.stop - step):
                if not self._wait_for_room(number):
                    return
                its_kind, part = self._packer.sorted(next(iterator), self._split)
                if its_kind != kind:
                    hand_on()
                kind, kept = its_kind, [*kept, part]
                # The device must not stand idle while a group is filled.
                is_due = self._is_awaited and not self._ready and time.perf_counter() >= due
                if is_due or len(kept) >= self._packer.size:
                    hand_on()
        finally:
            hand_on()

    def _wait_for_room(self, number: int) -> bool:
        """Return whether to read on, once there is room for more."""
        with self._changed:
            while not self._is_ended and not (self._is_awaited and not self._ready):
                # Only after a step is it known how much memory the steps need. And a search may end while
                # that step compiles, and its result reads all before it again.
                awaits_a_step = number and self._asked <= 1 and (self._is_first or is_searching())
                if self._has_room() and not awaits_a_step:
                    break
                self._changed.wait(_POLL_SECONDS)
            return not self._is_ended

    def _has_room(self) -> bool:
        return len(self._ready) < _LEAST_AHEAD or (
            len(self._ready) < _MOST_AHEAD and self._bytes < self._most_bytes
        )

    def _put(self, items: Sequence[Group | BaseException]) -> None:
        with self._changed:
            self._ready.extend(items)
            self._bytes += device_memory.bytes_of([item.tensors for item in items if isinstance(item, Group)])
            self._changed.notify_all()
