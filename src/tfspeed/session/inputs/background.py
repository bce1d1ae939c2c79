"""Run searches beside the script, and end them before Python does."""

import atexit
import contextvars
import functools
import threading
import time
import weakref
from collections.abc import Callable

from tfspeed.experiment import budget
from tfspeed.experiment.budget import Budget
from tfspeed.failures import Guard
from tfspeed.machine import cpu

_SPARE_CORES = 0.5


class BackgroundSearches:
    def __init__(self) -> None:
        self._budgets: weakref.WeakKeyDictionary[threading.Thread, Budget] = weakref.WeakKeyDictionary()
        self._guard = Guard("optimizing a pipeline", "That dataset is read as written.")
        self._errors: list[Exception] = []
        self.is_closed = False

    def start(self, work: Callable[[], None], its_budget: Budget) -> threading.Thread:
        def guarded() -> None:
            try:
                with self._guard:
                    work()
            except Exception as error:  # noqa: BLE001  TFSPEED_RAISE has let it through, for `raise_failure`.
                self._errors.append(error)

        # Its context marks its calls as none of the script's.
        thread = threading.Thread(
            target=contextvars.copy_context().run, args=(guarded,), name=budget.THREAD_NAME, daemon=True
        )
        self._budgets[thread] = its_budget
        atexit.unregister(self.close)
        atexit.register(self.close)
        thread.start()
        return thread

    def raise_failure(self) -> None:
        if self._errors:
            raise self._errors.pop()

    def close(self) -> None:
        """End every search, and wait a few seconds at most for them to notice."""
        self.is_closed = True
        atexit.unregister(self.close)
        for each in list(self._budgets.values()):
            each.limit(0)
        budget.wait_for_searches()


@functools.cache
def _cores() -> int:
    return cpu.usable_cores()


class CoreLoad:
    """Measures how many cores the process has kept busy since it was last asked."""

    def __init__(self) -> None:
        self._since, self._cpu, self._cores = time.perf_counter(), time.process_time(), _cores()

    def leaves_a_core_for_a_search(self) -> bool:
        since, used, self._since, self._cpu = self._since, self._cpu, time.perf_counter(), time.process_time()
        busy = (self._cpu - used) / max(self._since - since, 1e-6)
        return busy + (not budget.is_searching()) < self._cores - _SPARE_CORES
