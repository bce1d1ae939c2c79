"""Take samples in the background, without being noticed by the program that we are part of."""

import _thread
import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tfspeed.atomic import replace_text
from tfspeed.failures import Guard
from tfspeed.machine import cpu, gpus
from tfspeed.machine.history import History, TimelineT
from tfspeed.machine.processes import ProcessTree
from tfspeed.machine.samples import Meter, Sample
from tfspeed.messages import say

DEFAULT_INTERVAL = 1.0
# A driver that has stopped answering must hold up neither a fork nor the job's end for long.
_LOCK_TIMEOUT_SECONDS = 10


class Sampler:
    """Samples the job from its creation on. If it fails, it warns once and keeps what it has."""

    def __init__(self, *, with_self: bool, listeners: Sequence[Callable[[Sample], None]] = ()) -> None:
        self._resources = contextlib.ExitStack()
        self._listeners = listeners
        self._sampling = threading.RLock()
        self._stopped = threading.Event()
        self._history = History((), 1)
        self._guard = Guard("sampling the machine", "The timeline has no later samples.")
        with self._guard:
            devices = self._resources.enter_context(gpus.driver()).gpus
            self._history = History(devices, cpu.usable_cores())
            self._meter = Meter(ProcessTree(with_self=with_self), devices)

    def start(self, interval: float = DEFAULT_INTERVAL) -> None:
        if hasattr(os, "register_at_fork"):
            # A child that is forked in the middle of a sample would find the locks of psutil and NVML taken.
            # Python keeps these for good, so they hold the lock alone, and not the samples.
            acquire = functools.partial(self._sampling.acquire, timeout=_LOCK_TIMEOUT_SECONDS)
            release = functools.partial(_release, self._sampling)
            os.register_at_fork(before=acquire, after_in_parent=release, after_in_child=release)
        # Not a threading.Thread, which a script that joins or counts all its threads would wait for.
        with _signals_blocked():
            _thread.start_new_thread(self._loop, (interval,))

    def stop(self, kind: type[TimelineT]) -> TimelineT:
        """Take a last sample, and return the timeline as an instance of `kind`."""
        was_stopped = self._stopped.is_set()
        self._stopped.set()
        if not was_stopped and self._acquire():
            try:
                self._take_sample()
                self._resources.close()
            finally:
                self._sampling.release()
        return self._history.timeline(kind)

    def so_far(self, kind: type[TimelineT]) -> TimelineT:
        """Take a sample unless it has stopped, and return the timeline as an instance of `kind`."""
        is_held = not self._stopped.is_set() and self._acquire()
        try:
            if is_held:
                self._take_sample()
            return self._history.timeline(kind)
        finally:
            if is_held:
                self._sampling.release()

    def _loop(self, interval: float) -> None:
        while not (self._guard.failed or self._stopped.wait(interval)):
            with self._sampling:
                if not self._stopped.is_set():
                    self._take_sample()

    def _take_sample(self) -> None:
        if self._guard.failed:
            return
        with self._guard:
            sample = self._meter.sample()
            self._history.add(sample)
            for listener in self._listeners:
                listener(sample)

    def _acquire(self) -> bool:
        return self._sampling.acquire(timeout=_LOCK_TIMEOUT_SECONDS)


def _release(lock: "threading.RLock") -> None:
    with contextlib.suppress(RuntimeError):  # if acquiring it timed out
        lock.release()


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block all signals, so that a thread started meanwhile never takes one from the main thread."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class CsvLog:
    """Appends each sample to a file at once, so that it can be followed and survives a kill."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._started = self._failed = False

    def __call__(self, sample: Sample) -> None:
        if self._failed:
            return
        row = sample.row()
        try:
            if not self._started:
                replace_text(self._path, ",".join(row) + "\n")
                self._started = True
            with self._path.open("a", encoding="ascii") as file:
                print(*("" if value is None else value for value in row.values()), sep=",", file=file)
        except OSError as error:
            self._failed = True
            say(f"could not save {self._path}: {error.strerror}")
