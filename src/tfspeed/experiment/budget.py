"""The time that a search may take, and the means of holding it to that."""

import atexit
import contextvars
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tfspeed.experiment.policy import Clock, Policy, current

_POLL_SECONDS = 0.2
_EXIT_WAIT_SECONDS = 5.0
THREAD_NAME = "tfspeed-search"


class OutOfTime(Exception):
    """A search's budget is spent."""


@dataclass
class Budget:
    """Holds the seconds that a search may take, counted from its creation."""

    seconds: float
    clock: Clock = field(default_factory=lambda: current().clock)
    policy: Policy = field(default_factory=current)
    start: float = field(init=False)
    _aim: float = field(default=math.inf, init=False)

    def __post_init__(self) -> None:
        self.start = self.clock()

    @property
    def spent(self) -> float:
        return self.clock() - self.start

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def resume(self, spent: float) -> None:
        """Go on from the moment when so much had been spent. The pause since then does not count."""
        self.start = self.clock() - spent

    def limit(self, seconds: float) -> None:
        self.seconds = min(self.seconds, seconds)

    def aim_for(self, seconds: float) -> None:
        """Start nothing new after this long. What is under way may finish, or its time would be lost."""
        self._aim = seconds

    @property
    def has_room(self) -> bool:
        return self.spent < min(self.seconds, self._aim)

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTime


def _searches() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name == THREAD_NAME]


def is_searching() -> bool:
    """Return whether a search is under way, which would disturb whatever else is timed."""
    return bool(_searches())


def wait_for_searches() -> None:
    """Give the searches whose budgets are spent a few seconds to end."""
    # A thread that comes back from native code while Python shuts down can abort the process.
    end = time.monotonic() + _EXIT_WAIT_SECONDS
    while (alive := [thread for thread in _searches() if thread.is_alive()]) and time.monotonic() < end:
        alive[0].join(end - time.monotonic())


def run_within(budget: Budget, work: Callable[[], None], waiting: Callable[[], object] = tuple) -> None:
    """Return when `work` does or the budget is spent, even if `work` is stuck in a call that never returns.

    `work` runs in a thread, and should stop at its next `budget.check()`. `waiting` is called now and then.
    """
    failures: list[BaseException] = []

    def guarded() -> None:
        try:
            work()
        except OutOfTime:
            pass
        except BaseException as error:  # noqa: BLE001  It is raised again in the caller's thread.
            failures.append(error)

    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(guarded,), name=THREAD_NAME, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Since Python 3.12 an exit function, which makes the report, can start none.
        guarded()
    try:
        while thread.is_alive() and budget.left > 0:
            waiting()
            thread.join(max(min(_POLL_SECONDS, budget.left), 0))
    finally:
        if thread.is_alive():
            budget.limit(0)
            atexit.unregister(wait_for_searches)
            atexit.register(wait_for_searches)
    if failures:
        raise failures[0]
