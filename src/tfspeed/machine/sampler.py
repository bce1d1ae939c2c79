"""Take samples in the background, without being noticed by the program that we are part of."""

import _thread
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tfspeed.atomic import replacing
from tfspeed.failures import raises_failures
from tfspeed.machine import cpu, gpus
from tfspeed.machine.history import History, Kind
from tfspeed.machine.processes import Tree
from tfspeed.machine.samples import Meter, Sample
from tfspeed.messages import say

DEFAULT_INTERVAL = 1.0
# A driver that has stopped answering must hold up neither a fork nor the job's end for long.
_PATIENCE_SECONDS = 10


class Sampler:
    """Measures from its creation. If it fails, it says so once and keeps what it has."""

    def __init__(self, *, with_self: bool, listeners: Sequence[Callable[[Sample], None]] = ()) -> None:
        self._resources = contextlib.ExitStack()
        self._listeners = listeners
        self._sampling = threading.RLock()
        self._stopped = threading.Event()
        self._history = History((), 1)
        with self._guard():
            devices = self._resources.enter_context(gpus.driver()).gpus
            self._history = History(devices, cpu.usable_cores())
            self._meter = Meter(Tree(with_self=with_self), devices)

    def start(self, interval: float = DEFAULT_INTERVAL) -> None:
        if hasattr(os, "register_at_fork"):
            # A child that is forked in the middle of a sample would find the locks of psutil and NVML taken.
            os.register_at_fork(
                before=self._hold, after_in_parent=self._release, after_in_child=self._release
            )
        # Not a threading.Thread, which a script that joins or counts all its threads would wait for.
        with _signals_blocked():
            _thread.start_new_thread(self._loop, (interval,))

    def stop(self, kind: type[Kind]) -> Kind:
        """Takes a last sample."""
        failed = self._stopped.is_set()
        self._stopped.set()
        if self._hold():
            try:
                if not failed:
                    self._take()
                self._resources.close()
            finally:
                self._release()
        return self._history.timeline(kind)

    def _loop(self, interval: float) -> None:
        while not self._stopped.wait(interval):
            with self._sampling:
                if not self._stopped.is_set():
                    self._take()

    def _take(self) -> None:
        with self._guard():
            sample = self._meter.sample()
            self._history.add(sample)
            for listener in self._listeners:
                listener(sample)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._stopped.set()
            if raises_failures():
                raise
            say(f"stopped watching the machine: {error!r}")

    def _hold(self) -> bool:
        return self._sampling.acquire(timeout=_PATIENCE_SECONDS)

    def _release(self) -> None:
        with contextlib.suppress(RuntimeError):  # it was not to be had
            self._sampling.release()


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """A thread started in here never takes a signal away from the main thread's blocking call."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class CsvLog:
    """One row a sample, on disk at once: it can be followed, and a killed job leaves all its rows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._started = self._failed = False

    def __call__(self, sample: Sample) -> None:
        if self._failed:
            return
        row = sample.row()
        try:
            if not self._started:
                with replacing(self._path) as partial:
                    partial.write_text(",".join(row) + "\n", encoding="ascii")
                self._started = True
            with self._path.open("a", encoding="ascii") as file:
                print(*("" if value is None else value for value in row.values()), sep=",", file=file)
        except OSError as error:
            self._failed = True
            say(f"could not save {self._path}: {error.strerror}")
