"""The job's clock, which charges every moment of a script's wall time to exactly one account.

It runs only in a session. At other times the functions of this module do nothing.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from threading import get_ident
from typing import Any

from tfspeed.experiment.policy import Clock


@dataclass(frozen=True, eq=False)
class Account:
    """Is compared by identity, which costs a step the least. So make each only once."""

    part: str  # a key of the report's `time`
    # Work that is nested in other work is charged to the higher rank. So a callback pays for the model that
    # it calls, and validation for its input, but not for its compiling.
    rank: int
    name: str = ""  # what it is within that part, such as a callback's class


STARTUP, OTHER, STEP, INPUT = (
    Account("startup", 0),
    Account("other", 0),
    Account("step", 1),
    Account("input", 2),
)
VALIDATION, COMPILE, SEARCH = Account("validation", 3), Account("compile", 4), Account("other", 6, "search")


@functools.cache
def of_callback(name: str) -> Account:
    return Account("callbacks", 5, name)


class Seconds(dict[Account, float]):
    """Holds the seconds of each account."""

    def __missing__(self, account: Account) -> float:
        return 0.0

    def plus(self, other: "Seconds", times: float = 1.0) -> "Seconds":
        return Seconds({account: self[account] + times * other[account] for account in {**self, **other}})

    def since(self, earlier: "Seconds") -> "Seconds":
        return self.plus(earlier, -1)

    def moved(self, seconds: float, source: Account, target: Account) -> "Seconds":
        return self.plus(Seconds({source: -seconds, target: seconds}))

    def having(self, account: Account, seconds: float) -> "Seconds":
        return Seconds({**self, account: seconds})

    def by_part(self) -> dict[str, float]:
        parts: dict[str, float] = collections.defaultdict(float)
        for account, seconds in self.items():
            parts[account.part] += max(seconds, 0)
        return parts

    def by_name(self, part: str) -> dict[str, float]:
        return {account.name: seconds for account, seconds in self.items() if account.part == part}


class JobClock:
    """Follows one thread at a time, since the work of others goes on meanwhile and adds no wall time."""

    def __init__(self, clock: Clock) -> None:
        self.now, self.thread = clock, get_ident()
        self.seconds: dict[Account, float] = collections.defaultdict(float)  # up to `since`
        self.account, self.since = STARTUP, clock()
        self.saved = 0.0  # by faster steps
        self._outside = STARTUP  # the account of time that is spent in no other

    def enter(self, account: Account) -> Account | None:
        """Charge this account from now on, unless the current one outranks it. Pass the result to `leave`."""
        current = self.account
        if get_ident() != self.thread or account.rank < current.rank or current is SEARCH:
            return None
        now = self.now()
        self.seconds[current] += now - self.since
        self.account, self.since = account, now
        return current

    def leave(self, earlier: Account | None) -> None:
        if earlier is not None:
            now = self.now()
            self.seconds[self.account] += now - self.since
            self.account, self.since = self._outside if earlier is STARTUP else earlier, now

    def charger(self, account: Account) -> Callable[..., Any]:
        """Return a function that calls its first argument with the others, and charges this account."""
        now, seconds, rank = self.now, self.seconds, account.rank

        # It runs for every batch, so it does the work of `enter` and `leave` without calling them.
        def charged(work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            earlier = self.account
            if rank < earlier.rank or get_ident() != self.thread:
                return work(*args, **kwargs)
            moment = now()
            seconds[earlier] += moment - self.since
            self.account, self.since = account, moment
            try:
                return work(*args, **kwargs)
            finally:
                moment = now()
                seconds[self.account] += moment - self.since
                self.account, self.since = self._outside if earlier is STARTUP else earlier, moment

        return charged

    def end_startup(self) -> None:
        self._outside = OTHER
        if get_ident() == self.thread:
            self.leave(self.account)

    def read(self) -> Seconds:
        """Return the accounts up to this moment."""
        return Seconds(self.seconds).plus(Seconds({self.account: self.now() - self.since}))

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


def note_saved(seconds: float) -> None:
    """Note that steps would have taken this much longer as written. Do not subtract a search's time."""
    for clock in running:
        clock.saved += seconds


def note_wait_for_input(seconds: float) -> None:
    """Charge the input with a wait that was timed inside a step's graph."""
    for clock in running:
        if clock.account is STEP and get_ident() == clock.thread:
            clock.move(seconds, STEP, INPUT)
