"""Tell the parts of a hand-written training by the elements and the steps that it takes, in any framework."""

import collections
import math
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any

from tfspeed.experiment.job_clock import INPUT, OTHER, STARTUP, STEP, VALIDATION, JobClock
from tfspeed.session.participant import PEEK_REQUESTS

# A loop over a dataset may take several steps on one batch, as a GAN does.
_MOST_STEPS_ON_A_BATCH = 8
# A gap between steps is the making of a batch unless it is over 2**3 times as long as four gaps in five.
_USUAL_SHARE, _DOUBLINGS = 0.8, 3
_OF_A_LOOP = (INPUT, STEP, OTHER)


class LoopTimer:
    """Finds where start-up ends, which loops only validate, and the wait for a loader in plain Python."""

    def __init__(self, clock: JobClock, first_calls: list[Any]) -> None:
        """`first_calls` grows by each call that compiles. Each has the `account` that it was charged to."""
        self._clock, self._first_calls = clock, first_calls
        self._requests: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # during start-up
        self._startup_until = 0.0  # the first of the latest iterator's requests
        self._has_trained = False
        # Of the latest run of requests to one iterator:
        self._iterator: Callable[[], Any] = lambda: None
        self._run, self.feeds_steps, self._calls_before = 0, False, 0
        self._at_first = self._at_last = (0.0, 0.0, 0.0)
        # Of the steps since an element was last taken:
        self._waited = self._other = 0.0
        self._unsure: list[float] | None = None
        self._gaps: collections.Counter[int] = collections.Counter()  # by their binary exponent
        self._gap_seconds: dict[int, float] = collections.defaultdict(float)
        # Of a loop in JAX or PyTorch:
        self._turning: Callable[[], Any] = lambda: None  # its iterator
        self._usual_turn = 0.0

    def took_element(self, iterator: Any) -> None:
        clock = self._clock
        if (clock.account is not OTHER and clock.account is not STARTUP) or get_ident() != clock.thread:
            return
        self._unsure = None
        if is_new := iterator is not self._iterator():
            self.end_run()
            self._iterator, self._calls_before = weakref.ref(iterator), len(self._first_calls)
        self._run += 1
        if clock.account is STARTUP:
            self._count_in_startup(iterator)
        elif self._has_trained and not self.feeds_steps:
            spent = clock.seconds
            self._at_last = spent[INPUT], spent[STEP], spent[OTHER] + clock.now() - clock.since
            if is_new:
                self._at_first = self._at_last

    def _count_in_startup(self, iterator: Any) -> None:
        clock = self._clock
        self._requests[iterator] = count = self._requests.get(iterator, 0) + 1
        clock.leave(STARTUP)
        if count == 1:
            self._startup_until = clock.seconds[STARTUP]
        elif count > PEEK_REQUESTS:
            clock.end_startup()
            clock.move(clock.seconds[STARTUP] - self._startup_until, STARTUP, OTHER)

    def took_step(self, reads_input: bool = False) -> None:
        self.end_finished_run()
        self._has_trained = self.feeds_steps = True
        spent = self._clock.seconds
        waited, other = spent[INPUT], spent[OTHER]
        if self._unsure is None or reads_input or waited != self._waited:
            self._unsure, self._waited = [], waited
        elif self._iterator() is not None and len(self._unsure) < _MOST_STEPS_ON_A_BATCH:
            self._unsure.append(other - self._other)
        else:
            for gap in filter(None, (*self._unsure, other - self._other)):
                self._gaps[exponent := math.frexp(gap)[1]] += 1
                self._gap_seconds[exponent] += gap
            self._unsure, self._iterator = [], lambda: None
        self._other = other

    def took_turn(self, iterator: Any) -> None:
        """Charge the steps with the body of a loop in JAX or PyTorch, which now asks for its next element."""
        clock = self._clock
        if get_ident() != clock.thread:
            return
        clock.end_startup()
        if clock.account is not OTHER:
            return
        self._has_trained = self.feeds_steps = True
        if self._turning() is not None and (body := clock.seconds[OTHER] - self._other) > 0:
            # The excess of a rare long turn is other work, such as a saving.
            body = min(body, 2**_DOUBLINGS * self._usual_turn or body)
            self._usual_turn += (body - self._usual_turn) * (1 - _USUAL_SHARE)
            clock.move(body, OTHER, STEP)
        self._turning, self._other = weakref.ref(iterator), clock.seconds[OTHER]

    def end_run(self) -> None:
        """Charge validation with a loop that has ended, came after a training step, and fed none."""
        if self._has_trained and not self.feeds_steps and self._run > PEEK_REQUESTS:
            if self._iterator() is not None:
                self._run = 0  # It may be one of two inputs of a step.
                return
            for account, first, last in zip(_OF_A_LOOP, self._at_first, self._at_last, strict=True):
                self._clock.move(last - first, account, VALIDATION)
            for call in self._first_calls[self._calls_before :]:
                call.account = VALIDATION
        self._run, self.feeds_steps = 0, False

    def forget_iterator(self) -> None:
        self._iterator = lambda: None

    def end_finished_run(self) -> None:
        if self._run and self._iterator() is None:
            self.end_run()

    @property
    def loading_seconds(self) -> float:
        """The time between steps that no dataset fed, without the rare long gaps, such as a saving."""
        counted = 0
        for usual, count in sorted(self._gaps.items()):
            if (counted := counted + count) >= _USUAL_SHARE * self._gaps.total():
                return sum(s for exponent, s in self._gap_seconds.items() if exponent <= usual + _DOUBLINGS)
        return 0.0
