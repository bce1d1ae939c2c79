"""Time JAX, which compiles in the middle of a call and runs a step after the call has returned."""

import threading
import time
from collections.abc import Iterator
from typing import Any

from tfspeed.experiment.job_clock import COMPILE, INPUT, OTHER, STEP, Account, JobClock
from tfspeed.failures import Guard
from tfspeed.internals.frameworks import jax_runtime
from tfspeed.internals.patches import Original
from tfspeed.session.participant import Patch

_INTERVAL_SECONDS, _IDLE_SECONDS = 0.01, 0.1
_MOST_SHARE = 0.005  # of the time, for looking at the device
# The thread often gets Python's lock just as a wait begins, so such a moment is no fair sample.
_LEAST_AGE_SECONDS = 0.0003


class JaxTimer:
    """Charges the steps with the time in which Python has gone on while the device still works.

    Waiting for each step would end that overlap and slow the job. So a thread samples the device.
    """

    def __init__(self, clock: JobClock) -> None:
        self._clock = clock
        self._before_compiling: dict[int, Account | None] = {}
        self._seen: dict[Account, float] = {}  # its seconds at the latest sample that found it current
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def patches(self) -> Iterator[Patch]:
        yield jax_runtime.compiling(), "__enter__", self._begin_compiling
        yield jax_runtime.compiling(), "__exit__", self._end_compiling

    def start(self) -> None:
        if self._thread is None:
            self._stopping.clear()
            self._thread = threading.Thread(target=self._watch, name="tfspeed-clock", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stopping.set()
            thread.join()

    def _begin_compiling(self, original: Original, context: Any) -> Any:
        entered = original(context)
        self._before_compiling[id(context)] = self._clock.enter(COMPILE)
        return entered

    def _end_compiling(self, original: Original, context: Any, /, *error: Any) -> Any:
        self._clock.leave(self._before_compiling.pop(id(context), None))
        return original(context, *error)

    def _watch(self) -> None:
        interval = _INTERVAL_SECONDS
        with Guard("watching JAX's device", "The report may count steps as a wait for input."):
            while not self._stopping.wait(interval):
                if not jax_runtime.has_started():  # Many a job imports JAX and never uses it.
                    interval = _IDLE_SECONDS
                    continue
                start = time.thread_time()
                self._sample(interval)
                interval = max(_INTERVAL_SECONDS, (time.thread_time() - start) / _MOST_SHARE)

    def _sample(self, interval: float) -> None:
        clock = self._clock
        account, age = clock.account, clock.now() - clock.since
        if (account is not INPUT and account is not OTHER) or age < _LEAST_AGE_SECONDS:
            return
        seconds = clock.seconds[account] + age
        # A sample stands for all that the account has gained since its last one.
        gained = min(max(seconds - self._seen.get(account, 0), 0), 4 * interval)
        overlap = gained if jax_runtime.is_busy() else 0
        clock.move(overlap, account, STEP)
        self._seen[account] = seconds - overlap
