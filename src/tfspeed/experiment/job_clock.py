"""The job's clock, which charges every moment of a script's wall time to exactly one account.

It runs only under `run` and `launch`. At other times the functions of this module do nothing.
"""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from tfspeed.experiment.policy import Clock


class Account(NamedTuple):
    part: str  # a key of the report's `time`
    name: str = ""  # what it is within that part, such as a callback's class


STARTUP, COMPILE, INPUT, STEP = Account("startup"), Account("compile"), Account("input"), Account("step")
VALIDATION, OTHER, SEARCH = Account("validation"), Account("other"), Account("other", "search")
# Work that is nested in other work is charged to the higher rank. So a callback pays for the model that it
# calls, and validation for its input, but not for its compiling.
_RANKS = {"startup": 0, "other": 0, "step": 1, "input": 2, "validation": 3, "compile": 4, "callbacks": 5}


class JobClock:
    """Follows one thread at a time, since the work of others goes on meanwhile and adds no wall time."""

    def __init__(self, clock: Clock) -> None:
        self.now, self.thread = clock, threading.get_ident()
        self.seconds: dict[Account, float] = collections.defaultdict(float)
        self.account, self._since = STARTUP, clock()
        self._outside = STARTUP  # the account of time that is spent in no other

    def enter(self, account: Account) -> Account | None:
        """Charge this account from now on, unless the current one outranks it. Pass the result to `leave`."""
        current = self.account
        if threading.get_ident() != self.thread or current is SEARCH:
            return None
        if account is not SEARCH and _RANKS[account.part] < _RANKS[current.part]:
            return None
        self.leave(account)
        return current

    def leave(self, earlier: Account | None) -> None:
        if earlier is not None:
            now = self.now()
            self.seconds[self.account] += now - self._since
            self.account, self._since = self._outside if earlier is STARTUP else earlier, now

    def end_startup(self) -> None:
        self._outside = OTHER
        if threading.get_ident() == self.thread:
            self.leave(self.account)

    def move(self, seconds: float, source: Account, target: Account) -> None:
        self.seconds[source] -= seconds
        self.seconds[target] += seconds


running: list[JobClock] = []


@contextlib.contextmanager
def charging(account: Account) -> Iterator[None]:
    entered = [(clock, clock.enter(account)) for clock in running]
    try:
        yield
    finally:
        for clock, earlier in entered:
            clock.leave(earlier)


def seconds_waited() -> float:
    """Return how long the job has waited for input so far."""
    return sum(clock.seconds[INPUT] for clock in running)


def note_wait_for_input(seconds: float) -> None:
    """Charge the input with a wait that was timed inside a step's graph."""
    for clock in running:
        if clock.account is STEP and threading.get_ident() == clock.thread:
            clock.move(seconds, STEP, INPUT)
